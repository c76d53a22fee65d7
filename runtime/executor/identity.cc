#include "runtime/executor/identity.h"

#include <xxhash.h>

#include <bit>
#include <fstream>

#include "core/dtype.h"
#include "core/model_file.h"
#include "runtime/models/config.h"
#include "runtime/scheduling/sampler_state.h"

namespace lockstep {
namespace {

uint64_t hash_file(const std::filesystem::path& path, uint64_t hash) {
  std::ifstream file(path, std::ios::binary);
  std::string piece(size_t{1} << 16, '\0');
  while (file.read(piece.data(), std::ssize(piece)).gcount() > 0) {
    hash = XXH3_64bits_withSeed(piece.data(), file.gcount(), hash);
  }
  return hash;
}

/// As the folder lists them, whichever the engine goes on to use.
std::vector<int> listed_end_tokens(const std::filesystem::path& folder) {
  constexpr const char* kKey = "eos_token_id";
  if (const auto file = folder / "generation_config.json"; is_listed(file)) {
    if (const Config generation(file); generation.has(kKey)) return generation.integers(kKey);
  }
  return Config(folder / "config.json").integers(kKey);
}

std::string spell(const EngineOptions& options, const Rank& rank, DType weights, DType cache,
                  uint64_t language) {
  return fmt::format("{}-{}-{}{}-{:016x}", rank.fingerprint(), name_of(weights), name_of(cache),
                     options.quantization, language);
}

std::string spell_as_loaded(const EngineOptions& options, const Rank& rank, uint64_t language) {
  return spell(options, rank, rank.settings().weights.type, rank.settings().cache_type, language);
}

}  // namespace

uint64_t hash_language(const std::filesystem::path& folder, const LoadedTokenizer& loaded) {
  uint64_t hash = hash_file(folder / "generation_config.json", 0);
  if (loaded.tokenizer) {
    const std::string info = loaded.tokenizer->info_json();
    hash =
        XXH3_64bits_withSeed(info.data(), info.size(), hash_file(folder / "tokenizer.json", hash));
  }
  std::vector<int> end_tokens = listed_end_tokens(folder);
  if (loaded.end_token) end_tokens.push_back(*loaded.end_token);
  return XXH3_64bits_withSeed(end_tokens.data(), end_tokens.size() * sizeof(int), hash);
}

std::vector<std::string> stamps_of(const EngineOptions& options, const Rank& rank,
                                   uint64_t language) {
  // A format that the flags leave open has a fixed spelling, whatever is chosen and on any device.
  const Settings& settings = rank.settings();
  const bool has_dtype = options.dtype != "auto";
  const DType weights = has_dtype ? settings.weights.type : rank.spec().stored_type;
  const DType open_cache = has_dtype && weights == DType::float32 ? DType::float32 : DType::float16;
  const DType cache = options.kv_cache_dtype != "auto" ? settings.cache_type : open_cache;
  return {spell(options, rank, weights, cache, language), spell_as_loaded(options, rank, language)};
}

std::string fingerprint_of(const EngineOptions& options, const Rank& rank, uint64_t language) {
  const std::string& instruction_set = rank.backend().traits().instruction_set;
  // One draw stands for them all.
  auto rest = std::bit_cast<uint64_t>(draw_uniform(1, 2, 3));
  for (const RotarySpec& rotary : rank.spec().rotaries) {
    const std::vector<float>& turns = rotary.short_frequencies;
    rest = XXH3_64bits_withSeed(turns.data(), turns.size() * sizeof(float),
                                rest + rotary.short_context);
  }
  return fmt::format("{}-{}-{:016x}", spell_as_loaded(options, rank, language),
                     instruction_set.empty() ? "cuda" : instruction_set, rest);
}

}  // namespace lockstep
