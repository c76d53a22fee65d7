#pragma once

// One codec for each layout of tensors, and one reader for each `quant_method`'s settings.

#include <string_view>

#include "core/fields.h"
#include "parallel/weights/weight_scheme.h"

namespace lockstep::codecs {

inline constexpr int kWhole = WeightForm::kWholeRow;

/// FP8 codes, with a scale for each block of so many outputs and inputs.
WeightCodec fp8(int block_rows, int group, bool fp8_activations);
/// The same, from a list of those two sizes.
WeightCodec fp8_by_block(const Config& settings, std::string_view key, bool fp8_activations);
/// E2M1 codes, with a power of two for each 32.
WeightCodec mxfp4();
/// E2M1 codes, with an FP8 scale for each 16 and one more for the tensor. ModelOpt multiplies by
/// that one, and compressed-tensors divides.
WeightCodec nvfp4_of_modelopt();
WeightCodec nvfp4_of_compressed_tensors();

struct SchemeInput {
  const Config& settings;
  DType model_type = DType::float32;  ///< As config.json has it.
};

WeightScheme read_awq(const SchemeInput& input);
WeightScheme read_compressed_tensors(const SchemeInput& input);
WeightScheme read_fbgemm_fp8(const SchemeInput& input);
WeightScheme read_fp8(const SchemeInput& input);
WeightScheme read_gptq(const SchemeInput& input);
WeightScheme read_modelopt(const SchemeInput& input);
WeightScheme read_mxfp4(const SchemeInput& input);

/// The modules under these keys, as `ModuleNames::add_parts` takes them.
ModuleNames read_parts(const Config& settings, std::initializer_list<std::string_view> keys);
/// A text in lower case, which must be one of `known`. If it is left out, it is the first.
std::string read_choice(const Config& settings, std::string_view key,
                        std::initializer_list<std::string_view> known);
/// A codec of integers under the key `bits`, whose `group_size` may be -1 for all of a row.
WeightCodec integers(const Config& settings, std::string_view bits, ScaleType scales, bool zeros);

}  // namespace lockstep::codecs
