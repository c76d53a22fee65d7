#include "core/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <memory>

namespace lockstep {
namespace {

using namespace std::string_view_literals;
using Take = std::function<void(std::string_view)>;

constexpr size_t kChunkBytes = 1 << 16;

/// `pending` is what has already been read.
void transcode(const Descriptor& file, std::string pending, const char* encoding,
               const Take& take) {
  const iconv_t opened = ::iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(opened) == -1) {
    reject("{} is in {}, which this system cannot read; save it as UTF-8", file.path().string(),
           encoding);
  }
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, ::iconv_close);
  int64_t line = 1;
  bool valid = true;
  do {
    std::string text(2 * pending.size(), '\0');
    char* in = pending.data();
    char* out = text.data();
    size_t in_left = pending.size();
    size_t out_left = text.size();
    // EINVAL is a character that the next chunk completes.
    valid = ::iconv(opened, &in, &in_left, &out, &out_left) != SIZE_MAX || errno == EINVAL;
    text.resize(text.size() - out_left);
    take(text);
    line += std::ranges::count(text, '\n');
    pending.erase(0, pending.size() - in_left);
  } while (valid && file.read(pending, kChunkBytes) > 0);
  if (!pending.empty()) {
    reject("{} is not valid {} at line {}; save it as UTF-8", file.path().string(), encoding, line);
  }
}

}  // namespace

const char* wide_encoding(std::string_view start) {
  if (start.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (start.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  // Without a mark, the zero beside the brace that opens JSON or a template gives it away.
  if (start.starts_with("\xFF\xFE") || start.starts_with("{\0"sv)) return "UTF-16LE";
  if (start.starts_with("\xFE\xFF") || start.starts_with("\0{"sv)) return "UTF-16BE";
  return nullptr;
}

void read_as_utf8(const Descriptor& file, const Take& take) {
  std::string pending;
  while (pending.size() < 4 && file.read(pending, kChunkBytes) > 0) {
  }
  if (const char* encoding = wide_encoding(pending)) {
    return transcode(file, std::move(pending), encoding, take);
  }
  do {
    take(pending);
    pending.clear();
  } while (file.read(pending, kChunkBytes) > 0);
}

std::string read_text(const Descriptor& file, size_t max_mebibytes) {
  const size_t limit = max_mebibytes << 20;
  const auto check_size = [&](uint64_t size) {
    if (size <= limit) return;
    reject("{} is larger than the limit of {} MiB; check that it is the right file",
           file.path().string(), max_mebibytes);
  };
  std::string text;
  if (file.is_regular()) {
    check_size(file.size());
    text.reserve(file.size());
  }
  read_as_utf8(file, [&](std::string_view piece) {
    check_size(text.size() + piece.size());
    text += piece;
  });
  // A tool that took a mark for text has added another.
  size_t marks = 0;
  while (std::string_view(text).substr(marks).starts_with(kByteOrderMark)) {
    marks += kByteOrderMark.size();
  }
  text.erase(0, marks);
  return text;
}

}  // namespace lockstep
