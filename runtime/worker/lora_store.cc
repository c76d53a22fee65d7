#include "runtime/worker/lora_store.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "parallel/transport/agreement.h"
#include "runtime/lora/lora_weights.h"
#include "runtime/lora/peft_adapter.h"

namespace lockstep {
namespace {

void pack_a(const LoraLayout::Part& part, const LoraModule& module, size_t size, std::byte* to) {
  const size_t pitch = size * round_up(part.inputs.count, kLoraInputStep);
  for (size_t rank = 0; std::cmp_less(rank, module.rank); ++rank) {
    const char* from = module.a.data() + size * (rank * module.inputs + part.inputs.first);
    std::memcpy(to + rank * pitch, from, size * part.inputs.count);
  }
}

void pack_b(const LoraLayout::Part& part, const LoraModule& module, size_t size, std::byte* to) {
  const size_t pitch = size * kLoraPanel;
  const size_t panel_bytes = pitch * round_up(module.rank, kLoraRankStep);
  std::string kept;
  for (size_t rank = 0; std::cmp_less(rank, module.rank); ++rank) {
    kept.clear();
    for (const Range rows : part.rows)
      kept += module.b.substr(size * (rank * module.outputs + rows.first), size * rows.count);
    for (size_t at = 0; at < kept.size(); at += pitch) {
      std::memcpy(to + at / pitch * panel_bytes + rank * pitch, &kept[at],
                  std::min(pitch, kept.size() - at));
    }
  }
}

}  // namespace

LoraLayout lay_out_loras(const ModelSpec& spec, const Settings& settings, const Backend& backend,
                         int rank, int ranks) {
  const ModelShard shard(spec,
                         {.rank = rank,
                          .ranks = ranks,
                          .layers = spec.encoder ? std::nullopt : std::optional(settings.layers)});
  return {shard.needs.adaptable, rank, ranks, backend.traits().partial_type == DType::float64};
}

void LoraStore::change(Communicator& host, LoraChange change) {
  std::array counts{change.added, static_cast<int32_t>(change.dropped.size())};
  host.broadcast(counts.data(), sizeof(counts));
  const int32_t added = counts[0];
  change.dropped.resize(counts[1]);
  if (counts[1] > 0) host.broadcast(change.dropped.data(), counts[1] * sizeof(int32_t));
  for (const int32_t number : change.dropped) adapters_.erase(number);
  if (added == 0) return;
  broadcast_text(host, change.message);
  try {
    together(host, [&] { add(added, change.message); });
  } catch (const AgreedError&) {
    adapters_.erase(added);
    throw;
  }
}

void LoraStore::load_first(Communicator& host, const ModelSpec& spec, const Settings& settings,
                           const EngineOptions& options) {
  auto count = static_cast<int32_t>(options.lora_modules.size());
  host.broadcast(&count, sizeof(count));
  std::optional<PeftReader> reader;
  for (int32_t number = 1; number <= count; ++number) {
    LoraChange next{.added = number};
    together(host, [&] {
      if (host.rank() != 0) return;
      if (!reader)
        reader.emplace(spec, settings.weights.type, settings.max_lora_rank, options,
                       options.progress);
      const LoraRequest& lora = options.lora_modules[number - 1];
      if (std::ranges::count(first_, lora.name, &LoraInfo::name) > 0)
        reject("--lora-modules has two adapters named {}; rename one", lora.name);
      LoraWeights weights = reader->read(lora);
      first_.push_back(std::move(weights.info));
      next.message = std::move(weights.message);
    });
    change(host, std::move(next));
  }
}

void LoraStore::add(int32_t number, std::string_view message) {
  const DType type = backend_.traits().weight_type;
  const std::map<std::string_view, LoraModule> modules = read_lora_modules(message, type);
  const std::vector<LoraLayout::Part>& parts = layout_.parts();
  Adapter adapter{.bytes = layout_.table_bytes()};
  const auto take = [&](size_t bytes) {
    return static_cast<int64_t>(std::exchange(adapter.bytes, adapter.bytes + bytes));
  };
  std::vector<LoraPart> table(parts.size());
  // In the order in which they are read: all of a layer's A, and then all of its B.
  std::vector<size_t> without_b;
  for (size_t index = 0; index < parts.size(); ++index) {
    const LoraLayout::Part& part = parts[index];
    if (const auto found = modules.find(part.module); found != modules.end()) {
      const int rank = round_up(found->second.rank, kLoraRankStep);
      table[index] = {.a = take(LoraLayout::a_bytes(part, rank, type)),
                      .rank = rank,
                      .scale = found->second.scale,
                      .outputs = part.outputs};
      without_b.push_back(index);
    }
    const bool ends_layer = index + 1 == parts.size() || parts[index + 1].layer != part.layer;
    if (!ends_layer || without_b.empty()) continue;
    for (const size_t each : std::exchange(without_b, {}))
      table[each].b = take(LoraLayout::b_bytes(parts[each], table[each].rank, type));
    adapter.layers.push_back(part.layer);
  }

  adapter.memory = backend_.allocate(adapter.bytes, Memory::staging);
  std::byte* memory = adapter.memory.get();
  std::fill_n(memory, adapter.bytes, std::byte{});
  std::ranges::copy(std::as_bytes(std::span(table)), memory);
  for (size_t index = 0; index < parts.size(); ++index) {
    if (table[index].rank == 0) continue;
    const LoraModule& module = modules.at(parts[index].module);
    pack_a(parts[index], module, size_of(type), memory + table[index].a);
    pack_b(parts[index], module, size_of(type), memory + table[index].b);
  }
  adapters_[number] = std::move(adapter);
}

}  // namespace lockstep
