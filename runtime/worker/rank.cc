#include "runtime/worker/rank.h"

#include <algorithm>

#include "core/checkpoint/hub.h"
#include "core/fail.h"
#include "parallel/transport/agreement.h"
#include "parallel/world/placement.h"
#include "runtime/models/model_weights.h"

namespace lockstep {
namespace {

/// Rank 0 looks first, and then one rank on each host that does not see its folder. So a model is
/// downloaded once for each file system.
std::filesystem::path locate_model(const EngineOptions& options, Communicator& host) {
  const bool first = host.rank() == 0;
  const ModelRequest request{.model = options.model,
                             .revision = options.revision,
                             .weights = options.load_format != "dummy",
                             .tokenizer = first && !options.skip_tokenizer_init,
                             .log = Logger(first ? options.log : nullptr),
                             .progress = first ? options.progress : nullptr,
                             .vet = [&](const std::filesystem::path& folder) {
                               read_model_spec(folder, options.max_model_len);
                             }};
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

std::string describe(const Settings& settings) {
  return fmt::format(
      "{}, --block-size {} --max-model-len {} --max-num-seqs {} --max-num-batched-tokens {}{}",
      describe_formats(settings), settings.block_size, settings.max_model_len,
      settings.max_sequences, settings.max_batched_tokens,
      settings.replay ? "" : " --enforce-eager");
}

}  // namespace

Rank::Rank(const EngineOptions& options, const Links& links, const FolderReader& read_more)
    : links_(links) {
  try {
    load(options, read_more);
  } catch (const AgreedError&) {
    throw;
  } catch (const std::exception& error) {
    fail("{}", abort(error));
  }
}

void Rank::load(const EngineOptions& options, const FolderReader& read_more) {
  Communicator& host = *links_.control;
  const Logger log(host.rank() == 0 ? options.log : nullptr);
  require_same(host, "version of Lockstep", LOCKSTEP_VERSION);
  const DeviceModule* module = nullptr;
  together(host, [&] {
    check_options(options);
    module = choose_module(options, log);
  });
  require_same(host, "device", module ? "cuda" : "cpu");

  const std::filesystem::path folder = locate_model(options, host);
  std::unique_ptr<WeightSource> weights;
  DType weight_type = DType::float32;
  together(host, [&] {
    spec_ = read_model_spec(folder, options.max_model_len);
    spec_.check_rank_count(host.size());
    weights = options.load_format == "dummy" ? make_dummy_weights() : open_stored_weights(folder);
    reconcile(spec_, *weights);
    weight_type = choose_weight_type(options, spec_, module != nullptr, log);
    fingerprint_ = fmt::format("{:016x}", spec_.fingerprint() ^ weights->fingerprint());
    if (read_more) read_more(folder);
  });
  require_same(host, "model", fingerprint_);

  device_.emplace(options, links_, module, weight_type, log);
  together(host, [&] { settings_ = choose_settings(options, spec_, backend().traits()); });
  require_same(host, "set of options", describe(settings_));

  together(host, [&] { worker_.emplace(device_->context(), host, spec_, *weights, settings_); });
  make_pool(options);
  record_graphs(log);
}

void Rank::make_pool(const EngineOptions& options) {
  Communicator& host = *links_.control;
  if (backend().traits().needs_warm_up) {
    together(host, [&] { worker_->make_pool(worker_->warm_up_blocks()); });
    const Vitals::Stage stage = busy();
    worker_->warm_up();
  }
  int blocks = 0;
  together(host, [&] {
    blocks = choose_num_blocks(options, worker_->bytes_per_block(), device_->spare_bytes());
  });
  blocks = static_cast<int>(std::ranges::min(all_gather(host, blocks)));
  together(host, [&] { worker_->make_pool(blocks); });
  cache_bytes_ = all_gather(host, worker_->pool().bytes());
}

// Now, so that no request waits for a capture or is lost with one.
void Rank::record_graphs(const Logger& log) {
  const auto rehearse = [this](int size) {
    const Vitals::Stage stage = busy();
    return worker_->rehearse(size);
  };
  for (const int size : worker_->replay_sizes()) {
    if (device_->record(size, rehearse(size), log)) continue;
    rehearse(size);  // If it is the GPU that has failed, this says so.
    return;
  }
}

std::string Rank::abort(const std::exception& error) const {
  std::string reason = links_.abort(error);
  if (device_) device_->context().ranks.abort(reason);
  return reason;
}

}  // namespace lockstep
