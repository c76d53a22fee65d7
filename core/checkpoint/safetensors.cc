#include "core/checkpoint/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/checkpoint/weight_files.h"
#include "core/descriptor.h"
#include "core/fail.h"
#include "core/json.h"
#include "core/model_file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Tensors = std::map<std::string, StoredTensor>;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
/// A fault may map this much around the page that was touched, pages already released included.
constexpr size_t kMappedAround = size_t{2} << 20;

std::optional<DType> dtype_named(std::string_view name) {
  constexpr std::pair<std::string_view, DType> kTypes[] = {
      {"F32", DType::float32}, {"F16", DType::float16},      {"BF16", DType::bfloat16},
      {"F64", DType::float64}, {"F8_E4M3", DType::fp8_e4m3}, {"F8_E5M2", DType::fp8_e5m2},
      {"I32", DType::int32},   {"I64", DType::int64},        {"U8", DType::uint8}};
  for (const auto& [known, type] : kTypes) {
    if (name == known) return type;
  }
  return std::nullopt;
}

class Mapping {
 public:
  Mapping(const Descriptor& file, std::string path) : path_(std::move(path)), size_(file.size()) {
    if (::fstat(file.get(), &mapped_) != 0) fail("cannot read {}: {}", path_, errno_text());
    if (mapped_.st_nlink > 0) place_ = fs::absolute(file.path());
    if (size_ == 0) reject("{} is cut short: it is empty; download it again", path_);
    data_ = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
    if (data_ == MAP_FAILED) fail("cannot map {}: {}", path_, errno_text());
  }
  ~Mapping() { ::munmap(data_, size_); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::string_view path() const { return path_; }
  std::string_view contents() const { return {static_cast<const char*>(data_), size_}; }
  std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(data_), size_}; }

  bool is_overwritten() const {
    struct stat now = {};
    if (::stat(place_.c_str(), &now) != 0) return false;
    if (now.st_dev != mapped_.st_dev || now.st_ino != mapped_.st_ino) return false;
    return now.st_size != mapped_.st_size || now.st_mtim.tv_sec != mapped_.st_mtim.tv_sec ||
           now.st_mtim.tv_nsec != mapped_.st_mtim.tv_nsec;
  }

 private:
  std::string path_;
  fs::path place_;  ///< Empty for a file that is only in memory.
  struct stat mapped_ = {};
  void* data_ = nullptr;
  size_t size_ = 0;
};

/// Reads one file: the header's length, the header as JSON, and then every tensor back to back.
class FileParser {
 public:
  explicit FileParser(const Mapping& file) : path_(file.path()), contents_(file.contents()) {}

  Tensors parse() const {
    const std::string_view text = header_text();
    const uint64_t data_start = kLengthBytes + text.size();
    const Json header = parse_json(text, fmt::format("{} is damaged: its header", path_));

    std::vector<Entry> entries;
    for (const auto& [name, fields] : header.items()) {
      if (name != "__metadata__") entries.push_back(parse_entry(name, fields));
    }
    check_layout(entries, data_start);

    Tensors tensors;
    for (Entry& entry : entries) {
      entry.tensor.bytes = std::as_bytes(
          std::span(contents_).subspan(data_start + entry.begin, entry.end - entry.begin));
      entry.tensor.mapping = std::as_bytes(std::span(contents_));
      tensors.emplace(std::move(entry.name), std::move(entry.tensor));
    }
    return tensors;
  }

 private:
  struct Entry {
    std::string name;
    uint64_t begin = 0;
    uint64_t end = 0;
    StoredTensor tensor;
  };

  [[noreturn]] void damaged(const std::string& cause) const {
    reject("{} is damaged: {}; download it again", path_, cause);
  }

  void require_size(uint64_t size) const {
    if (contents_.size() >= size) return;
    reject("{} is cut short: it has {} bytes and needs at least {}; download it again", path_,
           contents_.size(), size);
  }

