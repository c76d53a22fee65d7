#include "runtime/worker/model_weights.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <set>
#include <utility>

#include "core/fail.h"
#include "parallel/transport/agreement.h"
#include "runtime/models/draft_spec.h"
#include "runtime/models/families/mtp.h"
#include "runtime/models/families/registry.h"

namespace lockstep {
namespace {

/// What `share_tensors` calls its file.
constexpr const char* kGivenTensors = "the update";

/// Notes which tensors are asked for.
class WatchedSource final : public WeightSource {
 public:
  explicit WatchedSource(const WeightSource& inner) : inner_(inner) {}

  bool is_random() const override { return inner_.is_random(); }
  const StoredTensor* find(const std::string& name) const override {
    return note(inner_.find(name));
  }
  const StoredTensor& require(const std::string& name) const override {
    return *note(&inner_.require(name));
  }
  TensorReader open(const std::string& name, const std::vector<int64_t>& shape,
                    DType type) const override {
    note(inner_.find(name));
    return inner_.open(name, shape, type);
  }
  uint64_t fingerprint() const override { return inner_.fingerprint(); }

  bool was_asked_for(const StoredTensor* tensor) const { return asked_.contains(tensor); }

 private:
  const StoredTensor* note(const StoredTensor* tensor) const {
    asked_.insert(tensor);
    return tensor;
  }

