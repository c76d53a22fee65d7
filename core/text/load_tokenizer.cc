#include "core/text/load_tokenizer.h"

#include "core/fail.h"
#include "core/model_file.h"
#include "core/text/folder_tokenizer.h"

namespace lockstep {

std::filesystem::path find_vocabulary(const std::filesystem::path& folder) {
  for (const char* name : {"tokenizer.json", text::TokenizerFile::tiktoken_name}) {
    if (is_listed(folder / name)) return folder / name;
  }
  reject(
      "{} has no tokenizer.json; write one with transformers (AutoTokenizer.from_pretrained, "
      "then save_pretrained), or pass --skip-tokenizer-init and use token ids",
      folder.string());
}

LoadedTokenizer load_tokenizer(const std::filesystem::path& folder,
                               const std::filesystem::path& chat_template) {
  const text::TokenizerFile file(find_vocabulary(folder));
  const auto config = text::TokenizerConfig::read(folder, file, chat_template);
  const auto tokenizer = std::make_shared<const text::FolderTokenizer>(file, config);

  const auto end = config.special_tokens.find("eos_token");
  if (end == config.special_tokens.end()) return {.tokenizer = tokenizer};
  return {.tokenizer = tokenizer, .end_token = tokenizer->pipeline().find(end->second)};
}

}  // namespace lockstep
