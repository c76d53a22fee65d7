#pragma once

#include <lockstep/tokenizer.h>

#include <mutex>
#include <optional>

#include "core/text/chat_template.h"
#include "core/text/control_tokens.h"
#include "core/text/pipeline.h"
#include "core/text/tokenizer_config.h"

namespace lockstep::text {

/// The tokenizer of a Hugging Face model folder.
class FolderTokenizer final : public Tokenizer {
 public:
  FolderTokenizer(const TokenizerFile& file, const TokenizerConfig& config)
      : pipeline_(file, config.amendments),
        templates_(config.chat_templates, config.special_tokens),
        info_json_(config.info_json) {}

  std::vector<TokenId> encode(std::string_view text, bool add_special_tokens) const override {
    return pipeline_.encode(text, add_special_tokens);
  }

  std::string decode(std::span<const TokenId> tokens, bool skip_special_tokens) const override {
    DecoderStream stream(pipeline_.decoder());
    for (const TokenId id : tokens) {
      if (const auto token = pipeline_.spelling(id, skip_special_tokens)) stream.push(*token);
    }
    stream.finish();
    return stream.take();
  }

  std::string token_bytes(TokenId token) const override {
    const auto spelling = pipeline_.spelling(token, /*skip_special_tokens=*/false);
    return spelling ? pipeline_.decoder().bytes_of(*spelling) : std::string();
  }

  bool has_chat_template() const override { return !templates_.empty(); }
  std::string render_chat(const Chat& chat) const override { return templates_.render(chat); }
  std::vector<TokenId> encode_chat(const Chat& chat) const override;
  std::string info_json() const override { return info_json_; }

  const Pipeline& pipeline() const { return pipeline_; }
  /// Found on first use, since that renders the template.
  const ControlTokens& control_tokens() const;

 private:
  Pipeline pipeline_;
  ChatTemplates templates_;
  std::string info_json_;
  mutable std::mutex finding_controls_;
  mutable std::optional<ControlTokens> control_tokens_;
};

}  // namespace lockstep::text
