#pragma once

#include <lockstep/export.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

using TokenId = int32_t;

/// A conversation to render with the model's chat template.
struct Chat {
  /// A JSON array of messages, such as `[{"role": "user", "content": "Hello"}]`.
  std::string messages_json;
  /// A JSON object of further variables for the template, or empty.
  std::string variables_json;
  bool add_generation_prompt = true;
  /// Leaves the last message open, for the model to go on with.
  bool continue_final_message = false;
};

/// A model's tokenizer and chat template. Safe to use from many threads; bad input throws `Error`.
class LOCKSTEP_API Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  virtual std::vector<TokenId> encode(std::string_view text, bool add_special_tokens) const = 0;
  /// Always valid UTF-8. An id that the tokenizer does not have gives no text.
  virtual std::string decode(std::span<const TokenId> tokens, bool skip_special_tokens) const = 0;
  /// What one token adds in the middle of a text. It may be part of a character.
  virtual std::string token_bytes(TokenId token) const = 0;

  virtual bool has_chat_template() const = 0;
  /// The prompt for a conversation, as text. There the template's special tokens cannot be told
  /// from any that a message spells, so take the ids from `encode_chat`.
  virtual std::string render_chat(const Chat& chat) const = 0;
  /// The prompt's ids. In a model's tokenizer, special tokens come from the template alone.
  virtual std::vector<TokenId> encode_chat(const Chat& chat) const {
    return encode(render_chat(chat), /*add_special_tokens=*/false);
  }

  /// The tokenizer's settings (special tokens, chat template, class) as a JSON object.
  virtual std::string info_json() const = 0;
};

}  // namespace lockstep
