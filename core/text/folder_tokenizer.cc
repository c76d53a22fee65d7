#include "core/text/folder_tokenizer.h"

#include <nlohmann/json.hpp>

namespace lockstep::text {

std::vector<TokenId> FolderTokenizer::encode_chat(const Chat& chat) const {
  const std::string prompt = render_chat(chat);
  Json messages = parse_json(chat.messages_json, "messages");
  Json variables = parse_json(chat.variables_json.empty() ? "{}" : chat.variables_json,
                              "the template's variables");
  ControlTokens::Masker masker(control_tokens());
  masker.mask_messages(messages);
  masker.mask_variables(variables);
  std::optional<std::string> masked;
  if (masker.changed_any()) {
    Chat safe = chat;
    safe.messages_json = to_text(messages);
    safe.variables_json = to_text(variables);
    masked = render_chat(safe);
  }
  return control_tokens().encode(prompt, masked, /*add_special_tokens=*/false);
}

const ControlTokens& FolderTokenizer::control_tokens() const {
  const std::lock_guard lock(finding_controls_);
  if (!control_tokens_) control_tokens_.emplace(pipeline_, templates_);
  return *control_tokens_;
}

}  // namespace lockstep::text
