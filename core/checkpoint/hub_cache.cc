#include "core/checkpoint/hub_cache.h"

#include <pwd.h>
#include <xxhash.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <random>

#include "core/descriptor.h"
#include "core/json.h"
#include "core/utf8_bytes.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Folders of empty files, by commit and name. The first is also `huggingface_hub`'s.
constexpr const char* kAbsent = ".no_exist";
constexpr const char* kOffered = ".lockstep-offered";

/// The first of these variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names, std::string fallback = {}) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value && *value) return value;
  }
  return fallback;
}

bool is_on(std::initializer_list<const char*> names) {
  const std::string value = utf8::lower_ascii(variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

/// Replaces a leading `~` or `~user`, as Python's `os.path.expanduser` does.
std::string expand_user(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1);
  passwd entry = {};
  passwd* found = nullptr;
  char buffer[4096];
  if (user.empty()) {
    ::getpwuid_r(::getuid(), &entry, buffer, sizeof(buffer), &found);
    return variable({"HOME"}, found ? found->pw_dir : ".") + path.substr(end);
  }
  ::getpwnam_r(user.c_str(), &entry, buffer, sizeof(buffer), &found);
  return found ? found->pw_dir + path.substr(end) : path;
}

/// Replaces each `$NAME` and `${NAME}` that is set, as Python's `os.path.expandvars` does.
std::string expand_variables(std::string path) {
  const auto is_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  for (size_t at = 0; (at = path.find('$', at)) != path.npos;) {
    const std::string_view rest = std::string_view(path).substr(at + 1);
    const bool braced = rest.starts_with('{') && rest.find('}') != rest.npos;
    const std::string name =
        braced ? std::string(rest.substr(1, rest.find('}') - 1))
               : std::string(rest.begin(), std::ranges::find_if_not(rest, is_word));
    const size_t length = name.size() + (braced ? 3 : 1);
    const char* value = std::getenv(name.c_str());
    if (value) path.replace(at, length, value);
    at += value ? std::strlen(value) : length;
  }
  return path;
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  return expand_variables(expand_user(variable(names, fallback.string())));
}

std::string first_word(const std::string& text) {
  constexpr const char* kSpace = " \t\r\n";
  const size_t begin = std::min(text.find_first_not_of(kSpace), text.size());
  return text.substr(begin, text.find_first_of(kSpace, begin) - begin);
}

std::string first_word_of_file(const fs::path& path) {
  return ::access(path.c_str(), R_OK) == 0 ? first_word(read_text_file(path)) : std::string();
}

/// Has `make` write a file outside the folders that readers list, and then moves it to `path`.
template <typename Make>
void publish(const fs::path& root, const fs::path& path, Make make) {
  fs::create_directories(path.parent_path());
  const fs::path temporary = root / (".new-" + unique_name());
  try {
    make(temporary);
    fs::rename(temporary, path);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
}

void publish_text(const fs::path& root, const fs::path& path, std::string_view text) {
  publish(root, path,
          [&](const fs::path& file) { Descriptor(file, O_WRONLY | O_CREAT).write(text); });
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path hf_home =
      path_variable({"HF_HOME"}, variable({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
  HubSettings settings{
      .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hf_home / "hub"),
      .endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co"),
      .token = first_word(variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})),
      .ca_file = variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}),
      .ca_folder = variable({"SSL_CERT_DIR"}),
      .anonymous = is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}),
      .offline = is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})};
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (settings.anonymous) {
    settings.token.clear();
  } else if (settings.token.empty()) {
    settings.token = first_word_of_file(path_variable({"HF_TOKEN_PATH"}, hf_home / "token"));
  }
  const long seconds = std::strtol(variable({"HF_HUB_ETAG_TIMEOUT"}).c_str(), nullptr, 10);
  if (seconds > 0) settings.check_seconds = seconds;
  return settings;
}

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

std::string unique_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

HubCache::HubCache(const fs::path& cache, std::string_view model) {
  std::string name = "models--";
  for (const char c : model) name += c == '/' ? std::string("--") : std::string(1, c);
  root_ = cache / name;
}

fs::path HubCache::blob(const std::string& commit, const std::string& file,
                        const std::string& etag) const {
  if (is_checksum(etag)) return root_ / "blobs" / etag;
  // One made from a time and a size, as web servers make them, may be another file's too.
  const std::string place = commit + file;
  return root_ / "blobs" / fmt::format("{}-{:016x}", etag, XXH3_64bits(place.data(), place.size()));
}

std::optional<std::string> HubCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  std::string commit = first_word_of_file(root_ / "refs" / revision);
  if (!is_commit(commit)) return std::nullopt;
  return commit;
}

void HubCache::set_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) publish_text(root_, root_ / "refs" / revision, commit);
}

void HubCache::link(const std::string& commit, const std::string& file,
                    const fs::path& blob) const {
  const fs::path path = snapshot(commit) / file;
  publish(root_, path, [&](const fs::path& temporary) {
    std::error_code no_links;
    fs::create_symlink(blob.lexically_relative(path.parent_path()), temporary, no_links);
    if (no_links) fs::copy_file(blob, temporary);
  });
}

std::optional<bool> HubCache::is_offered(const std::string& commit, const std::string& file) const {
  if (fs::exists(root_ / kAbsent / commit / file)) return false;
  if (fs::exists(root_ / kOffered / commit / file)) return true;
  // `hf download` lists a commit's files here before it fetches any.
  const fs::path listing = root_ / "trees" / (commit + ".json");
  if (::access(listing.c_str(), R_OK) != 0) return std::nullopt;
  try {
    const Json tree = read_json_file(listing);
    if (tree.at("format_version") == 1) return tree.at("files").contains(file);
  } catch (const std::exception&) {
    return std::nullopt;  // It only saves asking the hub.
  }
  return std::nullopt;
}

void HubCache::note_offered(const std::string& commit, const std::string& file,
                            bool offered) const {
  publish_text(root_, root_ / (offered ? kOffered : kAbsent) / commit / file, "");
}

}  // namespace lockstep
