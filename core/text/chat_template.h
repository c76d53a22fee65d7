#pragma once

#include <lockstep/tokenizer.h>

#include <map>
#include <optional>
#include <string>

#include "core/text/jinja/template.h"

namespace lockstep::text {

/// A model's chat templates, applied as `apply_chat_template` in `transformers` applies them.
class ChatTemplates {
 public:
  /// Each map is by name. A template that cannot be parsed fails only when it is rendered.
  ChatTemplates(const std::map<std::string, std::string>& sources,
                const std::map<std::string, std::string>& special_tokens);

  bool empty() const { return templates_.empty(); }
  /// The text of them all.
  const std::string& source() const { return source_; }
  std::string render(const Chat& chat, size_t steps = jinja::max_steps) const;

 private:
  struct Parsed {
    std::optional<jinja::Template> body;
    std::string error;
  };

  const jinja::Template& choose(bool has_tools) const;

  std::map<std::string, Parsed> templates_;
  std::string source_;
  jinja::Dict defaults_;
};

}  // namespace lockstep::text
