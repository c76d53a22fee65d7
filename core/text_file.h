#pragma once

// Text as people save it: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include "core/descriptor.h"

namespace lockstep {

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// The name of the encoding of a text that has these first four bytes, or null for UTF-8.
const char* wide_encoding(std::string_view start);

/// Gives the rest of a file to `take` as UTF-8, a piece at a time.
void read_as_utf8(const Descriptor& file, const std::function<void(std::string_view)>& take);

/// The same as one string, without a byte-order mark. A longer text is refused.
std::string read_text(const Descriptor& file, size_t max_mebibytes);

}  // namespace lockstep
