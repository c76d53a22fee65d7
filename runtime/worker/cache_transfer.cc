#include "runtime/worker/cache_transfer.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "core/range.h"
#include "kvcache/host_pool.h"
#include "parallel/transport/agreement.h"
#include "runtime/worker/worker.h"

namespace lockstep {
namespace {

using Kind = CacheTensor::Kind;
using Way = CacheTransfer::Way;

/// Of the blocks that cross the bus between two waits.
constexpr size_t kBatchBytes = size_t{8} << 20;

void for_each_array(auto& transfer, const auto& visit) {
  visit(transfer.moves);
  visit(transfer.tensors);
  visit(transfer.blocks);
}

template <size_t kBytes>
void transpose(const std::byte* from, std::byte* to, int rows, int columns) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column, from += kBytes) {
      std::memcpy(to + (column * rows + row) * kBytes, from, kBytes);
    }
  }
}

Range own_heads(const CacheNeed& need, Kind kind) {
  const StateHeads& state = need.state_heads;
  if (kind == Kind::keys || kind == Kind::values) return {need.first_head, need.kv_heads};
  if (kind == Kind::conv_values || kind == Kind::state)
    return {state.first_head, state.value_heads};
  return {state.first_head / state.group, state.key_heads};
}

/// One rank's heads of a tensor.
struct Share {
  const CacheTensor& tensor;
  int cache = 0;  ///< Among the rank's own.
  Range heads;    ///< Empty if another stage has the cache.
  std::byte* data = nullptr;
  std::vector<std::byte> memory;  ///< Where that is, unless it is in the file.

  bool is_state() const { return tensor.kind > Kind::values; }
  std::byte* head(int own) const { return data + own * tensor.head_bytes; }
};

class RankTransfer {
 public:
  RankTransfer(const Worker& worker, Way way, const CacheTransfer& transfer, std::byte* file)
      : ranks_(*worker.links().control),
        backend_(worker.backend()),
        pool_(worker.runner().pool()),
        caches_(worker.runner().caches()),
        layout_(worker.settings().cache),
        element_(size_of(worker.settings().cache_type)),
        out_(way == Way::out),
        transfer_(transfer),
        file_(file),
        batch_(std::max<size_t>(1, kBatchBytes / pool_.block_bytes())) {}

  /// Takes all the memory that it needs. The rank's own caches are `range` of the model's.
  void prepare(Range range) {
    size_t largest = 0;
    shares_.reserve(transfer_.tensors.size());
    for (const CacheTensor& tensor : transfer_.tensors) {
      largest = std::max<size_t>(largest, tensor.head_bytes);
      Share& share = shares_.emplace_back(Share{tensor, tensor.cache - range.first});
      if (share.cache < 0 || share.cache >= range.count) continue;
      share.heads = own_heads(caches_[share.cache], tensor.kind);
      if (!file_) share.memory.resize(share.heads.count * tensor.head_bytes);
      share.data = file_ ? in_file(tensor, share.heads.first) : share.memory.data();
    }
    if (ranks_.size() > 1) scratch_.resize(largest * (out_ && file_ ? ranks_.size() : 1));
    state_.resize(layout_.state_blocks * pool_.block_bytes());
    staging_.emplace(backend_, pool_, static_cast<int>(std::min(batch_, transfer_.blocks.size())));
    done_ = backend_.make_event();
  }

  void run() {
    if (out_) {
      copy_blocks();
      copy_states();
      for (const Share& share : shares_) gather(share);
    } else {
      for (const Share& share : shares_) scatter(share);
      copy_states();
      copy_blocks();
    }
  }

 private:
  std::byte* in_file(const CacheTensor& tensor, int head) const {
    return file_ + tensor.offset + head * tensor.head_bytes;
  }

  void copy(std::byte* filed, std::byte* stored, size_t bytes) const {
    std::memcpy(out_ ? filed : stored, out_ ? stored : filed, bytes);
  }

