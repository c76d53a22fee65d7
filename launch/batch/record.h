#pragma once

// One line of a batch's output. This is a stored format: docs/command-line.md describes it, and
// every later version must still read it.

#include <lockstep/chat.h>
#include <lockstep/engine.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "launch/batch/input.h"

namespace lockstep::batch {

/// A line read back.
struct Record {
  enum class Kind {
    result,
    torn,     ///< Begun by us, and not whole.
    newer,    ///< In a later version of the format.
    foreign,  ///< JSON that we did not write.
    garbage,
  };

  Kind kind = Kind::foreign;
  Digest request;
  std::string stamp;
  int status = 0;

  bool is_refusal() const { return status >= 400 && status < 500; }

  static Record parse(std::string_view line);
};

/// Writes results so that their `id` tells which request they answer, and under what conditions.
class Recorder {
 public:
  Recorder(const ModelInfo& model, const ChatParsers& parsers);

  /// The answers to this request stand only for this version of its adapter.
  void note_lora(const Digest& request, const LoraInfo& lora);

  /// With its newline.
  std::string line(const Ticket& ticket, const openai::Reply& reply) const;
  /// Whether a result still stands for its request, which is now on line `line` of the input.
  bool stands(const Record& record, uint64_t line) const;

 private:
  std::string stamp(const std::string& model, const Digest& request, int status,
                    uint64_t line) const;

  std::vector<std::string> models_;  ///< See `ModelInfo::stamps`.
  std::string limits_;
  std::map<Digest, Digest> loras_;  ///< The version of each request that has an adapter.
};

}  // namespace lockstep::batch
