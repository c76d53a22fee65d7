#include <array>
#include <cstring>
#include <random>
#include <span>

#include "core/arithmetic.h"
#include "kernels/check/workbench.h"
#include "kernels/lora_kernels.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

struct LoraCase {
  int inputs = 0;
  int outputs = 0;
  int unit = 0;
};

constexpr int kMaxRank = 24;
constexpr int kRows = 12;
/// By slot.
constexpr std::array kRanks = {kMaxRank, 4};
constexpr std::array kScales = {0.5F, 2.0F};

/// Small whole numbers, whose products and sums are exact in every type.
Values whole_numbers(std::mt19937& random, size_t count) {
  Values values(count);
  for (double& value : values) value = static_cast<double>(random() % 3) - 1;
  return values;
}

struct Adapter {
  int rank = 0;
  Values a;  ///< [rank, inputs].
  Values b;  ///< [outputs, rank].
};

/// Writes it as `LoraPart` describes.
void write_slot(const Adapter& adapter, float scale, const LoraCase& shape, DType type,
                std::byte* slot, int64_t matrix_bytes) {
  const int stride = ceil_div(shape.inputs, kLoraInputStep) * kLoraInputStep;
  Values a(size_t{1} * adapter.rank * stride);
  Values b(size_t{1} * ceil_div(shape.outputs, kLoraPanel) * adapter.rank * kLoraPanel);
  for (int rank = 0; rank < adapter.rank; ++rank) {
    for (int i = 0; i < shape.inputs; ++i)
      a[rank * stride + i] = adapter.a[rank * shape.inputs + i];
    for (int i = 0; i < shape.outputs; ++i) {
      b[(i / kLoraPanel * adapter.rank + rank) * kLoraPanel + i % kLoraPanel] =
          adapter.b[i * adapter.rank + rank];
    }
  }
  const LoraPart part{matrix_bytes, 2 * matrix_bytes, adapter.rank, scale, {0, shape.outputs}};
  std::memcpy(slot, &part, sizeof(part));
  convert(a.data(), DType::float64, slot + part.a, type, a.size());
  convert(b.data(), DType::float64, slot + part.b, type, b.size());
}

void expect_exact_products(Backend& backend, const LoraCase& shape) {
  constexpr int64_t kMatrixBytes = 1 << 17;
  const BackendTraits& traits = backend.traits();
  std::mt19937 random(shape.inputs);
  std::vector<std::byte> slots(kRanks.size() * 3 * kMatrixBytes);
  std::vector<Adapter> adapters;
  for (size_t slot = 0; slot < kRanks.size(); ++slot) {
    const size_t rank = kRanks[slot];
    adapters.push_back({kRanks[slot], whole_numbers(random, rank * shape.inputs),
                        whole_numbers(random, rank * shape.outputs)});
    write_slot(adapters.back(), kScales[slot], shape, traits.weight_type,
               &slots[slot * 3 * kMatrixBytes], kMatrixBytes);
  }
  const std::vector<LoraTile> tiles = {
      {0, 8, {11, 0, 2, 3, 5, 6, 8, 9}}, {-1, 1, {4}}, {1, 3, {1, 10, 7}}};
  const Values in = whole_numbers(random, size_t{kRows} * shape.inputs);
  Values expected = whole_numbers(random, size_t{kRows} * shape.outputs);

  Workbench bench(backend);
  const DType sum_type = shape.unit > 0 ? DType::float64 : DType::float32;
  const LoraArgs args{.slots = bench.put(slots),
                      .slot_bytes = 3 * kMatrixBytes,
                      .weight_type = traits.weight_type,
                      .tiles = bench.put(tiles),
                      .tile_count = static_cast<int>(tiles.size()),
                      .parts = {0, 1},
                      .max_rank = kMaxRank,
                      .widest = shape.outputs,
                      .in = bench.rows(in, traits.activation_type, kRows, shape.inputs),
                      .unit = shape.unit,
                      .low = bench.rows({}, sum_type, kRows, kMaxRank),
                      .out = bench.rows(expected, sum_type, kRows, shape.outputs)};
  backend.loras()->shrink(args);
  backend.loras()->expand(args);

  for (const LoraTile& tile : tiles) {
    if (tile.slot < 0) continue;
    const Adapter& adapter = adapters[tile.slot];
    for (const int row : std::span(tile.rows).first(tile.count)) {
      for (int rank = 0; rank < adapter.rank; ++rank) {
        double low = 0;
        for (int i = 0; i < shape.inputs; ++i)
          low += in[row * shape.inputs + i] * adapter.a[rank * shape.inputs + i];
        for (int i = 0; i < shape.outputs; ++i)
          expected[row * shape.outputs + i] +=
              kScales[tile.slot] * low * adapter.b[i * adapter.rank + rank];
      }
    }
  }
  EXPECT_TRUE(bench.get(args.out) == expected)
      << shape.inputs << " inputs, in " << name_of(traits.weight_type);
  CheckResult guards;
  bench.check_guards(guards);
  EXPECT_EQ(guards.failure, "");
}

class Lora : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, Lora, all_devices(), device_name);

TEST_P(Lora, EachRowGainsItsOwnAdaptersProduct) {
  for (const auto& backend : backends) {
    for (const LoraCase& shape : {LoraCase{1024, 320}, {75, 70}, {640, 96, 128}, {60, 33, 12}})
      expect_exact_products(*backend, shape);
  }
}

}  // namespace
}  // namespace lockstep