  std::string_view header_text() const {
    refuse_stand_in(path_, contents_);
    require_size(kLengthBytes + 1);
    uint64_t length = 0;
    std::memcpy(&length, contents_.data(), kLengthBytes);
    if (length > kMaxHeaderBytes || contents_[kLengthBytes] != '{') {
      damaged("it does not start with a safetensors header");
    }
    require_size(kLengthBytes + length);
    return contents_.substr(kLengthBytes, length);
  }

  std::vector<int64_t> counts(const std::string& name, const Json& fields, const char* key) const {
    const auto is_count = [](const Json& value) {
      return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
    };
    const auto list = fields.find(key);
    if (list == fields.end() || !list->is_array() ||
        !std::all_of(list->begin(), list->end(), is_count)) {
      damaged(fmt::format("the tensor {} has no valid {}", name, key));
    }
    return list->get<std::vector<int64_t>>();
  }

  Entry parse_entry(const std::string& name, const Json& fields) const {
    const auto dtype = fields.find("dtype");
    if (dtype == fields.end() || !dtype->is_string()) {
      damaged(fmt::format("the tensor {} has no valid dtype", name));
    }
    const std::vector<int64_t> offsets = counts(name, fields, "data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1]) {
      damaged(fmt::format("the tensor {} has no valid data_offsets", name));
    }
    StoredTensor tensor{.dtype = dtype_named(dtype->get<std::string>()),
                        .dtype_name = dtype->get<std::string>(),
                        .shape = counts(name, fields, "shape"),
                        .file = path_};

    int64_t bytes = tensor.dtype ? static_cast<int64_t>(size_of(*tensor.dtype)) : 1;
    bool overflow = false;
    for (const int64_t extent : tensor.shape) {
      overflow |= __builtin_mul_overflow(bytes, extent, &bytes);
    }
    const bool sized = tensor.dtype || tensor.dtype_name == "I8" || tensor.dtype_name == "F8_E8M0";
    if (overflow || (sized && bytes != offsets[1] - offsets[0])) {
      damaged(fmt::format("the tensor {} has {} bytes, which is wrong for {} of shape [{}]", name,
                          offsets[1] - offsets[0], tensor.dtype_name,
                          fmt::join(tensor.shape, ", ")));
    }
    return {name, static_cast<uint64_t>(offsets[0]), static_cast<uint64_t>(offsets[1]),
            std::move(tensor)};
  }

  void check_layout(std::vector<Entry>& entries, uint64_t data_start) const {
    std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.begin, e.end); });
    uint64_t end = 0;
    for (const Entry& entry : entries) {
      if (entry.begin != end) {
        damaged(fmt::format("the tensor {} starts at offset {}, but the one before ends at {}",
                            entry.name, entry.begin, end));
      }
      end = entry.end;
    }
    require_size(data_start + end);
    if (const uint64_t extra = contents_.size() - data_start - end) {
      damaged(fmt::format("{} bytes follow its last tensor", extra));
    }
  }

  std::string_view path_;
  std::string_view contents_;
};

[[noreturn]] void reject_without_weights(const fs::path& folder) {
  for (const char* name : kPickleFiles) {
    if (is_listed(folder / name)) reject_pickled_weights(folder.string());
  }
  reject("{} has no weights: {} is missing, and so is {}; for random ones, use --load-format dummy",
         folder.string(), kWeightsFile, kWeightsIndexFile);
}

using Bytes = std::span<const std::byte>;

void advise(Bytes bytes, int advice) {
  if (bytes.empty()) return;
  const size_t lead = reinterpret_cast<uintptr_t>(bytes.data()) % ::sysconf(_SC_PAGESIZE);
  ::madvise(const_cast<std::byte*>(bytes.data()) - lead, bytes.size() + lead, advice);
}

