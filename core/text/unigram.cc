#include "core/text/unigram.h"

#include <algorithm>

#include "core/fail.h"
#include "core/text/byte_level.h"
#include "core/text/prefix_tree.h"
#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

constexpr TokenId none = -1;
/// An unknown character scores this much below the rarest token.
constexpr double unknown_penalty = 10;

class Unigram final : public Model {
 public:
  explicit Unigram(const TokenizerFile& file)
      : vocabulary_(file.vocabulary()), scores_(file.scores()) {
    const Config model = file.settings()["model"];
    if (scores_.empty() || scores_.size() != file.vocabulary().size()) {
      model["vocab"].complain("must list tokens with their scores");
    }
    for (const auto& [spelling, id] : file.vocabulary()) tokens_.add(spelling, id);
    unknown_score_ = std::ranges::min(scores_) - unknown_penalty;
    if (model.has("unk_id")) unknown_ = model["unk_id"].as_count();
    if (unknown_ >= std::ssize(scores_)) model["unk_id"].complain("is beyond the vocabulary");
    byte_fallback_ = model.flag("byte_fallback", false);
  }

  const Vocabulary& vocabulary() const override { return vocabulary_; }
  TokenId first_added_id() const override { return static_cast<TokenId>(scores_.size()); }

  void encode(std::string_view word, std::vector<TokenId>& tokens) const override {
    const std::vector<Path> best = find_paths(word);
    const size_t first = tokens.size();
    for (size_t end = word.size(); end > 0;) {
      size_t begin = best[end].last_begin;
      if (best[end].last != unknown_) {
        tokens.push_back(best[end].last);
      } else {
        while (begin > 0 && best[begin].last == unknown_) begin = best[begin].last_begin;
        add_unknown_reversed(word.substr(begin, end - begin), tokens);
      }
      end = begin;
    }
    std::reverse(tokens.begin() + first, tokens.end());
  }

 private:
  /// The best way to spell the word up to some byte.
  struct Path {
    double score = 0;
    uint32_t last_begin = 0;
    TokenId last = none;
  };

  std::vector<Path> find_paths(std::string_view word) const {
    std::vector<Path> best(word.size() + 1);
    for (uint32_t at = 0; at < word.size();) {
      const auto offer = [&](size_t size, TokenId id, double score) {
        const Path path{best[at].score + score, at, id};
        Path& rival = best[at + size];
        if (rival.last == none || path.score > rival.score) rival = path;
      };
      const size_t character = utf8::first(word.substr(at)).size;
      bool is_known = false;
      tokens_.for_each_prefix(word.substr(at), [&](size_t size, TokenId id) {
        offer(size, id, scores_[id]);
        is_known = is_known || size == character;
      });
      if (!is_known) offer(character, unknown_, unknown_score_);
      if (best[at + character].last == none) {
        reject(R"(the tokenizer has no token for "{}", and no unknown token)",
               word.substr(at, character));
      }
      at += character;
    }
    return best;
  }

  /// A run of unknown characters is one token, or with byte fallback one for each byte.
  void add_unknown_reversed(std::string_view run, std::vector<TokenId>& tokens) const {
    if (const auto whole = vocabulary_.find(run)) return tokens.push_back(*whole);
    const size_t first = tokens.size();
    for (size_t i = run.size(); i-- > 0;) {
      const auto id = byte_fallback_ ? vocabulary_.find(to_fallback_token(run[i])) : std::nullopt;
      if (!id) {
        tokens.resize(first);
        return tokens.push_back(unknown_);
      }
      tokens.push_back(*id);
    }
  }

  Vocabulary vocabulary_;
  std::vector<double> scores_;
  PrefixTree tokens_;
  TokenId unknown_ = none;
  double unknown_score_ = 0;
  bool byte_fallback_ = false;
};

}  // namespace

std::unique_ptr<const Model> make_unigram(const TokenizerFile& file) {
  return std::make_unique<Unigram>(file);
}

}  // namespace lockstep::text
