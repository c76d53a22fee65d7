#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/fail.h"

namespace lockstep::text {

/// Finds which of some keys a text starts with.
class PrefixTree {
 public:
  /// `value` is not negative, and replaces any that the key had. An empty key is never found.
  void add(std::string_view key, int32_t value) {
    if (key.size() > longest_key) {
      reject("the tokenizer has a token of {} bytes, but one may have at most {}", key.size(),
             longest_key);
    }
    uint32_t node = 0;
    for (const unsigned char byte : key) {
      uint32_t& next = node == 0 ? from_root_[byte] : edges_[edge(node, byte)];
      if (next == 0) {
        next = static_cast<uint32_t>(values_.size());
        values_.push_back(-1);
      }
      node = next;
    }
    values_[node] = value;
  }

  /// Calls `visit(size, value)` for each, from the shortest. `text` must not be empty.
  template <typename Visit>
  void for_each_prefix(std::string_view text, const Visit& visit) const {
    uint32_t node = from_root_[static_cast<unsigned char>(text.front())];
    for (size_t size = 1; node != 0; ++size) {
      if (values_[node] >= 0) visit(size, values_[node]);
      const auto next = size < text.size() ? edges_.find(edge(node, text[size])) : edges_.end();
      node = next == edges_.end() ? 0 : next->second;
    }
  }

 private:
  /// A search may walk this far from each byte of a text.
  static constexpr size_t longest_key = 4096;

  static uint64_t edge(uint64_t node, unsigned char byte) { return node << 8 | byte; }

  std::array<uint32_t, 256> from_root_{};
  std::unordered_map<uint64_t, uint32_t> edges_;
  std::vector<int32_t> values_ = {-1};  ///< By node. Node 0 is the root.
};

}  // namespace lockstep::text
