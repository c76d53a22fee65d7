#pragma once

namespace lockstep {

/// Bounds on one request. They are far above ordinary use, and keep one client from taking all
/// the memory or time. The manual lists them.
inline constexpr int kMostStopStrings = 256;
inline constexpr int kLongestNgram = 64;
inline constexpr int kLongestStopString = 1024;
inline constexpr int kMostBadWords = 1024;
inline constexpr int kLongestBadWord = 256;

}  // namespace lockstep
