#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/json.h"
#include "launch/batch/digest.h"
#include "launch/batch/line_reader.h"
#include "launch/openai/call.h"

namespace lockstep::batch {

/// What a result says about the line that it answers.
struct Ticket {
  Digest request;  ///< No two lines of a file share it.
  uint64_t line = 0;
  std::string custom_id = "null";  ///< As JSON.
};

struct BatchRequest {
  Ticket ticket;
  size_t bytes = 0;
  std::optional<openai::Reply> refusal;  ///< Set for a bad line, which lacks what follows.
  openai::Dialect dialect;
  std::shared_ptr<const Json> body;
};

/// The line number of each request that has no result yet.
using Unfinished = std::map<Digest, uint64_t>;

/// A file of OpenAI batch requests. Only two hashes of each line stay in memory.
class BatchInput {
 public:
  explicit BatchInput(std::filesystem::path path);

  /// Reads the whole file, and goes back to its start. Throws if it is not JSON Lines at all.
  Unfinished survey();
  std::optional<BatchRequest> next();
  void rewind();
  /// Whether any line that was read has the form of a request.
  bool has_requests() const { return has_requests_; }
  /// What is wrong with the first line that has not, or nothing.
  const std::string& first_fault() const { return first_fault_; }

 private:
  void parse(const Line& line, BatchRequest& request);

  std::filesystem::path path_;
  std::unique_ptr<Descriptor> file_;
  LineReader lines_;
  std::map<Digest, uint64_t> first_lines_;  ///< Of each `custom_id`.
  bool has_requests_ = false;
  std::string first_fault_;
};

}  // namespace lockstep::batch
