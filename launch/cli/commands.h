#pragma once

// The commands, each with what its flags give. Every rank calls the same one.

#include <lockstep/options.h>
#include <lockstep/request.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launch/cli/session.h"
#include "launch/front/front.h"
#include "launch/load/load.h"
#include "launch/server/serve.h"

namespace lockstep::cli {

/// The sampling flags that were given. The model's own settings stand for the rest.
struct SamplingFlags {
  std::vector<std::function<void(SamplingParams&)>> edits;

  SamplingParams over(SamplingParams defaults) const {
    for (const auto& edit : edits) edit(defaults);
    return defaults;
  }
};

struct ChatOptions {
  std::optional<std::string> system_prompt;
  std::string template_variables;  ///< A JSON object, or empty.
  SamplingFlags sampling;
};
void chat(Session& session, const EngineOptions& engine, const ChatOptions& options);

struct GenerateOptions : ChatOptions {
  static constexpr int kDefaultMaxTokens = 512;

  std::optional<std::string> prompt;
  std::string prompt_file;
  bool chat = false;
};
void generate(Session& session, const EngineOptions& engine, const GenerateOptions& options);

struct BatchOptions {
  std::string input;
  std::string output;
  ChatParsers parsers;
  bool enable_metrics = false;
  std::string host = "127.0.0.1";
  uint16_t port = 8000;
};
void batch(Session& session, const EngineOptions& engine, const BatchOptions& options);

void serve(Session& session, EngineOptions engine, ServeOptions options, front::FrontOptions front);
void route(Session& session, const EngineOptions& engine, ServeOptions options,
           front::FrontOptions front);

struct BenchOptions {
  int input_len = 512;
  int output_len = 64;
  int batch_size = 1;
  int num_iters = 1;
  std::optional<uint64_t> seed;
  bool json = false;
};
void bench(Session& session, EngineOptions engine, const BenchOptions& options);
/// Loads a server. `shared` has the flags that both kinds of benchmark take.
void bench_url(Session& session, load::LoadOptions options, const BenchOptions& shared);

struct DoctorOptions {
  bool json = false;
};
void doctor(Session& session, const EngineOptions& engine, const DoctorOptions& options);

struct PlanOptions {
  /// With a size of GPU, the layout is chosen, for at most so many hosts and GPUs on each.
  uint64_t gpu_memory = 0;
  int hosts = 1;
  int gpus_per_host = 8;
  bool json = false;
};
void plan(Session& session, EngineOptions engine, const PlanOptions& options);

}  // namespace lockstep::cli
