#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "launch/openai/dialect.h"
#include "launch/openai/json_writer.h"
#include "launch/openai/output_collector.h"
#include "launch/openai/request.h"
#include "launch/openai/routed_experts.h"
#include "launch/openai/text_offsets.h"

namespace lockstep::openai {

/// Writes a request's outputs in OpenAI's shapes, with vLLM's additions, and counts their tokens.
class ReplyWriter final : public Writer {
 public:
  /// The request must outlive the writer.
  ReplyWriter(const Model& model, const ParsedRequest& request, const std::string& request_id);

  std::string whole(std::span<const Delivery> choices, size_t expected_bytes) override;
  std::string events(const Delivery& delivery) override;
  std::string last_events() override;
  std::string failure_events(const std::exception& error) override;
  const Usage& usage() const override { return usage_; }

 private:
  /// A choice that has begun.
  struct Choice {
    ChatParser parser;
    std::optional<TextOffsets> offsets;  ///< For a completion's log-probabilities.
  };

  /// One choice's share of a reply or a chunk.
  struct Piece {
    const Prompt& prompt;
    const Output& output;
    int index;
    bool opens;  ///< Nothing of this choice has been written before.
    bool first;  ///< It opens the first of its prompt's choices.
    Choice& choice;
  };

  Piece admit(const Delivery& delivery);
  /// Brings a resumed choice to where the client's earlier stream had left it.
  void catch_up(Choice& choice, const Prompt& prompt, const Output& output) const;
  /// A reply or a chunk.
  std::string write(std::span<const Delivery> deliveries, size_t expected_bytes, bool with_usage);
  void write_choice(JsonWriter& out, const Piece& piece) const;
  void write_prompt_details(JsonWriter& out, const Piece& piece) const;
  void write_completion_logprobs(JsonWriter& out, const Piece& piece, std::string_view echo) const;
  std::string echo_of(const Piece& piece) const;
  Json message(const Piece& piece) const;

  const ParsedRequest& request_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::string model_;
  bool encoder_decoder_;
  RouteShape routes_;
  std::string id_;
  int64_t created_;
  std::map<int, Choice> choices_;
  Usage usage_;
};

}  // namespace lockstep::openai
