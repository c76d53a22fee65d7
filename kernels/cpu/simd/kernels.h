#pragma once

// One instruction set's kernels. Each does what its namesake in `Backend` says.

#include <algorithm>

#include "kernels/cpu/kernel_table.h"

namespace lockstep::cpu::LOCKSTEP_ISA {

std::unique_ptr<Matrix> pack(Context& context, const MatrixSource& source, DType type);
std::unique_ptr<Matrix> pack_quantized(Context& context, const MatrixSource& source, DType type);
void embed(Context& context, const EmbedArgs& args);
void add_norm(Context& context, const AddNormArgs& args);
void matmul(Context& context, const MatmulArgs& args);
/// Does nothing, and says so, unless the context has AMX and the weights and units suit.
bool try_amx_matmul(Context& context, const MatmulArgs& args);
/// Does nothing, and says so, unless there are few rows and the shape suits.
bool try_streamed_matmul(Context& context, const MatmulArgs& args);
/// The same for quantised weights that take float32 inputs.
bool try_dequantizing_matmul(Context& context, const MatmulArgs& args);
/// For weights that take integers, and a product that is not empty.
void quantized_matmul(Context& context, const MatmulArgs& args);
void activate(Context& context, const ActivateArgs& args);
void rotary_angles(Context& context, const RotaryAnglesArgs& args);
void mean_squares(Context& context, const MeanSquaresArgs& args);
void rotate_and_cache(Context& context, const RotateAndCacheArgs& args);
void attend(Context& context, const AttendArgs& args);
void sample(Context& context, const SampleArgs& args);
DeviceLimits measure_limits(Context& context, const std::function<void()>& together);
std::unique_ptr<ExpertKernels> make_expert_kernels(Context& context);
std::unique_ptr<StateKernels> make_state_kernels(Context& context);
std::unique_ptr<LatentKernels> make_latent_kernels(Context& context);
std::unique_ptr<LoraKernels> make_lora_kernels(Context& context);

/// A matmul's work that is less than this is not worth another thread's time.
inline constexpr int64_t kLeastThreadProducts = 32768;
/// A thread that has streamed its share of the weights helps with this many others.
inline constexpr int kHelpedShares = 2;

template <typename T>
T* row_of(const Rows& rows, int row) {
  return static_cast<T*>(rows.data) + row * rows.stride;
}

/// Calls `work(row)` for each row, on more than one thread only if that pays. A row's `cost` is in
/// elements of a plain loop.
template <typename Work>
void for_each_row(ThreadPool& pool, int rows, int64_t cost, const Work& work) {
  constexpr int64_t kLeastTaskCost = 8192;
  const int64_t worthwhile = std::max<int64_t>(1, rows * cost / kLeastTaskCost);
  const auto tasks = static_cast<int>(std::min<int64_t>({rows, worthwhile, 4 * pool.size()}));
  pool.run(tasks, [&](int task, int /*thread*/) {
    const Range share = share_of(rows, task, tasks);
    for (int row = share.first; row < share.end(); ++row) work(row);
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