/// Stored batches' stamps depend on these places.
std::vector<Bytes> samples_of(Bytes tensor) {
  constexpr size_t kWholeBytes = 256 << 10;
  constexpr size_t kSamples = 8;
  constexpr size_t kSampleBytes = 4096;
  if (tensor.size() <= kWholeBytes) return {tensor};
  std::vector<Bytes> samples;
  samples.reserve(kSamples);
  for (size_t i = 0; i < kSamples; ++i) {
    const size_t offset = (tensor.size() - kSampleBytes) * i / (kSamples - 1);
    samples.push_back(tensor.subspan(offset, kSampleBytes));
  }
  return samples;
}

/// A name up to the end of its `.experts.N.`, or else nothing.
std::string_view expert_of(std::string_view name) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t start = name.find(kExperts);
  if (start == name.npos) return {};
  const size_t end = name.find_first_not_of("0123456789", start + kExperts.size());
  return end != name.npos && name[end] == '.' ? name.substr(0, end + 1) : std::string_view();
}

/// The bytes to hash, by tensor. A model may have 30,000 experts, so each gets a part of one page,
/// from one of its largest tensors. Those take turns, so that a change to one kind shows too.
std::map<const StoredTensor*, std::vector<Bytes>> choose_samples(const Tensors& tensors) {
  constexpr size_t kExpertBytes = 256;
  std::map<const StoredTensor*, std::vector<Bytes>> samples;
  std::map<std::string_view, std::vector<const StoredTensor*>> largest_by_expert;
  for (const auto& [name, tensor] : tensors) {
    const std::string_view expert = expert_of(name);
    if (expert.empty()) {
      samples[&tensor] = samples_of(tensor.bytes);
      continue;
    }
    auto& largest = largest_by_expert[expert];
    if (!largest.empty() && largest[0]->bytes.size() < tensor.bytes.size()) largest.clear();
    if (largest.empty() || largest[0]->bytes.size() == tensor.bytes.size()) {
      largest.push_back(&tensor);
    }
  }
  size_t turn = 0;
  for (const auto& [expert, largest] : largest_by_expert) {
    const StoredTensor* tensor = largest[turn++ % largest.size()];
    const size_t size = std::min(tensor->bytes.size(), kExpertBytes);
    samples[tensor] = {tensor->bytes.subspan((tensor->bytes.size() - size) / 2, size)};
  }
  return samples;
}

}  // namespace

struct Checkpoint::Files {
  std::vector<std::shared_ptr<const Mapping>> mappings;
  Tensors tensors;

  Tensors map(const fs::path& folder, const fs::path& name) {
    const Descriptor file = open_model_file(folder, name);
    return map(file, file.path());
  }

  Tensors map(const Descriptor& file, const std::string& name) {
    const Mapping& mapping = *mappings.emplace_back(std::make_shared<Mapping>(file, name));
    Tensors found = FileParser(mapping).parse();
    release(mapping.bytes());
    return found;
  }

  void map_shards(const fs::path& folder, const TensorFilter& unread) {
    for (const auto& [name, promised] : read_weights_index(folder / kWeightsIndexFile, unread)) {
      const fs::path shard = folder / name;
      if (!is_listed(shard)) {
        reject("{} is missing, though {} lists it; download it", shard.string(), kWeightsIndexFile);
      }
      Tensors found = map(folder, name);
      for (const std::string& tensor : promised) {
        if (!found.contains(tensor)) {
          reject("{} lacks the tensor {}, though {} puts it there; download both again",
                 shard.string(), tensor, kWeightsIndexFile);
        }
        tensors.erase(tensor);  // If two shards hold it, the index decides.
      }
      tensors.merge(found);
    }
  }
};

Checkpoint::Checkpoint(const fs::path& folder, const TensorFilter& unread)
    : files_(std::make_unique<Files>()) {
  if (is_listed(folder / kWeightsFile)) {
    files_->tensors = files_->map(folder, kWeightsFile);
  } else if (is_listed(folder / kWeightsIndexFile)) {
    files_->map_shards(folder, unread);
  } else {
    reject_without_weights(folder);
  }
  if (unread) std::erase_if(files_->tensors, [&](const auto& each) { return unread(each.first); });
}

