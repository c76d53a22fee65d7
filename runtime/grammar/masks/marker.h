#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/grammar/masks/vocabulary.h"

namespace lockstep::grammar {

// Finds the text that ends the free part of an answer, however it is cut into tokens. A state is
// how many of its bytes the text so far ends with.
class Marker {
 public:
  static constexpr size_t max_bytes = 64;

  // `may_begin` says whether the constrained part may start with some bytes.
  Marker(std::string_view text, const Vocabulary& vocabulary,
         const std::function<bool(std::string_view)>& may_begin);

  bool is_found(int state) const { return state == std::ssize(next_); }
  // Takes bytes until the marker is found, and returns the rest.
  std::string_view advance(int& state, std::string_view bytes) const;
  std::span<const uint32_t> mask(int state) const { return masks_[state]; }

 private:
  std::vector<std::array<uint8_t, 256>> next_;
  std::vector<std::vector<uint32_t>> masks_;
};

}  // namespace lockstep::grammar
