#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "launch/batch/output.h"

namespace lockstep::batch {

/// Opened before the model is loaded, so that a fault in them shows at once.
struct BatchFiles {
  /// "-" stands for stdin or stdout.
  BatchFiles(const std::string& input_path, const std::string& output_path, Logger log);

  BatchInput input;
  Unfinished unfinished;
  BatchOutput output;
};

using Progress = std::function<void(double fraction, std::string_view text)>;

/// Answers the requests that have no result yet. Throws if one fails while it runs.
void run(Engine& engine, const ChatParsers& parsers, BatchFiles& files, const Logger& log,
         const Progress& progress);

}  // namespace lockstep::batch
