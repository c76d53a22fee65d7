#pragma once

#include <lockstep/tokenizer.h>

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "core/json.h"
#include "core/text/added_tokens.h"
#include "core/text/prefix_tree.h"

namespace lockstep::text {

class ChatTemplates;
class Pipeline;

/// The tokens that give a prompt its structure, and that only a chat template may write: the
/// special ones, and other added ones that are tags of the template's.
///
/// A template can cut and join a caller's strings in any way. So each character of theirs that
/// could begin such a token is masked as digits, which come through any filter, and the chat is
/// rendered again. The masks come off once the tokens have been found.
class ControlTokens {
 public:
  /// Both must outlive this.
  ControlTokens(const Pipeline& pipeline, const ChatTemplates& templates);

  /// Masks the parts of one chat.
  class Masker {
   public:
    explicit Masker(const ControlTokens& tokens) : tokens_(tokens) {}

    void mask_messages(Json& messages);
    void mask_variables(Json& variables);
    /// Every string and key in it.
    void mask(Json& value) { mask(value, nullptr); }
    bool changed_any() const { return masks_ > 0; }

   private:
    /// `kept` is set within a message's content, and has the tags that may stay there.
    void mask(Json& value, const PrefixTree* kept);
    void mask(std::string& text, const PrefixTree* kept);
    bool is_opener(char32_t code, std::string_view bytes);

    const ControlTokens& tokens_;
    std::map<char32_t, bool> normalizes_to_opener_;
    size_t masks_ = 0;
  };

  /// `masked` is the same chat's prompt after masking, if that changed anything. Unless they
  /// differ in their control tokens, the ids are those of `prompt`.
  std::vector<TokenId> encode(std::string_view prompt, const std::optional<std::string>& masked,
                              bool add_special_tokens) const;

  bool contains(TokenId token) const { return ids_.contains(token); }
  /// Takes the masks off some text, and finds the ordinary added tokens that they had broken.
  void unmask(Piece piece, const std::function<void(TokenId)>& on_token,
              const OnPiece& on_text) const;

 private:
  void add(const std::string& spelling, const AddedToken& token, bool marks_turns);
  std::vector<TokenId> found_in(std::string_view prompt) const;
  /// Where a name starts that the template would make a token of, were it to put brackets around.
  size_t find_bare_name(std::string_view text) const;

  const Pipeline& pipeline_;
  std::set<std::string, std::less<>> quoted_;  ///< What stands in quotes in the templates.
  std::string mark_;  ///< The digits that start a mask. The character's code follows.
  std::unordered_set<TokenId> ids_;
  std::set<char32_t> openers_;  ///< The first characters of those that start with punctuation.
  PrefixTree worded_;           ///< The others.
  PrefixTree names_;            ///< Without their brackets, in lower case.
  bool any_normalized_ = false;
  PrefixTree assistants_tags_;
  PrefixTree systems_tags_;
  AddedTokenFinder ordinary_;
};

/// Null unless the tokenizer comes from `load_tokenizer`.
const ControlTokens* control_tokens_of(const Tokenizer& tokenizer);

}  // namespace lockstep::text
