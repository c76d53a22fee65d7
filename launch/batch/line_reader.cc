#include "launch/batch/line_reader.h"

#include <algorithm>
#include <string_view>

#include "core/text_file.h"
#include "launch/openai/call.h"

namespace lockstep::batch {
namespace {

constexpr size_t kChunkBytes = 1 << 16;

std::unique_ptr<Descriptor> nameless_file() {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::temp_directory_path(error);
  if (error) reject("there is no folder for temporary files: {}; set TMPDIR", error.message());
  const std::filesystem::path path = folder / ("lockstep-" + openai::new_request_id());
  auto file = std::make_unique<Descriptor>(path, O_RDWR | O_CREAT | O_EXCL, 0600);
  std::filesystem::remove(path);
  return file;
}

}  // namespace

std::unique_ptr<Descriptor> open_as_utf8(const std::filesystem::path& path) {
  auto source = std::make_unique<Descriptor>(path, O_RDONLY);
  if (source->is_regular()) {
    std::string start;
    source->read(start, 4);
    source->seek(0);
    if (!wide_encoding(start)) return source;
  }
  std::unique_ptr<Descriptor> copy = nameless_file();
  read_as_utf8(*source, [&](std::string_view piece) { copy->write(piece); });
  return copy;
}

LineReader::LineReader(const Descriptor& file, size_t max_bytes)
    : file_(&file), max_bytes_(max_bytes) {
  file.seek(0);
}

std::optional<Line> LineReader::next() {
  while (fill()) {
    Line line = read_line();
    // Files that were joined have a mark on more lines than the first.
    if (line.text.starts_with(kByteOrderMark)) line.text.erase(0, kByteOrderMark.size());
    // Some Windows tools end a file with Ctrl-Z.
    if (line.too_long || line.text.find_first_not_of(" \t\x1A") != std::string::npos) return line;
  }
  return std::nullopt;
}

bool LineReader::fill() {
  if (position_ < buffer_.size()) return true;
  buffer_offset_ += buffer_.size();
  buffer_.clear();
  position_ = 0;
  at_end_ = at_end_ || file_->read(buffer_, kChunkBytes) == 0;
  return !at_end_;
}

Line LineReader::read_line() {
  Line line{.number = ++lines_, .offset = buffer_offset_ + position_};
  while (!line.ended && fill()) {
    const auto begin = buffer_.begin() + position_;
    const auto end =
        std::find_if(begin, buffer_.end(), [](char c) { return c == '\n' || c == '\r'; });
    const size_t length = end - begin;
    const size_t kept = std::min(length, max_bytes_ - line.text.size());
    line.text.append(buffer_, position_, kept);
    line.too_long |= kept < length;
    line.ended = end != buffer_.end();
    position_ += length;
  }
  if (!line.ended) return line;
  const char ending = buffer_[position_++];
  if (ending == '\r' && fill() && buffer_[position_] == '\n') ++position_;
  return line;
}

}  // namespace lockstep::batch
