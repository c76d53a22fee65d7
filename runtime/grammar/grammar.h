#pragma once

#include <lockstep/request.h>
#include <lockstep/tokenizer.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>

namespace lockstep {

// Where one answer stands in its grammar. One thread uses it at a time. What it allows depends
// only on the tokens accepted so far. It keeps its grammar alive.
class Matcher {
 public:
  virtual ~Matcher() = default;

  // Sets bit t % 32 of word t / 32 if token t may come next, and clears every other bit. `words`
  // has (vocab_size + 31) / 32 of them. No bit is set if the text cannot go on and there is no end
  // token to end it with; `complete` then says whether it is an answer.
  virtual void fill_mask(std::span<uint32_t> words) = 0;
  // Returns false, and changes nothing, if the token is not allowed. Nor does an end token change
  // anything.
  virtual bool accept(TokenId token) = 0;
  // Whether the text so far is a whole answer, though it might go on.
  virtual bool complete() const = 0;

  // For drafts. A matcher without these has none verified.
  // Like `accept`, until `end_trial` takes back every token that was tried.
  virtual bool try_token(TokenId /*token*/) { return false; }
  virtual void end_trial() {}
  // If a mask lets the text go on in only one way, its token that spells the most of that.
  virtual std::optional<TokenId> forced_token(std::span<const uint32_t> /*words*/) const {
    return std::nullopt;
  }
};

// Immutable, and shared among threads.
class Grammar {
 public:
  virtual ~Grammar() = default;

  // An end token is allowed exactly when the text is complete, and never as part of the text.
  // `end_tokens` is sorted and may have repeats; it is copied. `begins_text` says that no text
  // comes before the answer, so that a SentencePiece decoder will drop its leading space.
  virtual std::unique_ptr<Matcher> start(std::span<const TokenId> end_tokens,
                                         bool begins_text = false) const = 0;
};

// Compiles constraints for one model, and keeps the most recently used. Safe to use from many
// threads.
class GrammarCompiler {
 public:
  // Cheap: the vocabulary is indexed on first use. `tokenizer` may be null, and then `compile`
  // throws. `vocab_size` is the model's, which may differ from the tokenizer's.
  GrammarCompiler(std::shared_ptr<const Tokenizer> tokenizer, int vocab_size);
  ~GrammarCompiler();

  // Works on the calling thread. Equal requests at once share one compile. Only a few run at a
  // time, but a light one waits only for the start of a heavy one, and a cached one for nothing.
  // Throws `Error` (invalid_argument, with the param "structured_outputs") for a constraint that is
  // malformed, cannot be enforced, or is past a limit, and (unavailable) soon after a stop is
  // requested.
  std::shared_ptr<const Grammar> compile(const StructuredOutputs& outputs,
                                         const std::stop_token& stop = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

inline bool constrains(const StructuredOutputs& outputs) {
  return !outputs.json.empty() || outputs.json_object || !outputs.regex.empty() ||
         !outputs.choice.empty() || !outputs.grammar.empty();
}

}  // namespace lockstep
