#include "core/checkpoint/weight_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/json.h"
#include "core/model_file.h"

namespace lockstep {
namespace {

/// Room for over two million tensors.
constexpr size_t kMaxIndexMebibytes = 256;

std::string shell_quoted(std::string_view text) {
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

}  // namespace

bool stays_inside(std::string_view name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string_view::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

std::map<std::string, std::vector<std::string>> read_weights_index(
    const std::filesystem::path& index, const TensorFilter& unread) {
  const Json json = parse_json(
      read_model_text(index.parent_path(), index.filename(), kMaxIndexMebibytes), index.string());
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object() || map->empty()) {
    reject("{} is damaged: it has no weight_map; download it again", index.string());
  }
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [tensor, shard] : map->get_ref<const Json::object_t&>()) {
    const auto* name = shard.get_ptr<const std::string*>();
    if (!name || (!shards.contains(*name) && !stays_inside(*name))) {
      reject("{} puts the tensor {} in {}, which is not a file inside the model's folder",
             index.string(), tensor, to_text(shard));
    }
    if (!unread || !unread(tensor)) shards[*name].push_back(tensor);
  }
  return shards;
}

void reject_pickled_weights(const std::string& model) {
  reject(
      "{} has only pickled weights ({}), which can run code when read; if you trust them, convert "
      "them to safetensors, and use the folder `converted`: "
      "python -c 'import sys, transformers as t; "
      "[c.from_pretrained(sys.argv[1]).save_pretrained(\"converted\") "
      "for c in (t.AutoModelForCausalLM, t.AutoTokenizer)]' {}",
      model, kPickleFiles[0], shell_quoted(model));
}

}  // namespace lockstep