Checkpoint::Checkpoint() : files_(std::make_unique<Files>()) {}

std::unique_ptr<Checkpoint> Checkpoint::of_file(const fs::path& folder, const char* name) {
  std::unique_ptr<Checkpoint> made(new Checkpoint());
  made->files_->tensors = made->files_->map(folder, name);
  return made;
}

Checkpoint::Checkpoint(const Descriptor& file, const std::string& name)
    : files_(std::make_unique<Files>()) {
  files_->tensors = files_->map(file, name);
}

Checkpoint::Checkpoint(const Checkpoint* older, const Checkpoint& newer, const TensorFilter& unread)
    : files_(std::make_unique<Files>()) {
  for (const Checkpoint* part : {&newer, older}) {
    if (part == nullptr) continue;
    std::set<const std::byte*> needed;
    for (const auto& [name, tensor] : part->files_->tensors) {
      if (unread && unread(name)) continue;
      if (files_->tensors.emplace(name, tensor).second) needed.insert(tensor.mapping.data());
    }
    for (const auto& mapping : part->files_->mappings) {
      if (needed.contains(mapping->bytes().data())) files_->mappings.push_back(mapping);
    }
  }
}

Checkpoint::~Checkpoint() = default;

const StoredTensor* Checkpoint::find(const std::string& name) const {
  const auto found = files_->tensors.find(name);
  return found == files_->tensors.end() ? nullptr : &found->second;
}

std::vector<std::string> Checkpoint::tensor_names() const {
  std::vector<std::string> names;
  names.reserve(files_->tensors.size());
  for (const auto& [name, tensor] : files_->tensors) names.push_back(name);
  return names;
}

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> all;
  all.reserve(files_->tensors.size());
  for (const auto& [name, tensor] : files_->tensors) all.push_back(name);
  return all;
}

std::string Checkpoint::overwritten_file() const {
  for (const auto& mapping : files_->mappings) {
    if (mapping->is_overwritten()) return std::string(mapping->path());
  }
  return {};
}

void Checkpoint::release(std::span<const std::byte> bytes) {
  // Whole pages go. A neighbour that shares one just faults it in again.
  advise(bytes, MADV_DONTNEED);
}

void Checkpoint::release_read(std::span<const std::byte> matrix, size_t offset, size_t size) {
  const size_t behind = std::min(offset, kMappedAround);
  release(matrix.subspan(offset - behind, behind + size));
}

void Checkpoint::release_around(const StoredTensor& tensor, std::span<const std::byte> part) {
  const auto offset = static_cast<size_t>(part.data() - tensor.mapping.data());
  release_read(tensor.mapping, offset,
               std::min(part.size() + kMappedAround, tensor.mapping.size() - offset));
}

uint64_t Checkpoint::fingerprint() const {
  const auto samples = choose_samples(files_->tensors);
  // All at once, and only these pages: a fault would wait for each, and read far around it.
  for (const auto& [tensor, parts] : samples) {
    for (const Bytes part : parts) advise(part, MADV_WILLNEED);
  }
  uint64_t hash = 0;
  for (const auto& [name, tensor] : files_->tensors) {
    const std::string header =
        fmt::format("{} {} {}", name, tensor.dtype_name, fmt::join(tensor.shape, ","));
    hash = XXH3_64bits_withSeed(header.data(), header.size(), hash);
    const auto parts = samples.find(&tensor);
    if (parts == samples.end()) continue;
    for (const Bytes part : parts->second) {
      hash = XXH3_64bits_withSeed(part.data(), part.size(), hash);
    }
    release(tensor.bytes);
  }
  // The kernel also maps pages around each one that is touched.
  for (const auto& mapping : files_->mappings) release(mapping->bytes());
  return hash;
}

}  // namespace lockstep
