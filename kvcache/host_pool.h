#pragma once

#include <cstddef>

#include "kvcache/block_pool.h"

namespace lockstep {

/// One rank's host memory for blocks of its pool. A slot holds a block's image.
class HostPool {
 public:
  HostPool(Backend& backend, const BlockPool& pool, int slots)
      : backend_(backend),
        pool_(pool),
        slots_(backend.allocate(pool.block_bytes() * slots, Memory::staging)),
        image_(backend.allocate(pool.block_bytes(), Memory::device)) {}

  std::byte* slot(int index) const { return slots_.get() + pool_.block_bytes() * index; }

  /// Queues it. A block lies in as many pieces as there are slabs, and crosses the bus in one.
  void move(const BlockMove& move) const {
    if (move.to == BlockMove::To::host) {
      pool_.read(move.block, image_.get());
      backend_.download(image_.get(), slot(move.slot), pool_.block_bytes());
    } else {
      backend_.upload(slot(move.slot), image_.get(), pool_.block_bytes());
      pool_.write(image_.get(), move.block);
    }
  }

 private:
  Backend& backend_;
  const BlockPool& pool_;
  Buffer slots_;
  Buffer image_;
};

}  // namespace lockstep