  const WeightSource& inner_;
  mutable std::set<const StoredTensor*> asked_;
};

/// What the checkpoint calls the weight of the first of these modules that it has, or else empty.
std::string stored_name(const Checkpoint& checkpoint, const std::vector<std::string>& modules) {
  for (const std::string& module : modules) {
    for (const std::string& name : spellings_of(module + ".weight")) {
      if (checkpoint.find(name) != nullptr) return name;
    }
  }
  return {};
}

/// The name of a tied head that only repeats the embedding, or else empty.
std::string repeated_head(const ModelSpec& config, const Checkpoint& checkpoint) {
  if (!config.tied_embeddings) return {};
  const std::string name = stored_name(checkpoint, {config.head});
  const StoredTensor* head = checkpoint.find(name);
  const StoredTensor* embedding = checkpoint.find(stored_name(checkpoint, config.embedding));
  const bool repeats = head != nullptr && embedding != nullptr && head != embedding &&
                       std::ranges::equal(head->bytes, embedding->bytes);
  return repeats ? name : "";
}

/// Buffers and scales, which checkpoints may have though nothing reads them.
bool is_optional(std::string_view name) {
  return name.ends_with("inv_freq") || name.ends_with("_scale");
}

/// The first that any rank has.
std::string first_of_all(Communicator& host, const std::string& text) {
  const std::vector<std::string> texts = all_gather(host, text);
  const auto found = std::ranges::find_if_not(texts, &std::string::empty);
  return found != texts.end() ? *found : "";
}

/// Empty unless every tensor is in a file that has a path.
std::string origin_of(const Checkpoint& checkpoint, const std::vector<std::string>& names) {
  std::set<std::string_view> files;
  for (const std::string& name : names) files.insert(checkpoint.find(name)->file);
  std::string origin;
  for (const std::string_view file : files) {
    struct stat about = {};
    if (file == kGivenTensors || ::stat(std::string(file).c_str(), &about) != 0) return {};
    origin += fmt::format("{} {} {} {}.{}\n", about.st_dev, about.st_ino, about.st_size,
                          about.st_mtim.tv_sec, about.st_mtim.tv_nsec);
  }
  return origin;
}

uint64_t hash_all_values(const Checkpoint& checkpoint) {
  constexpr size_t kPieceBytes = size_t{16} << 20;
  uint64_t hash = 0;
  for (const std::string& name : checkpoint.names()) {
    const StoredTensor& tensor = *checkpoint.find(name);
    for (size_t done = 0; done < tensor.bytes.size(); done += kPieceBytes) {
      const auto piece =
          tensor.bytes.subspan(done, std::min(kPieceBytes, tensor.bytes.size() - done));
      hash = XXH3_64bits_withSeed(piece.data(), piece.size(), hash);
      Checkpoint::release_around(tensor, piece);
    }
  }
  return hash;
}

}  // namespace

ModelWeights::ModelWeights(ModelSpec config, std::shared_ptr<const Checkpoint> checkpoint,
                           std::string place)
    : config_(std::move(config)),
      spec_(config_),
      checkpoint_(std::move(checkpoint)),
      source_(checkpoint_ ? make_stored_weights(checkpoint_, std::move(place))
                          : make_dummy_weights()),
      hash_(source_->fingerprint()) {
  spec_.reconcile(*source_);
  if (checkpoint_ && feeds_mtp_head(spec_)) {
    require_mtp_head(spec_.draft->model, *source_);
    // A draft head changes no answer, so it does not count.
    hash_ = Checkpoint(nullptr, *checkpoint_, unread_tensors(spec_, /*reads_head=*/false))
                .fingerprint();
  }
  if (checkpoint_) names_ = checkpoint_->names();
  if (checkpoint_) origin_ = origin_of(*checkpoint_, names_);
}

void ModelWeights::discard() {
  source_.reset();
  checkpoint_.reset();
}

void ModelWeights::require_intact(std::string_view remedy) const {
  const std::string file = checkpoint_ ? checkpoint_->overwritten_file() : "";
  if (!file.empty()) reject("{} has been written to since it was loaded; {}", file, remedy);
}

bool ModelWeights::knows(const std::string& name) const {
  return std::ranges::binary_search(names_, name);
}

// An update of a few rows or experts can miss the sample. Answers and caches of the two versions
// must not be taken for each other, so then all values are read.
void ModelWeights::tell_from(const ModelWeights& older) {
  if (hash_ != older.hash_) return;
  revision_ = older.revision_;
  if (!origin_.empty() && origin_ == older.origin_) return;
  revision_ = hash_all_values(*checkpoint_);
  const Checkpoint* before = older.checkpoint_.get();
  if (older.revision_ != 0 || before == nullptr || !before->overwritten_file().empty()) return;
  if (hash_all_values(*before) == revision_) revision_ = 0;
}

std::unique_ptr<ModelWeights> ModelWeights::with_folder(
    Communicator& host, const std::filesystem::path& folder,
    const std::function<ModelSpec()>& read_config, const Trial& trial) const {
  std::unique_ptr<ModelWeights> next;
  together(host, [&] {
    if (!std::filesystem::is_directory(folder))
      reject("{} is not a folder; give one that every rank can read", folder.string());
    const ModelSpec read = read_config();
    if (read.fingerprint() != config_.fingerprint()) {
      reject(
          "the config.json in {} describes another model than the one that serves, or other "
          "quantisation; only the weights can change, so start a new engine for it",
          folder.string());
    }
    ModelSpec config = config_;
    config.config_hash = read.config_hash;
    config.stored_type = read.stored_type;
    config.tied_embeddings = read.tied_embeddings;
    auto checkpoint = std::make_shared<Checkpoint>(folder, unread_tensors(config));
    next = std::make_unique<ModelWeights>(std::move(config), std::move(checkpoint), folder);
    trial(next->spec_, *next->source_);
    if (host.rank() == 0) next->tell_from(*this);
  });
  require_same(host, "model", fmt::format("{:016x}", next->hash_));
  return next;
}

/// Why these cannot replace some of this version's tensors, or else empty.
std::string ModelWeights::obstacle_to_part(const Checkpoint& given) const {
  if (!source_) return "the earlier weights are gone";
  if (!checkpoint_) return "the earlier weights are random";
  if (const std::string file = checkpoint_->overwritten_file(); !file.empty())
    return fmt::format("{} has been written to since it was loaded", file);
  const TensorFilter unread = unread_tensors(config_);
  const std::string head = config_.tied_embeddings ? stored_name(given, {config_.head}) : "";
  for (const std::string& name : given.names()) {
    if (name == head || (unread && unread(name))) continue;
    const StoredTensor* old = checkpoint_->find(name);
    if (old == nullptr) return fmt::format("the model has no tensor {}", name);
    const StoredTensor& tensor = *given.find(name);
    if (tensor.dtype_name != old->dtype_name && !(holds_floats(tensor) && holds_floats(*old))) {
      return fmt::format("the tensor {} is {}, where the model's is {}", name, tensor.dtype_name,
                         old->dtype_name);
    }
  }
  return {};
}

// A `state_dict` has a tied weight under both names, and `named_parameters` under one. Either must
// give the model that `save_pretrained` would.
std::shared_ptr<const Checkpoint> ModelWeights::merge(const Checkpoint* older,
                                                      const Checkpoint& given) const {
  std::string head = repeated_head(config_, given);
  if (older != nullptr && stored_name(given, {config_.head}).empty() &&
      !stored_name(given, config_.embedding).empty()) {
    head = repeated_head(config_, *older);
  }
  const TensorFilter unread = unread_tensors(config_);
  return std::make_shared<Checkpoint>(older, given, [&](std::string_view name) {
    return name == head || (unread && unread(name));
  });
}

std::unique_ptr<ModelWeights> ModelWeights::with_tensors(Communicator& host,
                                                         const Checkpoint& given,
                                                         const Trial& trial) const {
  const std::string obstacle = first_of_all(host, obstacle_to_part(given));
  std::unique_ptr<ModelWeights> next;
  std::string used;  // A character for each tensor.
  together(host, [&] {
    try {
      next = std::make_unique<ModelWeights>(
          config_, merge(obstacle.empty() ? checkpoint_.get() : nullptr, given), kGivenTensors);
      const WatchedSource watched(*next->source_);
      trial(next->spec_, watched);
      for (const std::string& name : next->names_)
        used += watched.was_asked_for(next->checkpoint_->find(name)) ? '1' : '0';
    } catch (const Error& error) {
      if (obstacle.empty()) throw;
      reject("{}, so the update must be a whole model, but {}", obstacle, error.what());
    }
  });
  const std::vector<std::string> by_rank = all_gather(host, used);
  together(host, [&] {
    for (size_t index = 0; index < next->names_.size(); ++index) {
      const std::string& name = next->names_[index];
      const auto uses = [&](const std::string& rank) { return rank[index] == '1'; };
      if (!knows(name) && !is_optional(name) && std::ranges::none_of(by_rank, uses))
        reject("the model has no tensor {}; leave it out", name);
    }
    if (host.rank() == 0) next->tell_from(*this);
  });
  return next;
}

}  // namespace lockstep
