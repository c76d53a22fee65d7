#pragma once

// What differs between the APIs that ask for an answer. `Call` does the rest, alike for all.

#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "launch/openai/output_collector.h"
#include "launch/openai/reply.h"
#include "launch/openai/request.h"

namespace lockstep::openai {

/// 32 random hexadecimal digits.
std::string new_request_id();

struct Usage {
  int prompt_tokens = 0;
  int completion_tokens = 0;
  int cached_tokens = 0;
  int reasoning_tokens = 0;
};

/// Writes one request's outputs, as a whole reply or as server-sent events.
class Writer {
 public:
  virtual ~Writer() = default;

  /// From one delivery for each choice.
  virtual std::string whole(std::span<const Delivery> choices, size_t expected_bytes) = 0;
  virtual std::string events(const Delivery& delivery) = 0;
  /// Either of these ends a stream.
  virtual std::string last_events() = 0;
  virtual std::string failure_events(const std::exception& error) = 0;
  /// Whether it repeats so much of the request that even one event may be large.
  virtual bool repeats_much() const { return false; }
  /// Of what has been written.
  virtual const Usage& usage() const = 0;
};

/// Reads one body, which outlives it.
class Reader {
 public:
  virtual ~Reader() = default;

  virtual ParsedRequest parse(const Model& model) = 0;
  /// Once, after `parse`. The request must outlive the writer, and the body need not.
  virtual std::unique_ptr<Writer> writer(const Model& model, const ParsedRequest& request,
                                         const std::string& request_id) = 0;
  /// Throws the engine's refusal, with the name of the field that the client sent.
  [[noreturn]] virtual void blame(const Error& error) const = 0;
};

struct Dialect {
  std::function<std::unique_ptr<Reader>(const Fields& body)> reader;
  Reply (*error_reply)(const std::exception& error) = openai::error_reply;
};

/// That of /v1/completions or /v1/chat/completions.
Dialect dialect_of(Route route);

}  // namespace lockstep::openai