  // A head at a time, so that no message is too large. Rank 0's own are in the file already.
  void gather(const Share& share) {
    if (ranks_.size() == 1) return;
    const std::vector<uint64_t> firsts = all_gather(ranks_, share.heads.first);
    const std::vector<uint64_t> counts = all_gather(ranks_, file_ ? 0 : share.heads.count);
    const size_t bytes = share.tensor.head_bytes;
    for (int head = 0; head < static_cast<int>(std::ranges::max(counts)); ++head) {
      const bool sends = !file_ && head < share.heads.count;
      ranks_.gather(sends ? share.head(head) : scratch_.data(), scratch_.data(), bytes);
      for (int rank = 1; file_ && rank < ranks_.size(); ++rank) {
        if (head >= static_cast<int>(counts[rank])) continue;
        std::memcpy(in_file(share.tensor, static_cast<int>(firsts[rank]) + head),
                    &scratch_[rank * bytes], bytes);
      }
    }
  }

  void scatter(const Share& share) {
    for (int head = 0; ranks_.size() > 1 && head < share.tensor.heads; ++head) {
      const int own = head - share.heads.first;
      std::byte* kept = own >= 0 && own < share.heads.count ? share.head(own) : scratch_.data();
      ranks_.broadcast(file_ ? in_file(share.tensor, head) : kept, share.tensor.head_bytes);
    }
  }

  void copy_blocks() {
    for (std::span rest(transfer_.blocks); !rest.empty();) {
      const auto blocks = rest.first(std::min(batch_, rest.size()));
      rest = rest.subspan(blocks.size());
      for (int slot = 0; slot < std::ssize(blocks); ++slot) {
        if (!out_) copy_image(blocks[slot], staging_->slot(slot));
        staging_->move(
            {blocks[slot].block, slot, out_ ? BlockMove::To::host : BlockMove::To::device});
      }
      done_->record();
      done_->wait([this] { ranks_.check(); });
      for (int slot = 0; out_ && slot < std::ssize(blocks); ++slot) {
        copy_image(blocks[slot], staging_->slot(slot));
      }
    }
  }

  void copy_image(const PrefixBlock& place, std::byte* image) {
    const size_t bytes = pool_.block_bytes();
    if (const int part = place.group - layout_.decoder_groups(); part >= 0) {
      return copy(&state_[part * bytes], image, bytes);
    }
    if (!out_) std::memset(image, 0, bytes);  // A drafter's keys are not in the file.
    for (const Share& share : shares_) {
      if (share.heads.count == 0 || share.is_state()) continue;
      if (pool_.group_of(share.cache) != place.group) continue;
      copy_positions(share, place.index * layout_.block_size, image + pool_.offset_of(share.cache));
    }
  }

  /// `block` is laid out as `BlockPool::view` says.
  void copy_positions(const Share& share, int position, std::byte* block) const {
    const CacheNeed& need = caches_[share.cache];
    const size_t row = need.head_dim * element_;
    const size_t run = layout_.block_size * row;
    const bool values = share.tensor.kind == Kind::values;
    const int panel = values || need.keys_only ? 1 : backend_.traits().key_panel;
    const auto turn = element_ == 4 ? transpose<4> : element_ == 2 ? transpose<2> : transpose<1>;
    for (int head = 0; head < share.heads.count; ++head) {
      std::byte* filed = share.head(head) + (position - share.tensor.first_position) * row;
      std::byte* stored = block + (need.keys_only ? head : 2 * head + values) * run;
      if (panel == 1) copy(filed, stored, run);
      for (size_t at = 0; panel > 1 && at < run; at += panel * row) {
        out_ ? turn(stored + at, filed + at, need.head_dim, panel)
             : turn(filed + at, stored + at, panel, need.head_dim);
      }
    }
  }

  void copy_states() {
    for (const Share& share : shares_) {
      if (share.heads.count == 0 || !share.is_state()) continue;
      std::byte* layer = &state_[pool_.offset_of(share.cache)];
      share.tensor.kind == Kind::state ? copy_matrices(share, layer) : copy_inputs(share, layer);
    }
  }

