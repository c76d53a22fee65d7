#pragma once

#include <fmt/core.h>

#include <atomic>
#include <cstdint>
#include <string_view>

#include "launch/openai/reply.h"

namespace lockstep::openai {

/// What the open requests of a server may hold together, of bodies or of replies.
struct ByteBudget {
  /// The limit on connections bounds the total of these, so large ones cannot crowd them out.
  static constexpr uint64_t kSmallBytes = uint64_t{64} << 10;

  const std::string_view things;
  const std::string_view flag;  ///< The one that sets `limit`.
  const uint64_t limit;
  std::atomic<uint64_t> used = 0;
};

/// One request's part of a budget, which may be null.
class ByteClaim {
 public:
  explicit ByteClaim(ByteBudget* budget) : budget_(budget) {}
  ~ByteClaim() { shrink(bytes_); }
  ByteClaim(const ByteClaim&) = delete;
  ByteClaim& operator=(const ByteClaim&) = delete;

  /// Throws a `Refusal`, and changes nothing, if that is past the limit.
  void raise_to(uint64_t bytes) {
    if (bytes <= bytes_) return;
    // One that is alone passes, since trying again could not help it.
    const uint64_t others = budget_ ? budget_->used - counted(bytes_) : 0;
    if (counted(bytes) > 0 && others > 0 && others + bytes > budget_->limit) {
      throw Refusal(503, fmt::format("too_many_{}", budget_->things),
                    fmt::format("the open requests' {} have {} bytes, and {} is {}; try again",
                                budget_->things, others, budget_->flag, budget_->limit));
    }
    resize(bytes);
  }
  void shrink(uint64_t bytes) { resize(bytes_ - bytes); }
  uint64_t bytes() const { return bytes_; }

 private:
  static uint64_t counted(uint64_t bytes) { return bytes > ByteBudget::kSmallBytes ? bytes : 0; }

  void resize(uint64_t bytes) {
    const uint64_t change = counted(bytes) - counted(bytes_);
    if (budget_ && change != 0) budget_->used += change;
    bytes_ = bytes;
  }

  ByteBudget* budget_;
  uint64_t bytes_ = 0;
};

}  // namespace lockstep::openai
