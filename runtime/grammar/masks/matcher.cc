#include "runtime/grammar/masks/matcher.h"

#include <xgrammar/matcher.h>

#include <algorithm>
#include <optional>

#include "runtime/grammar/masks/call_openings.h"
#include "runtime/grammar/masks/marker.h"

namespace lockstep::grammar {
namespace {

void fill(xgrammar::GrammarMatcher& parser, std::span<uint32_t> words) {
  auto size = static_cast<int64_t>(words.size());
  DLTensor tensor{.data = words.data(),
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &size};
  parser.FillNextTokenBitmask(&tensor);
}

bool would_accept(xgrammar::GrammarMatcher& parser, std::string_view bytes) {
  if (!parser.AcceptString(std::string(bytes))) return false;
  parser.Rollback();
  return true;
}

bool has_bit(std::span<const uint32_t> words, TokenId token) {
  return words[token / 32] >> token % 32 & 1;
}

void finish_mask(std::span<uint32_t> words, const Vocabulary& vocabulary,
                 std::span<const TokenId> end_tokens, bool may_end) {
  if (const int used = vocabulary.size() % 32) words.back() &= (1U << used) - 1;
  for (const TokenId token : end_tokens) {
    if (vocabulary.has(token)) set_bit(words, token, may_end);
  }
}

struct MaskedGrammar final : Grammar, std::enable_shared_from_this<MaskedGrammar> {
  MaskedGrammar(Masks compiled, std::string_view after, std::shared_ptr<const Vocabulary> tokens)
      : vocabulary(std::move(tokens)), masks(std::move(compiled)), first_mask(vocabulary->words()) {
    xgrammar::GrammarMatcher parser(masks.grammar);
    const auto may_begin = [&](std::string_view bytes) { return would_accept(parser, bytes); };
    if (!after.empty()) marker.emplace(after, *vocabulary, may_begin);
    fill(parser, first_mask);
    bool can_begin = parser.IsCompleted() || std::ranges::any_of(first_mask, std::identity());
    for (const auto& [token, bytes] : vocabulary->at_start) {
      const bool allowed = may_begin(bytes);
      set_bit(first_mask, token, allowed);
      can_begin = can_begin || (allowed && !bytes.empty());
    }
    if (!can_begin) refuse("this model has no token that could begin such an answer; use another");
  }

  std::unique_ptr<Matcher> start(std::span<const TokenId> end_tokens,
                                 bool begins_text) const override;

  std::shared_ptr<const Vocabulary> vocabulary;
  Masks masks;
  std::optional<Marker> marker;
  std::vector<uint32_t> first_mask;  // At the start of a text, with no marker.
};

class ParsingMatcher final : public Matcher {
 public:
  ParsingMatcher(std::shared_ptr<const MaskedGrammar> grammar, std::span<const TokenId> end_tokens,
                 bool begins_text)
      : grammar_(std::move(grammar)),
        vocabulary_(*grammar_->vocabulary),
        parser_(grammar_->masks.grammar),
        end_tokens_(end_tokens.begin(), end_tokens.end()),
        at_start_(begins_text && !grammar_->marker) {}

  void fill_mask(std::span<uint32_t> words) override {
    if (is_free()) {
      std::ranges::copy(grammar_->marker->mask(marker_state_), words.begin());
    } else if (at_start_) {
      std::ranges::copy(grammar_->first_mask, words.begin());
    } else {
      fill(parser_, words);
    }
    finish_mask(words, vocabulary_, end_tokens_, complete());
  }

  bool accept(TokenId token) override {
    if (!vocabulary_.has(token)) return false;
    if (std::ranges::binary_search(end_tokens_, token)) return complete();
    const std::string& bytes = vocabulary_.bytes[token];
    if (is_free()) {
      if (!has_bit(grammar_->marker->mask(marker_state_), token)) return false;
      return parser_.AcceptString(std::string(grammar_->marker->advance(marker_state_, bytes)));
    }
    if (bytes.empty() || vocabulary_.special[token]) return false;
    const auto respelled =
        at_start_ ? vocabulary_.at_start.find(token) : vocabulary_.at_start.end();
    if (!parser_.AcceptString(respelled == vocabulary_.at_start.end() ? bytes
                                                                      : respelled->second)) {
      return false;
    }
    at_start_ = false;
    return true;
  }

  bool complete() const override { return !is_free() && parser_.IsCompleted(); }

 private:
  bool is_free() const { return grammar_->marker && !grammar_->marker->is_found(marker_state_); }

