#pragma once

// What the codecs share: reading packed codes, and scales by their global position.

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>

#include "core/arithmetic.h"
#include "parallel/weights/weight_scheme.h"

namespace lockstep::codecs {

inline const ModuleTensors::Types kFloats = {"F32", "BF16", "F16"};

inline int bits_of(const WeightForm& form) { return form.codes == Quantization::int4 ? 4 : 8; }
/// The 32-bit words that so many codes take.
inline int words_for(int codes, int bits) { return ceil_div(codes, 32 / bits); }

/// Codes of 4 or 8 bits that follow each other along a row, from the lowest bits up.
void unpack_along(const Plane& plane, int bits, Range rows, Range columns, uint8_t* to);

/// How a word holds the codes of neighbouring rows.
struct WordOrder {
  int bits = 4;
  std::array<int, 8> places = {0, 1, 2, 3, 4, 5, 6, 7};  ///< Of each row, from the lowest bits.
  uint32_t added = 0;                                    ///< To each word, first.
};
/// `rows` are those of the codes, and the plane has a row for each word's worth of them.
void unpack_across(const Plane& plane, const WordOrder& order, Range rows, Range columns,
                   uint8_t* to);

/// Reads scales of any type, where a plane's row serves `block_rows` outputs. U8 counts as E8M0.
void read_scales(const Plane& plane, int block_rows, Range rows, Range groups, float* to);
/// The plane of a codec's scales: one for each of its blocks.
Plane scales_of(const WeightCodec& codec, const ModuleTensors& tensors, std::string_view part,
                ModuleTensors::Types types);
/// The codec's form, with the type that its scales have. Where they are few, it stays float32.
WeightForm form_with(const WeightCodec& codec, const Plane& scales);

/// Throws unless this part, if it is there, puts each input in the group of its position.
void refuse_act_order(const ModuleTensors& tensors, std::string_view part, int group);

}  // namespace lockstep::codecs
