// Norms and activations.

#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/norm.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

void add_norm_row(const AddNormArgs& args, int row) {
  const int width = args.residual.width;
  const bool doubles = args.update.dtype == DType::float64;
  auto* residual = row_of<float>(args.residual, row);
  // Until the end, `out` holds what is added.
  auto* out = row_of<float>(args.out, row);
  for (int i = 0; i < width; i += kLanes) {
    Floats value = splat(0);
    if (args.update.data != nullptr) {
      value = doubles ? load_some<Float64>(row_of<double>(args.update, row) + i, width - i)
                      : load_some(row_of<float>(args.update, row) + i, width - i);
    }
    if (args.bias != nullptr) value += load_some(args.bias + i, width - i);
    store_some(value, out + i, width - i);
  }
  if (args.update_weight != nullptr) normalize({args.update_weight, args.epsilon}, out, width, out);
  for (int i = 0; i < width; i += kLanes) {
    const Floats before = args.first ? splat(0) : load_some(residual + i, width - i);
    const Floats sum = before + load_some(out + i, width - i) * splat(args.update_scale);
    store_some(sum * splat(args.residual_scale), residual + i, width - i);
  }
  if (args.weight == nullptr) {
    std::copy_n(residual, width, out);
    return;
  }
  normalize({args.weight, args.epsilon, args.centred, args.norm_bias}, residual, width, out);
  if (args.replace_residual) std::copy_n(out, width, residual);
}

/// `x * sigmoid(y)`
HWY_INLINE Floats gated(Floats x, Floats y) {
  const Floats small = exponential(hn::Neg(hn::Abs(y)));
  return hn::IfThenElse(y < splat(0), x * small, x) / (splat(1) + small);
}

/// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
HWY_INLINE Floats gelu(Floats x) {
  const Floats z = hn::Abs(x) * splat(0.70710678F);
  const Floats t = splat(1) / hn::MulAdd(z, splat(0.3275911F), splat(1));
  Floats series = splat(1.061405429F);
  LOCKSTEP_UNROLL
  for (const float coefficient : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = hn::MulAdd(series, t, splat(coefficient));
  }
  const Floats tail = splat(0.5F) * t * series * exponential(hn::Neg(z * z));
  return x * hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

HWY_INLINE Floats apply(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu:
      return gated(x, x);
    case Activation::gelu:
      return gelu(x);
    case Activation::gelu_tanh:  // (1 + tanh(u)) / 2 is sigmoid(2 u).
      return gated(x, splat(1.59576912F) * x * hn::MulAdd(x * x, splat(0.044715F), splat(1)));
    case Activation::sigmoid:
      return gated(splat(1), x);
    case Activation::relu_squared:
      return hn::IfThenZeroElse(x < splat(0), x * x);
    case Activation::relu:
      break;
  }
  return hn::IfThenZeroElse(x < splat(0), x);
}

}  // namespace

void add_norm(Context& context, const AddNormArgs& args) {
  for_each_row(context.pool, args.residual.count, args.residual.width,
               [&](int row) { add_norm_row(args, row); });
}

void activate(Context& context, const ActivateArgs& args) {
  for_each_row(context.pool, args.out.count, args.out.width, [&](int row) {
    const int width = args.out.width;
    const Activation activation = args.activation;
    const auto* gate = row_of<float>(args.gate, row);
    const auto* up = args.up.data != nullptr ? row_of<float>(args.up, row) : nullptr;
    auto* out = row_of<float>(args.out, row);
    for (int i = 0; i < width; i += kLanes) {
      Floats value = apply(activation, load_some(gate + i, width - i));
      if (up != nullptr) value *= load_some(up + i, width - i);
      store_some(value, out + i, width - i);
    }
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
