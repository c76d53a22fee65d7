#include "core/fail.h"
#include "launch/batch/run.h"
#include "launch/cli/commands.h"
#include "launch/server/metrics_server.h"

namespace lockstep::cli {
namespace {

/// Results that pass through a launcher can be lost, as to a full disk, with a status of 0.
void check_output_is_direct(const Session& session, const std::string& output) {
  if (!session.launcher_relays_output()) return;
  if (!is_standard_stream(output == "-" ? "/dev/stdout" : output)) return;
  reject(
      "-o {} would send the results through mpirun or srun, which hide a failure to write them; "
      "name an output file",
      output);
}

}  // namespace

void batch(Session& session, const EngineOptions& engine, const BatchOptions& options) {
  std::optional<batch::BatchFiles> files;
  const auto work = [&](Engine& loaded) {
    std::optional<MetricsServer> metrics;
    if (options.enable_metrics) {
      metrics.emplace(loaded, options.host, options.port, session.log_sink());
    }
    batch::run(loaded, options.parsers, *files, session.log(),
               std::bind_front(&Console::progress, &session.console()));
  };
  const auto prepare = [&] {
    check_output_is_direct(session, options.output);
    files.emplace(options.input, options.output, session.log());
  };
  session.run(engine, {.prepare = prepare, .work = work});
}

}  // namespace lockstep::cli
