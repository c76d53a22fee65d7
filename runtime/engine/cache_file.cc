#include "runtime/engine/cache_file.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/sha.h>
#include <xxhash.h>

#include <array>
#include <cstring>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace lockstep {
namespace {

using Kind = CacheTensor::Kind;

constexpr std::string_view kFormat = "lockstep-kv-cache";
constexpr std::string_view kVersion = "1";
constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr size_t kChecksumBytes = sizeof(XXH128_canonical_t);
constexpr size_t kLongestHeader = size_t{4} << 20;
constexpr std::array kNames = {"keys",      "values",      "conv_queries",
                               "conv_keys", "conv_values", "state"};

std::string name_of(int cache, Kind kind) {
  return fmt::format("caches.{}.{}", cache, kNames[static_cast<size_t>(kind)]);
}

/// As safetensors spells it.
std::string_view spell(DType type) {
  switch (type) {
    case DType::float32:
      return "F32";
    case DType::float16:
      return "F16";
    case DType::bfloat16:
      return "BF16";
    case DType::fp8_e4m3:
      return "F8_E4M3";
    default:
      return "F8_E5M2";
  }
}

XXH128_canonical_t checksum_of(std::string_view file) {
  XXH128_canonical_t checksum;
  XXH128_canonicalFromHash(&checksum, XXH3_128bits(file.data(), file.size() - kChecksumBytes));
  return checksum;
}

[[noreturn]] void refuse_damaged() {
  reject_field("cache",
               "the cache is cut short or damaged, or is not one that export_cache gave; export it "
               "again, or let the prompt be computed");
}

}  // namespace

std::string digest_salt(std::string_view salt) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(salt.data()), salt.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

CacheFileLayout lay_out_file(const CacheContents& contents) {
  CacheFileLayout layout;
  std::string header = fmt::format(
      R"({{"__metadata__":{{"format":"{}","version":"{}","fingerprint":"{}","salt":"{}"}})",
      kFormat, kVersion, contents.fingerprint, contents.salt);
  size_t end = 0;
  const auto list = [&](const std::string& name, std::string_view type,
                        const std::vector<int>& shape, size_t bytes) {
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name,
                          type, fmt::join(shape, ","), end, end + bytes);
    end += bytes;
  };
  const auto count = static_cast<int>(contents.tokens.size());
  const std::span tokens(contents.tokens);
  list("tokens", "I32", {count}, tokens.size_bytes());
  for (int cache = 0; count > 0 && cache < std::ssize(contents.caches); ++cache) {
    const CacheNeed& need = contents.caches[cache];
    const DType type = need.state_size > 0 ? DType::float32 : contents.type;
    const auto add = [&](Kind kind, int heads, int rows, int width) {
      const size_t head_bytes = size_of(type) * rows * width;
      layout.tensors.push_back({cache, kind, heads, count - rows, head_bytes, end});
      list(name_of(cache, kind), spell(type), {heads, rows, width}, heads * head_bytes);
    };
    if (const StateHeads& state = need.state_heads; need.state_size > 0) {
      add(Kind::conv_queries, state.key_heads, kTaps - 1, state.key_dim);
      add(Kind::conv_keys, state.key_heads, kTaps - 1, state.key_dim);
      add(Kind::conv_values, state.value_heads, kTaps - 1, state.value_dim);
      add(Kind::state, state.value_heads, state.key_dim, state.value_dim);
    } else {
      const int positions = contents.positions(cache);
      add(Kind::keys, need.kv_heads, positions, need.head_dim);
      if (!need.keys_only) add(Kind::values, need.kv_heads, positions, need.head_dim);
    }
  }
  list("checksum", "U8", {kChecksumBytes}, kChecksumBytes);
  header += '}';
  header.resize(round_up(header.size(), kLengthBytes), ' ');

  const uint64_t length = header.size();
  layout.head.append(reinterpret_cast<const char*>(&length), kLengthBytes).append(header);
  for (CacheTensor& tensor : layout.tensors) tensor.offset += layout.head.size();
  layout.size = layout.head.size() + end;
  layout.head.append(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes());
  return layout;
}

void seal_file(std::string& file) {
  const XXH128_canonical_t checksum = checksum_of(file);
  std::memcpy(&file[file.size() - kChecksumBytes], checksum.digest, kChecksumBytes);
}

CacheFile::CacheFile(std::string_view bytes) : bytes_(bytes) {
  if (bytes.size() < kLengthBytes + kChecksumBytes) refuse_damaged();
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > std::min(kLongestHeader, bytes.size() - kLengthBytes)) refuse_damaged();
  std::string version;
  size_t count = 0;
  try {
    header_ = Fields::parse(bytes.substr(kLengthBytes, length), "the cache");
    const Fields about = header_.required("__metadata__");
    if (about.text("format") != kFormat) refuse_damaged();
    version = about.text("version");
    fingerprint_ = about.text("fingerprint");
    salt_ = about.text("salt");
    if (version == kVersion) count = header_.required("tokens").integers("shape").at(0);
  } catch (const std::exception&) {
    refuse_damaged();
  }
  if (version != kVersion) {
    reject_field("cache",
                 "the cache is of version {:.20}, and this release reads version {}; export it "
                 "again with this release",
                 version, kVersion);
  }
  const std::string_view data = bytes.substr(kLengthBytes + length);
  const XXH128_canonical_t checksum = checksum_of(bytes);
  if (!bytes.ends_with({reinterpret_cast<const char*>(checksum.digest), kChecksumBytes}) ||
      count > data.size() / sizeof(TokenId)) {
    refuse_damaged();
  }
  tokens_.resize(count);
  data.copy(reinterpret_cast<char*>(tokens_.data()), count * sizeof(TokenId));
}

// Only the windows' lengths are the file's to say. All else must be as it would be written here.
std::vector<CacheTensor> CacheFile::tensors(std::span<const CacheNeed> caches, DType type) const {
  const auto positions = [&](int cache) {
    const std::vector<int> shape = header_.section(name_of(cache, Kind::keys)).integers("shape");
    if (shape.size() != 3 || shape[1] < 0 || shape[1] > std::ssize(tokens_)) refuse_damaged();
    return shape[1];
  };
  const CacheFileLayout layout =
      lay_out_file({fingerprint_, salt_, tokens_, caches, type, positions});
  if (bytes_.size() != layout.size || !bytes_.starts_with(layout.head)) refuse_damaged();
  return layout.tensors;
}

}  // namespace lockstep
