#include "runtime/lora/peft_adapter.h"

#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "core/fields.h"
#include "core/model_file.h"
#include "core/text/pattern.h"
#include "core/utf8_bytes.h"
#include "runtime/lora/lora_weights.h"
#include "runtime/models/families/registry.h"
#include "runtime/models/model.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMerge = "merge the adapter into the model, with merge_and_unload()";

/// Settings that change what PEFT computes in ways that Lockstep does not, with their usual names.
constexpr auto kRefusedSettings = std::to_array<std::pair<const char*, const char*>>({
    {"use_dora", "DoRA"},
    {"modules_to_save", "extra modules"},
    {"lora_bias", "a bias on lora_B"},
    {"trainable_token_indices", "trained tokens"},
    {"target_parameters", "LoRA on experts and other bare parameters"},
    {"layer_replication", "replicated layers"},
    {"alora_invocation_tokens", "activated LoRA"},
    {"use_qalora", "QA-LoRA"},
    {"use_bdlora", "block-diagonal LoRA"},
    {"arrow_config", "Arrow"},
    {"kasa_config", "KaSA"},
});

/// With these, PEFT takes the adapter's first values out of the model's own weights.
constexpr auto kInitsThatChangeTheBase =
    std::to_array<std::string_view>({"pissa", "olora", "corda", "astra", "loftq", "lora_ga"});

void check_settings(const Config& config) {
  if (config.text("peft_type", "LORA") != "LORA")
    config.refuse("peft_type", "Lockstep applies only LORA adapters");
  for (const auto& [key, feature] : kRefusedSettings) {
    const std::string value = config.show(key);
    if (!config.has(key) || value == "false") continue;
    if (config[key].is_list() && config[key].items().empty()) continue;
    config.refuse(key, fmt::format("Lockstep does not apply {}, so {}", feature, kMerge));
  }
  if (config.text("bias", "none") != "none")
    config.refuse("bias", fmt::format("Lockstep does not apply trained biases, so {}", kMerge));
  const Config init = config["init_lora_weights"];
  if (init.is_text() && std::ranges::any_of(kInitsThatChangeTheBase, [&](std::string_view start) {
        return utf8::lower_ascii(init.as_text()).starts_with(start);  // PEFT takes "OLoRA" too.
      })) {
    config.refuse("init_lora_weights",
                  "such an adapter belongs to changed base weights, so convert it with "
                  "save_pretrained's path_initial_model_for_weight_conversion, or if the model has "
                  "those weights, set this to true");
  }
}

/// A setting such as `r`, with its exceptions for some modules.
class ByModule {
 public:
  ByModule(const Config& config, const char* key, const char* patterns)
      : usual_(config.required(key)) {
    for (auto& [pattern, value] : config.section(patterns).members()) {
      exceptions_.emplace_back(text::Pattern::regex(fmt::format(R"(\A(.*\.)?({})\z)", pattern)),
                               std::move(value));
    }
  }

  const Config& of(std::string_view module) const {
    for (const auto& [pattern, value] : exceptions_) {
      bool matches = false;
      pattern.for_each_match(module, [&](size_t, size_t) { matches = true; });
      if (matches) return value;
    }
    return usual_;
  }

 private:
  Config usual_;
  std::vector<std::pair<text::Pattern, Config>> exceptions_;
};

/// PEFT goes by the names in memory, where `transformers` calls a checkpoint's backbone "model".
std::vector<std::string> trained_names_of(const std::string& module) {
  constexpr std::string_view kBackbone = "backbone.";
  std::vector<std::string> names = spellings_of(module);
  if (module.starts_with(kBackbone)) names.push_back("model." + module.substr(kBackbone.size()));
  return names;
}

/// A module's A and B, by name.
using TensorPair = std::array<std::string, 2>;

