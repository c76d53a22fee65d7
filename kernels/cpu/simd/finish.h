#pragma once

// What every matmul does to its sums last.

#include "core/range.h"
#include "kernels/cpu/simd/formats.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/soft_cap.h"
#include "kernels/layer_args.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

inline bool has_finish(const MatmulArgs& args) { return args.bias != nullptr || args.softcap > 0; }

/// Applies the bias and the soft cap to whole sums.
inline void finish(const MatmulArgs& args, Range columns, float* sums) {
  for (int i = 0; i < columns.count; i += kLanes) {
    const int left = columns.count - i;
    Floats value = load_some(sums + i, left);
    if (args.bias != nullptr) value += load_some(args.bias + columns.first + i, left);
    store_some(args.softcap > 0 ? soft_cap(value, args.softcap) : value, sums + i, left);
  }
}

HWY_INLINE void write_sums(const float* sums, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) store_some(load(sums + i), out + i, count - i);
}

HWY_INLINE void write_totals(const double* totals, int count, bool adds, double* out) {
  int i = 0;
  for (; i + kDoubleLanes <= count; i += kDoubleLanes) {
    const Doubles values = hn::LoadU(kDoubles, totals + i);
    hn::StoreU(adds ? values + hn::LoadU(kDoubles, out + i) : values, kDoubles, out + i);
  }
  for (; i < count; ++i) out[i] = adds ? totals[i] + out[i] : totals[i];
}

/// Writes some whole sums of one row to the output, finished or accumulated.
template <typename Sum>
HWY_INLINE void write_line(const MatmulArgs& args, int row, Range columns, Sum* line) {
  Sum* out = row_of<Sum>(args.out, row) + columns.first;
  if constexpr (std::is_same_v<Sum, double>) {
    write_totals(line, columns.count, args.accumulate, out);
  } else {
    if (has_finish(args)) finish(args, columns, line);
    write_sums(line, columns.count, out);
  }
}

/// The whole of a matmul that has no inputs.
inline void write_empty_sums(const MatmulArgs& args, int outputs) {
  if (args.accumulate) return;
  for (int row = 0; row < args.in.count; ++row) {
    if (args.unit > 0) {
      std::fill_n(row_of<double>(args.out, row), outputs, 0.0);
    } else {
      std::fill_n(row_of<float>(args.out, row), outputs, 0.0F);
      finish(args, {.count = outputs}, row_of<float>(args.out, row));
    }
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
