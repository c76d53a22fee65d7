// How much of a CPU decode step is not the model's arithmetic: scheduling, the plan's broadcast,
// gathering the logits, top-p sampling and detokenizing. A hollow model, with the same vocabulary
// and next to no arithmetic, does all of that. Its step is set against the real model's greedy one.
//
//   [mpirun -np 2] overhead_bench tests/bench/llama-1b [int8|int4]

#include <fmt/core.h>
#include <lockstep/engine.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "tests/bench/timing.h"

namespace lockstep {
namespace {

constexpr std::array kBatches = {1, 16};
constexpr int kRealSteps = 5;
constexpr int kHollowSteps = 61;

class HollowModel {
 public:
  explicit HollowModel(int vocabulary) {
    std::string pattern = std::filesystem::temp_directory_path() / "lockstep-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
    folder_ = pattern;
    std::ofstream(folder_ / "config.json")
        << R"({"model_type": "llama", "hidden_size": 4, "intermediate_size": 4, "head_dim": 2,
               "num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": true,
               "torch_dtype": "bfloat16", "vocab_size": )"
        << vocabulary << "}";
    std::ofstream tokenizer(folder_ / "tokenizer.json");
    tokenizer << R"({"decoder": {"type": "ByteLevel"},
                     "model": {"type": "BPE", "merges": [], "vocab": {)";
    for (int id = 0; id < vocabulary; ++id) {
      tokenizer << fmt::format(R"({}"Ġ{:x}": {})", id > 0 ? "," : "", id, id);
    }
    tokenizer << "}}}";
  }
  ~HollowModel() { std::filesystem::remove_all(folder_); }
  HollowModel(const HollowModel&) = delete;
  HollowModel& operator=(const HollowModel&) = delete;

  std::string folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
};

/// The median, in milliseconds.
double time_step(Engine& engine, int batch, int steps, SamplingParams sampling) {
  sampling.max_tokens = steps + 1;
  sampling.ignore_eos = true;
  int tokens = 0;
  const auto take = [&](const Output& output) {
    if (!engine.tokenizer() || !output.text.empty()) ++tokens;
  };
  for (int index = 0; index < batch; ++index) {
    sampling.seed = index;
    engine.submit(Request{.prompt = {index}, .sampling = sampling, .on_output = take});
  }
  engine.step();
  std::vector<double> times(steps);
  for (double& time : times) time = 1e3 * seconds_of([&] { engine.step(); });
  if (tokens != batch * (steps + 1)) throw std::runtime_error("a step left out a request");
  return median(times);
}

struct RealSteps {
  int vocabulary = 0;
  std::vector<double> times;  ///< For each batch, on rank 0.
};

RealSteps time_real_model(const EngineOptions& options) {
  Engine engine(options);
  RealSteps real{.vocabulary = engine.info().vocab_size};
  if (options.job->rank() != 0) {
    engine.follow();
    return real;
  }
  for (const int batch : kBatches) {
    real.times.push_back(time_step(engine, batch, kRealSteps, {.temperature = 0}));
  }
  return real;
}

void compare(const std::string& model, const std::string& quantization) {
  EngineOptions options{.model = model,
                        .load_format = "dummy",
                        .skip_tokenizer_init = true,
                        .job = Job::join(),
                        .device = "cpu",
                        .quantization = quantization,
                        .num_blocks = 256,
                        .max_model_len = 128,
                        .own_thread = false,
                        .speculative_config = R"({"method": "none"})"};
  const RealSteps real = time_real_model(options);

  const HollowModel hollow(real.vocabulary);
  options.model = hollow.folder();
  options.skip_tokenizer_init = false;
  options.quantization.clear();
  Engine engine(options);
  if (options.job->rank() != 0) return engine.follow();
  // Random weights give flat logits, which are the most work. A trained model's have a few peaks.
  const SamplingParams flat{.top_p = 0.9F};
  SamplingParams peaked = flat;
  for (int peak = 0; peak < 12; ++peak) {
    peaked.logit_bias[real.vocabulary / 12 * peak] = 18 - 0.5F * static_cast<float>(peak);
  }
  fmt::print("| ranks | batch | step, ms | overhead, peaked logits | overhead, flat logits |\n");
  fmt::print("| --- | --- | --- | --- | --- |\n");
  for (size_t index = 0; index < kBatches.size(); ++index) {
    const auto overhead = [&](const SamplingParams& sampling) {
      const double time = time_step(engine, kBatches[index], kHollowSteps, sampling);
      return fmt::format("{:.2f} ms, {:.1f}%", time, 100 * time / real.times[index]);
    };
    fmt::print("| {} | {} | {:.0f} | {} | {} |\n", options.job->size(), kBatches[index],
               real.times[index], overhead(peaked), overhead(flat));
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: overhead_bench MODEL [int8|int4]");
  lockstep::compare(argv[1], argc > 2 ? argv[2] : "");
} catch (const std::exception& error) {
  std::fputs(fmt::format("{}\n", error.what()).c_str(), stderr);
  return 1;
}
