#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/json.h"
#include "launch/cli/bench_timing.h"
#include "launch/cli/commands.h"

namespace lockstep::cli {
namespace {

/// The least work that a phase needs, each second, as a share of what the machine can do.
struct Shares {
  double of_flops;
  double of_bandwidth;

  Shares(const Phase& phase, const Roofline& roof) {
    const auto real = [](int64_t count) { return static_cast<double>(count); };
    const double flops = real(phase.tokens) * roof.layer_flops_per_token +
                         real(phase.logit_rows) * roof.logit_flops_per_row +
                         real(phase.keys_scored) * roof.attention_flops_per_key;
    const double bytes = real(phase.steps) * roof.weight_bytes_per_step +
                         real(phase.keys_read) * roof.cache_bytes_per_key;
    of_flops = flops / phase.seconds / roof.peak_flops_per_second;
    of_bandwidth = bytes / phase.seconds / roof.peak_bytes_per_second;
  }
};

struct Result {
  ModelInfo model;
  Workload workload;
  Timing timing;
  Roofline roof;
};

std::string as_json(const Result& result) {
  Json json = {{"model", result.model.name},
               {"device", result.model.device},
               {"ranks", result.model.ranks},
               {"input_len", result.workload.input_len},
               {"output_len", result.workload.output_len},
               {"batch_size", result.workload.batch_size}};
  const auto add = [&](const std::string& name, const Phase& phase) {
    const auto if_timed = [&](double value) { return phase.tokens > 0 ? Json(value) : Json(); };
    const Shares shares(phase, result.roof);
    json[name + "_tokens"] = phase.tokens;
    json[name + "_seconds"] = if_timed(phase.seconds);
    json[name + "_tokens_per_s"] = if_timed(phase.tokens_per_second());
    json[name + "_share_of_peak_flops"] = if_timed(shares.of_flops);
    json[name + "_share_of_bandwidth"] = if_timed(shares.of_bandwidth);
  };
  add("prefill", result.timing.prefill);
  add("decode", result.timing.decode);
  json["peak_flops_per_s"] = result.roof.peak_flops_per_second;
  json["peak_bytes_per_s"] = result.roof.peak_bytes_per_second;
  return to_text(json) + "\n";
}

std::string as_table(const Result& result) {
  std::string table = fmt::format(
      "model    {}\ndevice   {}\nranks    {}\nbatch    {} x ({} in, {} out)\n"
      "limits   {:.1f} GFLOP/s multiply-add peak, {:.1f} GB/s memory bandwidth\n\n"
      "           tokens/s   of peak   of bandwidth\n",
      result.model.name, result.model.device, result.model.ranks, result.workload.batch_size,
      result.workload.input_len, result.workload.output_len,
      result.roof.peak_flops_per_second / 1e9, result.roof.peak_bytes_per_second / 1e9);
  const auto add = [&](std::string_view name, const Phase& phase) {
    if (phase.tokens == 0) return;
    const Shares shares(phase, result.roof);
    table += fmt::format("{:<8}{:>11.1f}{:>9.1f}%{:>14.1f}%\n", name, phase.tokens_per_second(),
                         100 * shares.of_flops, 100 * shares.of_bandwidth);
  };
  add("prefill", result.timing.prefill);
  add("decode", result.timing.decode);
  return table;
}

/// Of an even number, the slower of the middle two.
Phase median(std::vector<Timing> runs, Phase Timing::* phase) {
  std::ranges::sort(runs, {}, [&](const Timing& run) { return (run.*phase).seconds; });
  return runs[runs.size() / 2].*phase;
}

Result measure(Engine& engine, const BenchOptions& options) {
  const Workload workload{options.batch_size, options.input_len, options.output_len};
  check_fits(engine.info(), workload);
  std::mt19937_64 random(options.seed.value_or(0));

  // The same batch size, so that a GPU captures the same graphs, but few tokens.
  const Workload warm_up{.batch_size = workload.batch_size,
                         .input_len = std::clamp(128 / workload.batch_size, 1, workload.input_len),
                         .output_len = std::min(4, workload.output_len)};
  time_workload(engine, warm_up, random);

  const Roofline roof = engine.measure_roofline();
  std::vector<Timing> runs(options.num_iters);
  for (Timing& run : runs) run = time_workload(engine, workload, random);
  const Timing timing{median(runs, &Timing::prefill), median(runs, &Timing::decode)};
  return {engine.info(), workload, timing, roof};
}

}  // namespace

void bench(Session& session, EngineOptions engine, const BenchOptions& options) {
  engine.skip_tokenizer_init = true;
  engine.enable_prefix_caching = false;
  if (engine.speculative_config.empty()) engine.speculative_config = R"({"method": "none"})";
  if (engine.max_num_seqs == 0) engine.max_num_seqs = options.batch_size;
  // The whole batch runs in each step.
  engine.max_loras = std::max(engine.max_loras, static_cast<int>(engine.lora_modules.size()));
  session.run(std::move(engine), {.work = [&](Engine& loaded) {
                const Result result = measure(loaded, options);
                print(options.json ? as_json(result) : as_table(result));
              }});
}

}  // namespace lockstep::cli
