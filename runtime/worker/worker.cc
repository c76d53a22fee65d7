#include "runtime/worker/worker.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <future>
#include <numeric>
#include <tuple>

#include "core/checkpoint/hub.h"
#include "core/fail.h"
#include "parallel/transport/agreement.h"
#include "parallel/world/placement.h"
#include "runtime/models/families/mtp.h"
#include "runtime/models/families/registry.h"
#include "runtime/models/stages.h"
#include "runtime/worker/draft_choice.h"
#include "runtime/worker/lora_store.h"
#include "runtime/worker/slow_callbacks.h"

namespace lockstep {
namespace {

bool asks_for_mtp(const EngineOptions& options) {
  return given_speculation(options).method == DraftMethod::mtp;
}

/// Rank 0 looks first, and then one rank on each host that does not see its folder. So a model is
/// downloaded once for each file system.
std::filesystem::path locate_model(const EngineOptions& options, Communicator& host) {
  const bool first = host.rank() == 0;
  const ModelRequest request{
      .model = options.model,
      .revision = options.revision,
      .weights = options.load_format != "dummy",
      .tokenizer = first && !options.skip_tokenizer_init && !has_own_tokenizer(options),
      .log = Logger(first ? options.log : nullptr),
      .progress = first ? options.progress : nullptr,
      .vet =
          [&](const std::filesystem::path& folder) {
            const ModelSpec spec =
                read_model_spec(folder, options.max_model_len, options.hf_overrides);
            choose_quantization(options, spec);
            if (asks_for_mtp(options)) mtp_head_of(spec);
          },
      .unread =
          [&](const std::filesystem::path& folder) {
            return unread_tensors_in(folder, asks_for_mtp(options));
          },
      .cache = options.download_dir};
  std::string folder;
  together(host, [&] { folder = first ? find_model(request).string() : ""; });
  const std::string own_name = options.model + "\n" + options.revision;
  std::string first_name = own_name;
  broadcast_text(host, first_name);
  broadcast_text(host, folder);

  const bool leads_host = find_placement(host).local_rank == 0;
  for (const bool turn : {leads_host, !leads_host}) {
    together(host, [&] {
      if (first || !turn) return;
      const bool same = own_name == first_name;
      folder = (same ? find_same_model(folder, request) : find_model(request)).string();
    });
  }
  return folder;
}

/// Null unless a model or a head is to draft. A head's weights are opened with its target's.
std::shared_ptr<const DraftSpec> open_draft(const EngineOptions& options, const ModelSpec& target,
                                            const Links& links) {
  Communicator& host = *links.control;
  const SpeculativeConfig config = given_speculation(options);
  const bool mtp = config.method == DraftMethod::mtp;
  require_same(host, "drafter", mtp ? "mtp" : config.runs_model() ? "a draft model" : "none");
  if (!config.runs_model()) return nullptr;
  std::filesystem::path folder;
  if (!mtp) as_draft_model([&] { folder = locate_model(draft_model_options(options), host); });
  const auto draft = std::make_shared<DraftSpec>();
  together(host, [&] { *draft = choose_draft(options, target, folder, links.mesh); });
  if (mtp) return draft;
  uint64_t hash = 0;
  as_draft_model([&] {
    together(host, [&] {
      if (options.load_format != "dummy")
        draft->checkpoint = std::make_shared<Checkpoint>(folder, unread_tensors(draft->model));
      draft->weights =
          draft->checkpoint ? make_stored_weights(draft->checkpoint, folder) : make_dummy_weights();
      draft->model.reconcile(*draft->weights);
      hash = draft->model.fingerprint() ^ draft->weights->fingerprint();
    });
  });
  require_same(host, "draft model",
               fmt::format("{:016x} as {}{}", hash, draft->format(target.stored_type).name(),
                           draft->alone ? " on one rank" : ""));
  return draft;
}

std::string describe(const Settings& settings) {
  return fmt::format(
      "{}, --block-size {} --max-model-len {} --max-num-seqs {} --max-num-batched-tokens {}{}{}, "
      "{} "
      "cache group(s)",
      describe_formats(settings), settings.cache.block_size, settings.max_model_len,
      settings.max_sequences, settings.max_batched_tokens,
      settings.replay ? "" : " --enforce-eager", settings.deterministic ? " --deterministic" : "",
      settings.cache.groups.size());
}

/// `block_bytes` has each rank's.
int choose_host_blocks(const EngineOptions& options, const Settings& settings,
                       std::span<const uint64_t> block_bytes) {
  const double size = options.kv_offloading_size;
  if (size == 0) return 0;
  if (settings.hosted || settings.cache.groups.back().cross) {
    reject("--kv-offloading-size does not work with {}; leave it out",
           settings.hosted ? "a Runner, whose host owns the blocks" : "an encoder-decoder");
  }
  constexpr double kGiB = 1 << 30;
  const double bytes = std::accumulate(block_bytes.begin(), block_bytes.end(), 0.0);
  if (size * kGiB < bytes) {
    reject("--kv-offloading-size is {} GiB, but one block takes {} bytes; raise it", size, bytes);
  }
  return static_cast<int>(std::min(size * kGiB / bytes, kGiB));
}

}  // namespace

Worker::Worker(const EngineOptions& options, const Links& links, CacheGroups groups,
               const FolderReader& read_more)
    : links_(links) {
  try {
    const Vitals::Stage loading(*links.vitals, Activity::loading);
    load(allow_slow_callbacks(options, *links.vitals), groups, read_more);
  } catch (const AgreedError&) {
    throw;
  } catch (const std::exception& error) {
    fail("{}", abort(error));
  }
}

void Worker::load(const EngineOptions& options, CacheGroups groups, const FolderReader& read_more) {
  Communicator& host = *links_.control;
  const Mesh mesh = links_.mesh;
  const Logger log(host.rank() == 0 ? options.log : nullptr);
  require_same(host, "version of Lockstep", LOCKSTEP_VERSION);
  const DeviceModule* module = nullptr;
  together(host, [&] {
    check_options(options);
    module = choose_module(options, log);
  });
  require_same(host, "device", module ? "cuda" : "cpu");

  const std::filesystem::path folder = locate_model(options, host);
  log_ = log;
  read_config_ = [length = options.max_model_len, overrides = options.hf_overrides](auto& from) {
    return read_model_spec(from, length, overrides);
  };
  DType weight_type = DType::float32;
  together(host, [&] {
    spec_ = read_config_(folder);
    // Before any device is opened: this refuses too many ranks.
    std::ignore = ModelShard(spec_, {.ranks = mesh.width});
    std::ignore = cut_into_stages(spec_, mesh.stages);
  });
  spec_.draft = open_draft(options, spec_, links_);
  together(host, [&] {
    std::shared_ptr<const Checkpoint> checkpoint;
    if (options.load_format != "dummy")
      checkpoint = std::make_shared<Checkpoint>(folder, unread_tensors(spec_));
    // They are hashed on another thread, if one can start. Their errors still come first.
    auto weights = std::async(
        [&] { return std::make_unique<ModelWeights>(spec_, std::move(checkpoint), folder); });
    std::packaged_task<void()> more([&] {
      if (read_more) read_more(folder);
    });
    more();
    weights_ = weights.get();
    spec_ = weights_->spec();
    weight_type = choose_weight_type(options, spec_, module != nullptr, log);
    more.get_future().get();
  });
  require_same(host, "model", fmt::format("{:016x}", spec_.fingerprint() ^ weights_->hash()));

  const auto settings_for = [&](Backend& device) {
    return choose_settings(options, spec_, device, mesh.width, groups, mesh.stage_of(host.rank()));
  };
  const auto rehearse = [&](RankContext rank) {
    const Settings settings = settings_for(rank.backend);
    ModelRunner runner(rank, rank.ranks, spec_, *weights_->source(), settings);
    runner.pool().resize(runner.warm_up_blocks());
    runner.warm_up();
    return trials::StepBounds{settings.cache.block_size, settings.max_model_len,
                              settings.max_batched_tokens, spec_.hidden_size};
  };
  device_.emplace(options, links_, module, weight_type, log, rehearse);
  together(host, [&] { settings_ = settings_for(backend()); });
  require_same(host, "set of options", describe(settings_));
  require_same(host, "--enable-return-routed-experts", settings_.records_routes ? "on" : "off");
  require_same(host, "room for adapters",
               fmt::format("--max-loras {} --max-lora-rank {}", settings_.max_loras,
                           settings_.max_lora_rank));
  if (settings_.max_loras > 0) {
    loras_ = std::make_shared<LoraStore>(
        backend(), lay_out_loras(spec_, settings_, backend(), links_.stage().rank(), mesh.width));
    loras_->load_first(host, spec_, settings_, options);
  }

  together(host, [&] { make_runner(); });
  if (device_->between_stages() && links_.ring) {
    // NCCL takes its memory at the first transfer, which must be before the cache is sized.
    const Vitals::Stage stage = busy();
    if (settings_.layers.first > 0) runner_->handover().collect_input(1);
    if (host.rank() > 0) runner_->handover().send_output(1);
  }
  make_pool(options);
  record_graphs(log);
  has_pool_ = true;
  // So that no step waits for a stage that is still starting.
  if (mesh.stages > 1) together(host, [] {});
}

void Worker::make_runner() {
  runner_ = std::make_unique<ModelRunner>(device_->context(), links_.stage(), weights_->spec(),
                                          *weights_->source(), settings_, loras_.get());
  runner_->carry_over(retired_figures_);
  if (DeviceCommunicator* gpus = device_->between_stages(); gpus && links_.ring) {
    const int rank = links_.control->rank();
    runner_->handover().connect(*gpus, rank + links_.mesh.width, rank - links_.mesh.width);
  }
}

void Worker::fill_pool() {
  runner_->pool().resize(settings_.cache.pool_blocks(num_blocks_));
  runner_->offload(host_blocks_);
}

void Worker::make_pool(const EngineOptions& options) {
  Communicator& host = *links_.control;
  BlockPool& pool = runner_->pool();
  if (backend().traits().needs_warm_up) {
    together(host, [&] { pool.resize(runner_->warm_up_blocks()); });
    const Vitals::Stage stage = busy();
    runner_->warm_up();
  }
  together(host, [&] {
    num_blocks_ =
        choose_num_blocks(options, settings_.cache, pool.block_bytes(), device_->spare_bytes());
  });
  num_blocks_ = static_cast<int>(std::ranges::min(all_gather(host, num_blocks_)));
  require_same(host, "--kv-offloading-size", fmt::to_string(options.kv_offloading_size));
  const std::vector<uint64_t> block_bytes = all_gather(host, pool.block_bytes());
  together(host, [&] {
    host_blocks_ = choose_host_blocks(options, settings_, block_bytes);
    fill_pool();
  });
  cache_bytes_ = all_gather(host, pool.bytes());
}

// Now, so that no request waits for a capture or is lost with one.
void Worker::record_graphs(const Logger& log) {
  const auto rehearse = [this](int size) {
    const Vitals::Stage stage = busy();
    return runner_->rehearse(size);
  };
  for (const int size : runner_->replay_sizes()) {
    if (device_->record(size, rehearse(size), log)) continue;
    rehearse(size);  // If it is the GPU that has failed, this says so.
    return;
  }
}

DeviceLimits Worker::measure_limits() const {
  Communicator& host = *links_.control;
  const DeviceLimits own = backend().measure_limits([&] {
    double nothing = 0;
    host.all_reduce(&nothing, 1, DType::float64);
  });
  std::array sums = {own.bytes_per_second, own.flops_per_second};
  host.all_reduce(sums.data(), sums.size(), DType::float64);
  return {.bytes_per_second = sums[0], .flops_per_second = sums[1]};
}

std::string Worker::abort(const std::exception& error) const {
  std::string reason = links_.abort(error);
  if (device_) device_->context().ranks.abort(reason);
  if (device_ && device_->between_stages()) device_->between_stages()->abort(reason);
  return reason;
}

}  // namespace lockstep
