#include "runtime/scheduling/speculative_config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/fields.h"

namespace lockstep {
namespace {

constexpr int kMostDrafts = 256;
constexpr int kLongestLookup = 256;

constexpr auto kCommonKeys =
    std::to_array<std::string_view>({"method", "num_speculative_tokens", "adaptive"});
constexpr auto kLookupKeys =
    std::to_array<std::string_view>({"prompt_lookup_min", "prompt_lookup_max"});
constexpr auto kModelKeys = std::to_array<std::string_view>(
    {"model", "revision", "quantization", "draft_tensor_parallel_size"});
/// These tune vLLM's own kernels and draws.
constexpr auto kIgnoredKeys = std::to_array<std::string_view>(
    {"enforce_eager", "attention_backend", "moe_backend", "code_revision", "draft_sample_method",
     "disable_padded_drafter_batch", "use_local_argmax_reduction", "disable_by_batch_size",
     "enable_adaptive_verification"});

bool names_lookup(std::string_view name) {
  return name == "ngram" || name == "[ngram]" || name == "ngram_gpu";
}

bool names_head(std::string_view name) { return name == "mtp" || name.ends_with("_mtp"); }

/// As in vLLM, "model" may name a method.
bool names_method(std::string_view model) { return names_lookup(model) || model == "mtp"; }

DraftMethod method_of(const Fields& given) {
  const std::string model = given.text("model");
  const std::string implied = model.empty() || names_method(model) ? model : "draft_model";
  const std::string name = given.text("method", implied);
  if (name == "none") return DraftMethod::none;
  if (names_lookup(name)) return DraftMethod::ngram;
  if (names_head(name)) return DraftMethod::mtp;
  if (name != "draft_model") {
    given.refuse("method", R"(use "ngram", "mtp" or "none", or give a smaller "model")");
  }
  if (model.empty()) given.refuse("model", "name a smaller model with the same vocabulary");
  return DraftMethod::draft_model;
}

void check_keys(const Fields& given, DraftMethod method) {
  std::vector<std::string_view> known(kCommonKeys.begin(), kCommonKeys.end());
  if (method == DraftMethod::ngram) std::ranges::copy(kLookupKeys, std::back_inserter(known));
  if (method == DraftMethod::draft_model) std::ranges::copy(kModelKeys, std::back_inserter(known));
  for (const std::string& key : given.keys()) {
    if (!given.has(key) || std::ranges::count(known, key) > 0) continue;
    if (std::ranges::count(kIgnoredKeys, key) > 0) continue;
    if (key == "model" && names_method(given.text(key))) continue;
    given.refuse(
        key, fmt::format("leave it out, since this method takes only {}", fmt::join(known, ", ")));
  }
}

int count_of(const Fields& given, std::string_view key, int fallback, int most) {
  const int count = given.get<int>(key).value_or(fallback);
  if (count < 1 || count > most) given.refuse(key, fmt::format("use a number from 1 to {}", most));
  return count;
}

SpeculativeConfig read_lookup(const Fields& given) {
  SpeculativeConfig config = default_lookup();
  config.lookup_min = count_of(given, "prompt_lookup_min", config.lookup_min, kLongestLookup);
  config.lookup_max = count_of(given, "prompt_lookup_max",
                               std::max(config.lookup_min, config.lookup_max), kLongestLookup);
  if (config.lookup_min > config.lookup_max) {
    given.refuse("prompt_lookup_min", "use at most prompt_lookup_max");
  }
  return config;
}

SpeculativeConfig read_draft_model(const Fields& given) {
  constexpr std::string_view kRanks = "draft_tensor_parallel_size";
  return {.method = DraftMethod::draft_model,
          .max_drafts = 3,
          .model = given.text("model"),
          .revision = given.text("revision"),
          .quantization = given.text("quantization"),
          .tensor_parallel_size = given.has(kRanks) ? count_of(given, kRanks, 1, 1024) : 0};
}

}  // namespace

std::optional<SpeculativeConfig> parse_speculative_config(std::string_view json) {
  if (json.empty()) return std::nullopt;
  const std::string flag = "--speculative-config";
  if (const Json value = parse_json(json, flag); !value.is_object()) {
    reject(R"({} is {}, but must be a JSON object, such as {{"method": "none"}})", flag,
           describe(value));
  }
  const Fields given = Fields::parse(json, flag);
  if (given.empty()) return std::nullopt;
  const DraftMethod method = method_of(given);
  if (method == DraftMethod::none) return SpeculativeConfig();
  check_keys(given, method);

  SpeculativeConfig config{.method = DraftMethod::mtp, .max_drafts = 1};
  if (method == DraftMethod::ngram) config = read_lookup(given);
  if (method == DraftMethod::draft_model) config = read_draft_model(given);
  config.max_drafts = count_of(given, "num_speculative_tokens", config.max_drafts, kMostDrafts);
  config.adaptive = given.flag("adaptive", true);
  return config;
}

SpeculativeConfig default_lookup() {
  return {.method = DraftMethod::ngram, .max_drafts = 15, .lookup_min = 1, .lookup_max = 32};
}

}  // namespace lockstep
