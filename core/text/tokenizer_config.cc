#include "core/text/tokenizer_config.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "core/model_file.h"
#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

namespace fs = std::filesystem;

/// In the order in which `transformers` gives ids to those that are new.
constexpr std::array<const char*, 7> standard_roles = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

/// The special tokens that `transformers` assumes for a class, when the files leave them out.
struct ClassDefaults {
  std::string_view name;
  std::array<std::string_view, standard_roles.size()> tokens;
  std::array<std::string_view, 5> model_types;  ///< They imply the class, if no file names one.
};

constexpr ClassDefaults class_defaults[] = {
    {"BartTokenizer", {"<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"}, {"bart"}},
    {"GPT2Tokenizer", {"<|endoftext|>", "<|endoftext|>", "<|endoftext|>"}, {"gpt2"}},
    {"GemmaTokenizer", {"<bos>", "<eos>", "<unk>", "", "<pad>", "", "<mask>"}, {"gemma3"}},
    {"LlamaTokenizer", {"<s>", "</s>", "<unk>"}},
    {"Qwen2Tokenizer",
     {"", "<|endoftext|>", "<|endoftext|>", "", "<|endoftext|>"},
     {"qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"}},
    {"Qwen3_5Tokenizer",
     {"", "<|endoftext|>", "<|endoftext|>", "", "<|endoftext|>"},
     {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}},
    {"RobertaTokenizer", {"<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"}},
    {"T5Tokenizer", {"", "</s>", "<unk>", "", "<pad>"}, {"t5"}},
};

using Roles = std::map<std::string, AddedToken>;

Roles default_roles(const std::string& class_name, const TokenizerFile& file) {
  Roles roles;
  for (const auto& [name, tokens, model_types] : class_defaults) {
    if (!class_name.starts_with(name)) continue;
    for (size_t i = 0; i < tokens.size(); ++i) {
      // A guess must not invent a token that the model has never seen.
      if (tokens[i].empty() || !file.has_token(tokens[i])) continue;
      roles[standard_roles[i]] = {.content = std::string(tokens[i]), .special = true};
    }
  }
  return roles;
}

/// Reads the keys that end in `_token`. Null takes a role away.
void read_roles(const Config& settings, Roles& roles) {
  for (const auto& [key, value] : settings.members()) {
    if (key == "extra_special_tokens" && value.is_object()) read_roles(value, roles);
    if (!key.ends_with("_token")) continue;
    if (!value) roles.erase(key);
    if (value.is_text() || value.is_object()) roles[key] = AddedToken::from(value, true);
  }
}

void read_unnamed(const Config& settings, std::vector<AddedToken>& tokens) {
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    if (!settings[key].is_list()) continue;
    for (const Config& token : settings[key].items()) {
      tokens.push_back(AddedToken::from(token, true));
    }
  }
}

/// From an object keyed by id.
std::vector<AddedToken> read_added(const Config& by_id) {
  std::multimap<long, AddedToken> sorted;
  for (const auto& [id, token] : by_id.members()) {
    sorted.emplace(std::strtol(id.c_str(), nullptr, 10), AddedToken::from(token, false));
  }
  std::vector<AddedToken> tokens;
  tokens.reserve(sorted.size());
  for (auto& [id, token] : sorted) tokens.push_back(std::move(token));
  return tokens;
}

std::string checked(std::string source, const fs::path& path) {
  utf8::require_valid(source, path.string());
  return source;
}

TextByName read_templates(const fs::path& folder, const Config& listed) {
  TextByName templates;
  const auto add_file = [&](const char* name, const char* file) {
    if (!is_listed(folder / file)) return;
    templates[name] = checked(read_model_text(folder, file), folder / file);
  };
  add_file("default", "chat_template.jinja");
  add_file("tool_use", "additional_chat_templates/tool_use.jinja");
  if (!templates.empty()) return templates;

  if (listed.is_text()) return {{"default", listed.as_text()}};
  if (listed.is_object()) {
    for (const auto& [name, source] : listed.members()) templates[name] = source.as_text();
  } else {
    for (const Config& entry : listed.items()) {
      templates[entry["name"].as_text()] = entry["template"].as_text();
    }
  }
  return templates;
}