/// By the names of their modules in the model that was trained.
std::map<std::string, TensorPair> pair_tensors(const Checkpoint& file) {
  constexpr std::string_view kWrapper = "base_model.model.";
  std::map<std::string, TensorPair> pairs;
  for (const std::string& name : file.tensor_names()) {
    std::string_view rest = name;
    if (rest.starts_with(kWrapper)) rest.remove_prefix(kWrapper.size());
    if (is_outside_text_model(rest)) continue;
    const size_t split = rest.rfind(".lora_");
    const std::string_view kind = split == rest.npos ? "" : rest.substr(split);
    if (kind != ".lora_A.weight" && kind != ".lora_B.weight") {
      reject(
          "it has the tensor {}, but Lockstep applies only lora_A and lora_B of linear layers; {}",
          name, kMerge);
    }
    pairs[std::string(rest.substr(0, split))][kind == ".lora_B.weight" ? 1 : 0] = name;
  }
  for (const auto& [module, names] : pairs) {
    if (names[0].empty() || names[1].empty())
      reject("it has only one of lora_A and lora_B for {}; save it again", module);
  }
  if (pairs.empty()) reject("it changes no layer of the text model; check its target_modules");
  return pairs;
}

class Digest {
 public:
  void add(std::span<const std::byte> bytes) {
    const XXH128_hash_t part = XXH3_128bits(bytes.data(), bytes.size());
    parts_.insert(parts_.end(), {part.low64, part.high64});
  }
  void add(std::string_view text) { add(std::as_bytes(std::span(text))); }
  std::string text() const {
    const XXH128_hash_t hash = XXH3_128bits(parts_.data(), parts_.size() * sizeof(uint64_t));
    return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
  }

 private:
  std::vector<uint64_t> parts_;
};

std::string read_matrix(const Checkpoint& file, const std::string& name, int rows, int columns,
                        DType type, Digest& digest) {
  const StoredTensor& tensor = *file.find(name);
  if (!holds_floats(tensor)) {
    reject("its tensor {} is stored as {}; save it in float32, float16 or bfloat16", name,
           tensor.dtype_name);
  }
  if (tensor.shape != std::vector<int64_t>{rows, columns}) {
    reject(
        "its tensor {} has the shape [{}], but this model and {} imply [{}, {}]; check that it was "
        "trained for this model",
        name, fmt::join(tensor.shape, ", "), kAdapterConfigFile, rows, columns);
  }
  digest.add(tensor.dtype_name);
  digest.add(tensor.bytes);
  const size_t count = size_t{1} * rows * columns;
  std::string held(count * size_of(type), '\0');
  convert(tensor.bytes.data(), *tensor.dtype, held.data(), type, count);
  std::vector<float> values(count);
  convert(held.data(), type, values.data(), DType::float32, count);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    reject("its tensor {} has a value that is not a finite {}; check its training", name,
           name_of(type));
  }
  return held;
}

std::unique_ptr<Checkpoint> open_weights(const fs::path& folder) {
  if (!is_listed(folder / kAdapterWeightsFile) && is_listed(folder / "adapter_model.bin")) {
    reject(
        "it has only adapter_model.bin, a pickle, which could run code; save it again with "
        "safe_serialization=True");
  }
  return Checkpoint::of_file(folder, kAdapterWeightsFile);
}

}  // namespace

PeftReader::PeftReader(const ModelSpec& spec, DType weight_type, int max_rank,
                       const EngineOptions& options, ProgressSink progress)
    : weight_type_(weight_type),
      max_rank_(max_rank),
      hub_{.log = Logger(options.log),
           .progress = std::move(progress),
           .cache = options.download_dir,
           .adapter = true},
      model_names_(options.model_aliases) {
  model_names_.push_back(options.served_model_name.empty() ? options.model
                                                           : options.served_model_name);
  const ModelShard whole(spec, {});
  for (const WeightSpec& weight : whole.needs.adaptable) {
    for (const Segment& segment : weight.segments) {
      for (const std::string& spelling : trained_names_of(segment.name))
        targets_[spelling] = {segment.name, weight.inputs, segment.outputs};
    }
  }
}

