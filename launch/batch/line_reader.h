#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "core/descriptor.h"

namespace lockstep::batch {

/// Opens text so that it can be read more than once, as UTF-8. What comes from a pipe, or is in
/// UTF-16 or UTF-32, is first copied to a temporary file.
std::unique_ptr<Descriptor> open_as_utf8(const std::filesystem::path& path);

struct Line {
  std::string text;  ///< Without its ending or a byte-order mark.
  uint64_t number = 0;
  uint64_t offset = 0;  ///< Of its first byte in the file.
  bool ended = false;   ///< False for a last line that has no ending.
  bool too_long = false;
};

/// Reads the lines that are not blank, from the start of a file. They may end in LF, CRLF or CR.
class LineReader {
 public:
  /// Keeps at most `max_bytes` of a line.
  LineReader(const Descriptor& file, size_t max_bytes);

  std::optional<Line> next();

 private:
  /// Returns false at the end of the file.
  bool fill();
  Line read_line();

  const Descriptor* file_;
  size_t max_bytes_;
  std::string buffer_;
  size_t position_ = 0;
  uint64_t buffer_offset_ = 0;
  uint64_t lines_ = 0;
  bool at_end_ = false;  ///< For good: what is added later may be the rest of a line.
};

}  // namespace lockstep::batch
