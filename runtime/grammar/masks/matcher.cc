#include "runtime/grammar/masks/matcher.h"

#include <xgrammar/matcher.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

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

// The forced text is the longest that every allowed token either begins or begins with.
std::optional<TokenId> longest_forced(std::span<const uint32_t> words,
                                      const Vocabulary& vocabulary) {
  std::vector<TokenId> allowed;
  std::string_view forced;
  bool branches = false;
  for (size_t index = 0; index < words.size(); ++index) {
    for (uint32_t word = words[index]; word != 0; word &= word - 1) {
      allowed.push_back(static_cast<TokenId>(32 * index) + std::countr_zero(word));
      const std::string_view bytes = vocabulary.bytes[allowed.back()];
      const size_t shared = std::ranges::mismatch(bytes, forced).in1 - bytes.begin();
      if (shared < std::min(bytes.size(), forced.size())) {
        if (shared == 0) return std::nullopt;
        forced = forced.substr(0, shared);
        branches = true;
      } else if (!branches && bytes.size() > forced.size()) {
        forced = bytes;
      }
    }
  }
  const auto size_of = [&](TokenId token) { return vocabulary.bytes[token].size(); };
  std::erase_if(allowed, [&](TokenId token) { return size_of(token) > forced.size(); });
  if (allowed.empty()) return std::nullopt;
  return std::ranges::max(allowed, {}, size_of);
}

struct MaskedGrammar final : Grammar, std::enable_shared_from_this<MaskedGrammar> {
  MaskedGrammar(Masks compiled, std::string_view after, std::vector<TokenId> special,
                std::shared_ptr<const Vocabulary> tokens)
      : vocabulary(std::move(tokens)),
        masks(std::move(compiled)),
        shown(std::move(special)),
        first_mask(vocabulary->words()) {
    std::erase_if(shown, [&](TokenId token) { return !vocabulary->has(token); });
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
  std::vector<TokenId> shown;  // The masks know no special token, so these are tried at each step.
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
    for (const TokenId token : grammar_->shown) {
      set_bit(words, token, would_accept(parser_, vocabulary_.bytes[token]));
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
    const bool is_hidden =
        vocabulary_.special[token] && std::ranges::count(grammar_->shown, token) == 0;
    if (bytes.empty() || is_hidden) return false;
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

  // Each token that is accepted, but for an end token, is one step of the parser's.
  bool try_token(TokenId token) override {
    if (std::ranges::binary_search(end_tokens_, token)) return false;
    if (trial_.tokens == 0) trial_ = {.at_start = at_start_, .marker_state = marker_state_};
    const int marker_state = marker_state_;
    if (!accept(token)) {
      marker_state_ = marker_state;
      return false;
    }
    ++trial_.tokens;
    return true;
  }

  void end_trial() override {
    if (trial_.tokens == 0) return;
    parser_.Rollback(std::exchange(trial_.tokens, 0));
    at_start_ = trial_.at_start;
    marker_state_ = trial_.marker_state;
  }

  std::optional<TokenId> forced_token(std::span<const uint32_t> words) const override {
    return longest_forced(words, vocabulary_);
  }

 private:
  // How many tokens have been tried, and what stood before them.
  struct Trial {
    int tokens = 0;
    bool at_start = false;
    int marker_state = 0;
  };

  bool is_free() const { return grammar_->marker && !grammar_->marker->is_found(marker_state_); }

  std::shared_ptr<const MaskedGrammar> grammar_;
  const Vocabulary& vocabulary_;
  xgrammar::GrammarMatcher parser_;
  std::vector<TokenId> end_tokens_;
  bool at_start_;
  int marker_state_ = 0;
  Trial trial_;
};

std::unique_ptr<Matcher> MaskedGrammar::start(std::span<const TokenId> end_tokens,
                                              bool begins_text) const {
  return std::make_unique<ParsingMatcher>(shared_from_this(), end_tokens, begins_text);
}

}  // namespace

std::shared_ptr<const Grammar> make_grammar(Masks masks, std::string_view after,
                                            std::vector<TokenId> shown,
                                            std::shared_ptr<const Vocabulary> vocabulary) {
  return std::make_shared<MaskedGrammar>(std::move(masks), after, std::move(shown),
                                         std::move(vocabulary));
}

}  // namespace lockstep::grammar
