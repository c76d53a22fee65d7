#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// Passes text on up to the first stop string, holding back what may turn out to begin one.
class StopStrings {
 public:
  /// The strings are not empty, and outlive this.
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  /// Appends to `out` what is now safe to send. If `piece` completes a stop string and `may_stop`,
  /// that is the text before it, and the stop string is returned. The last `hidden` bytes of the
  /// piece can be part of a stop string, but are never sent.
  std::optional<std::string> push(std::string_view piece, bool may_stop, std::string& out,
                                  size_t hidden = 0);
  bool would_stop(std::string_view piece) const {
    std::string ignored;
    return StopStrings(*this).push(piece, true, ignored).has_value();
  }
  /// Whether some stop string has this text in it.
  bool mention(std::string_view text) const;
  /// What is held back, for when the text ends otherwise.
  std::string held() const { return shown(held_.size()); }

 private:
  /// Of the first bytes that are held.
  std::string shown(size_t size) const;

  std::span<const std::string> stops_;
  std::string held_;
  std::vector<bool> is_hidden_;  ///< For each byte of `held_`.
};

}  // namespace lockstep
