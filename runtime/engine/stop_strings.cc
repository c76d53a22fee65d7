#include "runtime/engine/stop_strings.h"

#include <algorithm>

namespace lockstep {

std::optional<std::string> StopStrings::push(std::string_view piece, bool may_stop,
                                             std::string& out, size_t hidden) {
  held_ += piece;
  is_hidden_.resize(held_.size() - hidden, false);
  is_hidden_.resize(held_.size(), true);
  const std::string_view text = held_;
  // The stop that ends first wins, and of those the longest, however the text was cut into pieces.
  const std::string* found = nullptr;
  size_t found_end = std::string::npos;
  size_t safe = text.size();
  for (const std::string& stop : stops_) {
    if (const size_t at = text.find(stop); may_stop && at != std::string::npos) {
      const size_t end = at + stop.size();
      if (!found || end < found_end || (end == found_end && stop.size() > found->size())) {
        found = &stop;
        found_end = end;
      }
    }
    for (size_t at = text.size() - std::min(text.size(), stop.size() - 1); at < safe; ++at) {
      if (stop.starts_with(text.substr(at))) safe = at;
    }
  }
  if (found) {
    out += shown(found_end - found->size());
    held_.clear();
    is_hidden_.clear();
    return *found;
  }
  out += shown(safe);
  held_.erase(0, safe);
  is_hidden_.erase(is_hidden_.begin(), is_hidden_.begin() + static_cast<std::ptrdiff_t>(safe));
  return std::nullopt;
}

bool StopStrings::mention(std::string_view text) const {
  return std::ranges::any_of(
      stops_, [&](const std::string& stop) { return stop.find(text) != std::string::npos; });
}

std::string StopStrings::shown(size_t size) const {
  std::string text;
  for (size_t at = 0; at < size; ++at) {
    if (!is_hidden_[at]) text += held_[at];
  }
  return text;
}

}  // namespace lockstep
