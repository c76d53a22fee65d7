#include "parallel/weights/codecs/schemes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <cctype>
#include <map>

#include "core/checkpoint/weight_files.h"
#include "core/model_file.h"
#include "parallel/weights/codecs/codecs.h"

namespace lockstep {
namespace {

Config find_settings(const std::filesystem::path& folder, const Config& whole, const Config& text) {
  // The second is what compressed-tensors first called it.
  for (const char* key : {"quantization_config", "compression_config"}) {
    for (const Config* config : {&whole, &text}) {
      if (!config->section(key).empty()) return config->section(key);
    }
  }
  const std::filesystem::path file = folder / kQuantizationFile;
  return is_listed(file) ? Config(file).required("quantization").as_object() : Config();
}

}  // namespace

std::shared_ptr<const WeightScheme> read_weight_scheme(const std::filesystem::path& folder,
                                                       const Config& whole, const Config& text,
                                                       DType model_type) {
  static const std::map<std::string, WeightScheme (*)(const codecs::SchemeInput&)> kMethods = {
      {"awq", codecs::read_awq},
      {"compressed-tensors", codecs::read_compressed_tensors},
      {"fbgemm_fp8", codecs::read_fbgemm_fp8},
      {"fp8", codecs::read_fp8},
      {"gptq", codecs::read_gptq},
      {"modelopt", codecs::read_modelopt},
      {"modelopt_fp4", codecs::read_modelopt},
      {"modelopt_mixed", codecs::read_modelopt},
      {"mxfp4", codecs::read_mxfp4}};
  const Config settings = find_settings(folder, whole, text);
  if (!settings) return nullptr;
  const bool has_algorithm = settings.has("quant_algo") || settings.has("kv_cache_quant_algo");
  const auto method = kMethods.find(settings.text("quant_method", has_algorithm ? "modelopt" : ""));
  if (method == kMethods.end()) {
    settings.refuse(
        "quant_method",
        "Lockstep reads awq, compressed-tensors, fbgemm_fp8, fp8, gptq, modelopt and mxfp4; use "
        "such a checkpoint, or the unquantised one with --quantization int8 or int4");
  }
  auto scheme = std::make_shared<WeightScheme>(method->second({settings, model_type}));
  const std::string json = to_text(settings.json());
  if (scheme->has_codecs()) scheme->hash = XXH3_64bits(json.data(), json.size());
  return scheme;
}

namespace codecs {

ModuleNames read_parts(const Config& settings, std::initializer_list<std::string_view> keys) {
  ModuleNames names;
  for (const std::string_view key : keys) {
    for (const std::string& name : settings.texts(key)) names.add_parts(name);
  }
  return names;
}

std::string read_choice(const Config& settings, std::string_view key,
                        std::initializer_list<std::string_view> known) {
  std::string choice = settings.text(key, std::string(*known.begin()));
  for (char& c : choice) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (std::ranges::count(known, choice) == 0) {
    settings.refuse(
        key, fmt::format("Lockstep reads only {}", fmt::join(known.begin(), known.end(), ", ")));
  }
  return choice;
}

WeightCodec integers(const Config& settings, std::string_view bits, ScaleType scales, bool zeros) {
  const int count = settings.size(bits);
  if (count != 4 && count != 8) settings.refuse(bits, "Lockstep reads integers of 4 or 8 bits");
  const bool grouped = settings.number("group_size", -1) != -1;
  return {.name = count == 4 ? "int4" : "int8",
          .form = {count == 4 ? Quantization::int4 : Quantization::int8,
                   grouped ? scales : ScaleType::float32,
                   grouped ? settings.size("group_size") : kWhole, zeros}};
}

}  // namespace codecs
}  // namespace lockstep
