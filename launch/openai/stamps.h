#pragma once

#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <deque>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::openai {

/// What a reply takes from chance or the clock: its ids and its date. A reply that another server
/// began must keep them.
struct Stamps {
  std::deque<std::string> earlier;  ///< The other server's, in the order that it made them.
  std::vector<std::string> made;
};

/// The next of the earlier ones, or else `fresh`. `stamps` may be null.
inline std::string stamp(Stamps* stamps, std::string fresh) {
  if (!stamps) return fresh;
  if (stamps->earlier.empty()) return stamps->made.emplace_back(std::move(fresh));
  fresh = std::move(stamps->earlier.front());
  stamps->earlier.pop_front();
  return fresh;
}

inline int64_t stamp_time(Stamps* stamps) {
  return std::strtoll(stamp(stamps, std::to_string(std::time(nullptr))).c_str(), nullptr, 10);
}

}  // namespace lockstep::openai
