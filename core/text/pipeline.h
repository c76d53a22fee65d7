#pragma once

#include <lockstep/tokenizer.h>

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/text/added_tokens.h"
#include "core/text/decoder.h"
#include "core/text/model.h"
#include "core/text/normalizer.h"
#include "core/text/pre_tokenizer.h"
#include "core/text/tokenizer_file.h"

namespace lockstep::text {

class ControlTokens;

/// What a folder's other files add to tokenizer.json.
struct Amendments {
  std::vector<AddedToken> replacing;  ///< Their flags win over the file's.
  std::vector<AddedToken> if_absent;
  bool cleans_up_spaces = false;
  Config pre_tokenizer;  ///< If it is there, it replaces the file's.
};

/// The stages that tokenizer.json describes, from text to ids and back.
class Pipeline {
 public:
  Pipeline(const TokenizerFile& file, const Amendments& amendments);

  /// With `controls`, the text may have their masks, and its words never become one of them.
  std::vector<TokenId> encode(std::string_view text, bool add_special_tokens,
                              const ControlTokens* controls = nullptr) const;
  /// The first stages alone: the added tokens, and the normalised text between them.
  void split_at_added(std::string_view text, const std::function<void(TokenId)>& on_token,
                      const OnPiece& on_text) const;
  std::string normalize(std::string_view text) const { return normalizer_(text); }

  /// By their spellings before normalising.
  const std::unordered_map<std::string, TokenId>& added_ids() const { return added_ids_; }
  const AddedToken& added(TokenId id) const { return added_.at(id); }

  std::optional<TokenId> find(const std::string& spelling) const;
  /// What the decoder is given for an id. Nothing, if it is unknown or skipped.
  std::optional<std::string_view> spelling(TokenId id, bool skip_special_tokens) const;
  /// The verbatim one does not clean up spaces.
  const Decoder& decoder(bool verbatim = false) const {
    return verbatim ? verbatim_decoder_ : decoder_;
  }

 private:
  void add_tokens(const Config& listed, const Amendments& amendments);
  void add_post_processor(const Config& setting);
  void add_template(const Config& setting);
  void encode_as_text(std::string_view word, const ControlTokens& controls,
                      std::vector<TokenId>& tokens) const;

  std::unique_ptr<const Model> model_;
  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  Decoder decoder_;
  Decoder verbatim_decoder_ = decoder_;

  std::unordered_map<std::string, TokenId> added_ids_;
  std::unordered_map<TokenId, AddedToken> added_;
  AddedTokenFinder raw_tokens_;
  AddedTokenFinder normalized_tokens_;

  std::vector<TokenId> prefix_;  ///< The special tokens around a text.
  std::vector<TokenId> suffix_;
};

}  // namespace lockstep::text