void PeftReader::check_name(const std::string& name) const {
  constexpr size_t kLongestName = 256;
  if (name.empty() || name.size() > kLongestName) {
    reject_field("lora_name", "an adapter's name has {} bytes; give it one of 1 to {}", name.size(),
                 kLongestName);
  }
  if (std::ranges::count(model_names_, name) > 0) {
    reject_field("lora_name", "{} is the base model's name; give the adapter another", name);
  }
}

LoraWeights PeftReader::read(const LoraRequest& lora) const {
  check_name(lora.name);
  LoraWeights weights{.info = {.name = lora.name, .path = lora.path, .id = lora.id}};
  try {
    if (lora.path.empty()) reject("it has no path; give the folder that PEFT saved");
    ModelRequest hub = hub_;
    hub.model = lora.path;
    read_folder(find_model(hub), weights);
    if (!lora.fingerprint.empty() && lora.fingerprint != weights.info.fingerprint) {
      reject("{} has version {} of it, not {:.40}; restore that version", lora.path,
             weights.info.fingerprint, lora.fingerprint);
    }
  } catch (const Error& error) {
    throw Error(error.code(),
                fmt::format("cannot load the adapter {}: {}", lora.name, error.what()),
                "lora_path");
  }
  return weights;
}

void PeftReader::read_folder(const fs::path& folder, LoraWeights& weights) const {
  const Config config(folder / kAdapterConfigFile);
  check_settings(config);
  const ByModule ranks(config, "r", "rank_pattern");
  const ByModule alphas(config, "lora_alpha", "alpha_pattern");
  const bool rank_stabilised = config.flag("use_rslora", false);
  const std::unique_ptr<Checkpoint> file = open_weights(folder);
  const std::map<std::string, TensorPair> pairs = pair_tensors(*file);

  int& largest = weights.info.rank;
  std::set<std::string_view> seen;
  for (const auto& [module, names] : pairs) {
    const auto target = targets_.find(module);
    if (target == targets_.end()) {
      reject(
          "it changes {}, which is not a projection of attention or of a dense MLP that Lockstep "
          "can adapt in this model; check that it was trained for this model, or {}",
          module, kMerge);
    }
    if (!seen.insert(target->second.name).second)
      reject("it changes {} under two names; save it again", target->second.name);
    const Config& rank = ranks.of(module);
    if (rank.as_count() == 0) rank.must_be("above 0");
    largest = std::max(largest, rank.as_count());
  }
  if (largest > max_rank_) {
    reject("its rank is {0}, but --max-lora-rank is {1}; start with --max-lora-rank {0}", largest,
           max_rank_);
  }

  Digest digest;
  for (const auto& [module, names] : pairs) {
    const auto& [name, inputs, outputs] = targets_.at(module);
    const int rank = ranks.of(module).as_count();
    const auto scale = static_cast<float>(alphas.of(module).as<double>() /
                                          (rank_stabilised ? std::sqrt(rank) : rank));
    if (!std::isfinite(scale)) alphas.of(module).must_be("a smaller number");
    digest.add(fmt::format("{} {}", module, std::bit_cast<uint32_t>(scale)));
    const std::string a = read_matrix(*file, names[0], rank, inputs, weight_type_, digest);
    const std::string stored = read_matrix(*file, names[1], outputs, rank, weight_type_, digest);
    std::string b(stored.size(), '\0');
    const size_t size = size_of(weight_type_);
    transpose(reinterpret_cast<const std::byte*>(stored.data()), size * rank, outputs, rank, size,
              b.data());
    write_lora_module(name, {rank, inputs, outputs, scale, a, b}, weights.message);
  }
  weights.info.fingerprint = digest.text();
}

}  // namespace lockstep