std::string describe(const Config& settings, const std::string& class_name,
                     const TokenizerConfig& config) {
  Json info = settings ? settings.json() : Json::object();
  info["tokenizer_class"] = class_name;
  for (const auto& [role, token] : config.special_tokens) info[role] = token;
  if (const auto usual = config.chat_templates.find("default");
      usual != config.chat_templates.end()) {
    info["chat_template"] = usual->second;
  }
  return to_text(info);
}

std::string class_of(const Config& model, const Config& settings) {
  if (settings["tokenizer_class"].is_text()) return settings["tokenizer_class"].as_text();
  const std::string type = model.text("model_type");
  for (const ClassDefaults& known : class_defaults) {
    if (!type.empty() && std::ranges::count(known.model_types, type) > 0) {
      return std::string(known.name);
    }
  }
  return "PreTrainedTokenizerFast";
}

/// Qwen 3.5 keeps marks inside words. But its folders name Qwen 2's class, so saving one may have
/// written Qwen 2's pattern. As in `transformers`, the model's type decides.
Config mended_pre_tokenizer(const Config& model, const TokenizerFile& file) {
  constexpr std::string_view qwen2 = R"(?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+)";
  constexpr std::string_view qwen3_5 = R"(?[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+)";
  if (!model.text("model_type").starts_with("qwen3_5")) return {};
  std::string json = to_text(file.settings()["pre_tokenizer"].json());
  const size_t at = json.find(qwen2);
  if (at == std::string::npos) return {};
  return Config::parse(json.replace(at, qwen2.size(), qwen3_5), "the pre_tokenizer");
}

/// A multimodal model's template may be only in its processor's file.
Config listed_templates(const fs::path& folder, const Config& model, const Config& settings) {
  const bool is_tokenizers = settings.has("chat_template") || !model.has("text_config");
  return (is_tokenizers ? settings
                        : Config::read_if_present(folder / "chat_template.json"))["chat_template"];
}

}  // namespace

TokenizerConfig TokenizerConfig::read(const fs::path& folder, const TokenizerFile& file,
                                      const fs::path& chat_template) {
  const Config settings = Config::read_if_present(folder / "tokenizer_config.json");
  const Config added = settings["added_tokens_decoder"];
  // A folder that lists its added tokens is new enough not to need the old map.
  const Config old_map =
      added ? Config() : Config::read_if_present(folder / "special_tokens_map.json");
  const Config model = Config::read_if_present(folder / "config.json");
  const std::string class_name = class_of(model, settings);

  Roles roles = default_roles(class_name, file);
  read_roles(settings, roles);
  read_roles(old_map, roles);

  TokenizerConfig config;
  config.amendments.cleans_up_spaces = settings.flag("clean_up_tokenization_spaces", false);
  config.amendments.pre_tokenizer = mended_pre_tokenizer(model, file);
  config.amendments.replacing = read_added(added);
  std::vector<AddedToken>& special = config.amendments.if_absent;
  for (const char* role : standard_roles) {
    if (roles.contains(role)) special.push_back(roles[role]);
  }
  for (const auto& [role, token] : roles) {
    special.push_back(token);
    config.special_tokens[role] = token.content;
  }
  read_unnamed(settings, special);
  read_unnamed(old_map, special);

  config.chat_templates =
      chat_template.empty()
          ? read_templates(folder, listed_templates(folder, model, settings))
          : TextByName{{"default", checked(read_text_file(chat_template), chat_template)}};
  config.info_json = describe(settings, class_name, config);
  return config;
}

}  // namespace lockstep::text
