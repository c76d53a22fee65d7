#include "core/model_file.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "core/text_file.h"
#include "core/utf8_bytes.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAllowLinks = "LOCKSTEP_ALLOW_LINKS_TO";

// These take paths that have no links left in them.

bool is_under(const fs::path& file, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), file.begin(), file.end()).first ==
         folder.end();
}

/// The hub cache names a file by its checksum, wherever it keeps it, and nobody can guess such a
/// name. Only with a mirror's own ETags does the place have to tell.
bool is_blob(const fs::path& file) {
  const std::string name = file.filename();
  if ((name.size() == 40 || name.size() == 64) &&
      name.find_first_not_of("0123456789abcdef") == std::string::npos) {
    return true;
  }
  const fs::path blobs = file.parent_path();
  return blobs.filename() == "blobs" &&
         blobs.parent_path().filename().string().starts_with("models--");
}

bool is_allowed(const fs::path& file) {
  const char* variable = std::getenv(kAllowLinks);
  std::istringstream folders(variable ? variable : "");
  for (std::string name; std::getline(folders, name, ':');) {
    std::error_code absent;
    const fs::path folder = fs::canonical(name, absent);
    if (!absent && is_under(file, folder)) return true;
  }
  return false;
}

}  // namespace

bool is_listed(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

Descriptor open_model_file(const fs::path& folder, const fs::path& name) {
  const fs::path path = folder / name;
  std::error_code error;
  const fs::path file = fs::canonical(path, error);
  const fs::path home = error ? fs::path() : fs::canonical(folder / ".", error);
  if (error) reject("cannot open {}: {}", path.string(), error.message());
  if (!is_under(file, home) && !is_blob(file) && !is_allowed(file)) {
    reject(
        "{} is a link to {}, which is outside the model's folder; if you made the link, set {}={}, "
        "or put the file in its place",
        path.string(), file.string(), kAllowLinks, file.parent_path().string());
  }
  // Before it is opened: for a pipe or a device, even that does something.
  if (!fs::is_regular_file(file, error)) reject("{} is not a regular file", path.string());
  return {path, O_RDONLY | O_NONBLOCK};
}

std::string read_model_text(const fs::path& folder, const fs::path& name, size_t max_mebibytes) {
  std::string text = read_text(open_model_file(folder, name), max_mebibytes);
  refuse_stand_in(folder / name, text);
  return text;
}

bool is_web_page(std::string_view start) {
  start = start.substr(0, 4096);
  if (start.starts_with(kByteOrderMark)) start.remove_prefix(kByteOrderMark.size());
  const std::string text = utf8::lower_ascii(
      start.substr(std::min(start.find_first_not_of(" \t\r\n"), start.size()), 16));
  const auto starts = [&](auto... tags) { return (text.starts_with(tags) || ...); };
  return starts("<!doctype html", "<html", "<head>", "<body", "<meta ", "<script", "<title>");
}

void refuse_stand_in(const fs::path& path, std::string_view contents) {
  if (is_web_page(contents)) {
    reject("{} is a web page, not the file itself; remove it, and download it again",
           path.string());
  }
  if (!contents.starts_with("version https://git-lfs")) return;
  reject("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
         path.string());
}

}  // namespace lockstep