  std::shared_ptr<const MaskedGrammar> grammar_;
  const Vocabulary& vocabulary_;
  xgrammar::GrammarMatcher parser_;
  std::vector<TokenId> end_tokens_;
  bool at_start_;
  int marker_state_ = 0;
};

std::unique_ptr<Matcher> MaskedGrammar::start(std::span<const TokenId> end_tokens,
                                              bool begins_text) const {
  return std::make_unique<ParsingMatcher>(shared_from_this(), end_tokens, begins_text);
}

struct CallsGrammar final : Grammar, std::enable_shared_from_this<CallsGrammar> {
  CallsGrammar(Masks compiled, const chat::CallSyntax& syntax, bool starts_thinking,
               std::shared_ptr<const Vocabulary> tokens)
      : vocabulary(std::move(tokens)),
        masks(std::move(compiled)),
        closing(syntax.close),
        first_state(starts_thinking ? CallOpenings::thinking : 0),
        openings(syntax, *vocabulary,
                 [parser = xgrammar::GrammarMatcher(masks.grammar)](
                     std::string_view bytes) mutable { return would_accept(parser, bytes); }) {
    for (TokenId token = 0; token < vocabulary->size(); ++token) {
      if (vocabulary->special[token] && vocabulary->bytes[token] == closing) closing_token = token;
    }
  }

  std::unique_ptr<Matcher> start(std::span<const TokenId> end_tokens,
                                 bool begins_text) const override;

  std::shared_ptr<const Vocabulary> vocabulary;
  Masks masks;
  std::string_view closing;
  int first_state;
  std::optional<TokenId> closing_token;  // If it is a special one, which the parser never offers.
  CallOpenings openings;
};

class CallsMatcher final : public Matcher {
 public:
  CallsMatcher(std::shared_ptr<const CallsGrammar> grammar, std::span<const TokenId> end_tokens)
      : grammar_(std::move(grammar)),
        vocabulary_(*grammar_->vocabulary),
        parser_(grammar_->masks.grammar),
        end_tokens_(end_tokens.begin(), end_tokens.end()) {}

  void fill_mask(std::span<uint32_t> words) override {
    if (is_free()) {
      std::ranges::copy(grammar_->openings.mask(state_), words.begin());
    } else {
      fill(parser_, words);
      if (grammar_->closing_token) set_bit(words, *grammar_->closing_token, parser_.IsCompleted());
    }
    finish_mask(words, vocabulary_, end_tokens_, complete());
  }

  bool accept(TokenId token) override {
    if (!vocabulary_.has(token)) return false;
    if (std::ranges::binary_search(end_tokens_, token)) return complete();
    if (is_free()) {
      if (!has_bit(grammar_->openings.mask(state_), token)) return false;
      const std::string_view rest = grammar_->openings.advance(state_, token);
      return rest.empty() || add_to_call(rest);
    }
    const std::string& bytes = vocabulary_.bytes[token];
    const bool closes = token == grammar_->closing_token && parser_.IsCompleted();
    return !bytes.empty() && (closes || !vocabulary_.special[token]) && add_to_call(bytes);
  }

  bool complete() const override { return is_free() || parser_.IsCompleted(); }

 private:
  bool is_free() const { return state_ != CallOpenings::opened; }

  bool add_to_call(std::string_view bytes) {
    if (!parser_.AcceptString(std::string(bytes))) return false;
    call_ += bytes;
    if (parser_.IsCompleted() && call_.ends_with(grammar_->closing)) {
      parser_.Reset();
      call_.clear();
      state_ = 0;
    }
    return true;
  }

  std::shared_ptr<const CallsGrammar> grammar_;
  const Vocabulary& vocabulary_;
  xgrammar::GrammarMatcher parser_;
  std::vector<TokenId> end_tokens_;
  int state_ = grammar_->first_state;
  std::string call_;
};

std::unique_ptr<Matcher> CallsGrammar::start(std::span<const TokenId> end_tokens,
                                             bool /*begins_text*/) const {
  return std::make_unique<CallsMatcher>(shared_from_this(), end_tokens);
}

}  // namespace

std::shared_ptr<const Grammar> make_grammar(Masks masks, const chat::CallSyntax& syntax,
                                            bool starts_thinking,
                                            std::shared_ptr<const Vocabulary> vocabulary) {
  return std::make_shared<CallsGrammar>(std::move(masks), syntax, starts_thinking,
                                        std::move(vocabulary));
}

std::shared_ptr<const Grammar> make_grammar(Masks masks, std::string_view after,
                                            std::shared_ptr<const Vocabulary> vocabulary) {
  return std::make_shared<MaskedGrammar>(std::move(masks), after, std::move(vocabulary));
}

}  // namespace lockstep::grammar
