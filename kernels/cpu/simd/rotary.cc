// Rotary positions, and the writing of keys and values to the cache.

#include <cmath>

#include "kernels/cpu/simd/grid.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/norm.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

void norm_and_rotate(const RotateAndCacheArgs& args, int token, bool is_key, int index,
                     float* head) {
  const int dim = args.heads.head_dim;
  Norm norm{is_key ? args.key_norm : args.query_norm, args.epsilon};
  if (args.mean_squares != nullptr) {
    norm.weight += index * dim;
    norm.mean_square = static_cast<const double*>(args.mean_squares)[2 * token + is_key];
  }
  if (norm.weight != nullptr) normalize(norm, head, dim, head);
  if (!is_key && args.query_growth > 0) {
    const int periods = args.positions[token] / args.growth_period;
    const float gain = 1 + args.query_growth * std::log(static_cast<float>(1 + periods));
    for (int d = 0; d < dim; ++d) head[d] *= gain;
  }
  const int pairs = args.angles.width / 2;
  if (pairs == 0) return;
  const auto* angles = row_of<float>(args.angles, token);
  for (int i = 0; i < pairs; i += kLanes) {
    const int left = pairs - i;
    const Floats cos = load_some(angles + i, left);
    const Floats sin = load_some(angles + pairs + i, left);
    const Floats x = load_some(head + i, left);
    const Floats y = load_some(head + pairs + i, left);
    store_some(hn::NegMulAdd(y, sin, x * cos), head + i, left);
    store_some(hn::MulAdd(x, sin, y * cos), head + pairs + i, left);
  }
}

template <typename Format>
void cache_token(const RotateAndCacheArgs& args, int token) {
  using Stored = typename Format::Stored;
  const CacheView& cache = args.cache;
  const int dim = args.heads.head_dim;
  const int64_t block = args.slots[token] / cache.block_size;
  const int64_t slot = args.slots[token] % cache.block_size;
  const int64_t lane = cache.packed ? slot % kKeyPanel : 0;
  const int spacing = cache.packed ? kKeyPanel : 1;
  float* keys = row_of<float>(args.qkv, token) + args.heads.query_heads * dim;
  float* values = keys + args.heads.kv_heads * dim;
  for (int head = 0; head < args.heads.kv_heads; ++head) {
    const auto address = [&](const PagedTensor& tensor, int64_t at) {
      return static_cast<Stored*>(tensor.data) + block * tensor.block_stride +
             at * tensor.slot_stride + head * tensor.head_stride;
    };
    float key[kMaxHeadDim];
    widen<Float32>(keys + head * dim, dim, key);
    norm_and_rotate(args, token, true, head, key);
    Stored narrowed[kMaxHeadDim];
    narrow<Format>(key, dim, cache.keys.scale, narrowed);
    Stored* to = address(cache.keys, slot - lane) + lane;
    for (int d = 0; d < dim; ++d) to[d * spacing] = narrowed[d];
    float* value = values + head * dim;
    if (args.value_norm) normalize({.epsilon = args.epsilon}, value, dim, value);
    narrow<Format>(value, dim, cache.values.scale, address(cache.values, slot));
  }
}

}  // namespace

void rotary_angles(Context& context, const RotaryAnglesArgs& args) {
  const int pairs = args.out.width / 2;
  for_each_row(context.pool, args.out.count, int64_t{args.out.width} * 32, [&](int token) {
    auto* out = row_of<float>(args.out, token);
    for (int pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(args.positions[token]) * args.frequencies[pair];
      out[pair] = args.scale * std::cos(angle);
      out[pairs + pair] = args.scale * std::sin(angle);
    }
  });
}

void mean_squares(Context& context, const MeanSquaresArgs& args) {
  const HeadLayout& heads = args.heads;
  const int first_key = heads.query_heads + (heads.first_head % heads.group != 0);
  for_each_row(context.pool, args.qkv.count, args.qkv.width, [&](int token) {
    // Each head is a unit of the sum.
    const auto part_of = [&](int first, int end, int all_heads) {
      double sum = 0;
      for (int head = first; head < end; ++head) {
        const float squares =
            sum_of_squares(row_of<float>(args.qkv, token) + head * heads.head_dim, heads.head_dim);
        sum +=
            hn::GetLane(on_grid(splat(squares / static_cast<float>(all_heads * heads.head_dim))));
      }
      return sum;
    };
    double* out = static_cast<double*>(args.out) + 2 * token;
    out[0] = part_of(0, heads.query_heads, args.all_query_heads);
    out[1] =
        part_of(first_key, heads.query_heads + heads.kv_heads, args.all_query_heads / heads.group);
  });
}

void rotate_and_cache(Context& context, const RotateAndCacheArgs& args) {
  check_head_dim(args.heads.head_dim);
  for_each_row(context.pool, args.qkv.count, int64_t{args.qkv.width} * 4, [&](int token) {
    for (int head = 0; head < args.heads.query_heads; ++head) {
      norm_and_rotate(args, token, false, head,
                      row_of<float>(args.qkv, token) + head * args.heads.head_dim);
    }
    if (args.slots[token] < 0) return;
    with_format(args.cache.dtype,
                [&]<typename Format>(Format) { cache_token<Format>(args, token); });
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
