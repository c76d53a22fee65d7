#pragma once

#include <deque>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "core/fields.h"
#include "core/text/vocabulary.h"

namespace lockstep::text {

/// tokenizer.json. Nearly all of it is the model's vocabulary and merges, which are read in place
/// and never become JSON values. Kimi's tiktoken.model is read as the tokenizer.json that it stands
/// for.
class TokenizerFile {
 public:
  struct Merge {
    std::string_view left;
    std::string_view right;
  };

  static constexpr const char* tiktoken_name = "tiktoken.model";

  explicit TokenizerFile(const std::filesystem::path& path);
  TokenizerFile(const TokenizerFile&) = delete;
  TokenizerFile& operator=(const TokenizerFile&) = delete;

  /// Everything else.
  const Config& settings() const { return settings_; }
  const std::vector<Vocabulary::Entry>& vocabulary() const { return vocabulary_; }
  const std::vector<Merge>& merges() const { return merges_; }
  /// As in tiktoken, a merge's rank is the id of its result, and not its place in the list.
  bool ranks_are_ids() const { return ranks_are_ids_; }
  /// By id, when the vocabulary is a list of tokens and scores.
  const std::vector<double>& scores() const { return scores_; }
  /// Searches the vocabulary and the added tokens, one by one.
  bool has_token(std::string_view spelling) const;

 private:
  class Reader;

  void read_tiktoken(const std::filesystem::path& path);

  std::string json_;
  std::deque<std::string> unescaped_;  ///< The strings that cannot be views of `json_`.
  Config settings_;
  std::vector<Vocabulary::Entry> vocabulary_;
  std::vector<Merge> merges_;
  std::vector<double> scores_;
  bool ranks_are_ids_ = false;
};

}  // namespace lockstep::text