  /// The convolution's last inputs.
  void copy_inputs(const Share& share, std::byte* layer) const {
    constexpr int kRows = kTaps - 1;
    const StateHeads& heads = caches_[share.cache].state_heads;
    const int tile = backend_.states().state_order().channel_tile;
    const Kind kind = share.tensor.kind;
    const int width = kind == Kind::conv_values ? heads.value_dim : heads.key_dim;
    const int first = kind == Kind::conv_queries ? 0
                      : kind == Kind::conv_keys  ? heads.key_width()
                                                 : 2 * heads.key_width();
    for (int own = 0; own < share.heads.count * width; ++own) {
      const int start = (first + own) / tile * tile;
      const int pitch = std::min(tile, heads.channels() - start);
      for (int row = 0; row < kRows; ++row) {
        copy(share.head(own / width) + (row * width + own % width) * sizeof(float),
             layer + (kRows * start + row * pitch + first + own - start) * sizeof(float),
             sizeof(float));
      }
    }
  }

  void copy_matrices(const Share& share, std::byte* layer) const {
    const StateHeads& heads = caches_[share.cache].state_heads;
    const StateOrder order = backend_.states().state_order();
    const int keys = round_up(heads.key_dim, order.key_multiple);
    for (int head = 0; head < share.heads.count; ++head) {
      std::byte* matrix = layer + (heads.tail_size() + head * heads.matrix_size()) * sizeof(float);
      for (int column = 0; column < heads.value_dim; column += order.strip) {
        const int count = std::min(order.strip, heads.value_dim - column);
        for (int key = 0; key < heads.key_dim; ++key) {
          copy(share.head(head) + (key * heads.value_dim + column) * sizeof(float),
               matrix + (column * keys + key * count) * sizeof(float), count * sizeof(float));
        }
      }
    }
  }

  Communicator& ranks_;
  Backend& backend_;
  const BlockPool& pool_;
  const std::span<const CacheNeed> caches_;
  const CacheLayout& layout_;
  const size_t element_;
  const bool out_;
  const CacheTransfer& transfer_;
  std::byte* const file_;
  const size_t batch_;

  std::vector<Share> shares_;
  std::vector<std::byte> scratch_;
  std::vector<std::byte> state_;  ///< The images of its blocks.
  std::optional<HostPool> staging_;
  std::unique_ptr<Event> done_;
};

/// Where this rank's caches stand among the model's. A drafter's come last, and no tensor has them.
Range own_caches(const Worker& worker) {
  const Links& links = worker.links();
  const std::vector<uint64_t> counts = all_gather(*links.control, worker.runner().caches().size());
  const int own = links.control->rank();
  Range range{.count = static_cast<int>(counts[own])};
  for (int rank = 0; rank < links.mesh.ranks(); rank += links.mesh.width) {
    if (links.mesh.stage_of(rank) < links.mesh.stage_of(own)) {
      range.first += static_cast<int>(counts[rank]);
    }
  }
  return range;
}

}  // namespace

std::string CacheTransfer::pack() const {
  std::string message;
  for_each_array(*this, [&](const auto& array) {
    const uint64_t count = array.size();
    message.append(reinterpret_cast<const char*>(&count), sizeof(count));
    message.append(reinterpret_cast<const char*>(array.data()), std::span(array).size_bytes());
  });
  return message;
}

CacheTransfer CacheTransfer::unpack(std::string_view message) {
  const auto take = [&](void* to, size_t bytes) {
    message.remove_prefix(message.copy(static_cast<char*>(to), bytes));
  };
  CacheTransfer transfer;
  for_each_array(transfer, [&](auto& array) {
    uint64_t count = 0;
    take(&count, sizeof(count));
    array.resize(count);
    take(array.data(), std::span(array).size_bytes());
  });
  return transfer;
}

void transfer_cache(const Worker& worker, Way way, const CacheTransfer& transfer, std::byte* file) {
  worker.runner().move(transfer.moves);
  if (transfer.blocks.empty()) return;
  const Range range = own_caches(worker);
  RankTransfer own(worker, way, transfer, file);
  together(*worker.links().control, [&] { own.prepare(range); });
  own.run();
}

}  // namespace lockstep
