#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "launch/openai/call.h"
#include "launch/openai/mailbox.h"
#include "launch/openai/request.h"

namespace lockstep::openai {

/// Writes a request's outputs in OpenAI's shapes, with vLLM's additions, and counts their tokens.
class ReplyWriter {
 public:
  /// The request must outlive the writer.
  ReplyWriter(const Model& model, const ParsedRequest& request, const std::string& request_id);

  /// An unstreamed reply, from one delivery for each choice.
  std::string whole(std::span<const Delivery> choices);
  std::string chunk(const Delivery& delivery);
  std::string usage_chunk() const;

  const Usage& usage() const { return usage_; }

 private:
  /// A choice that has begun.
  struct Choice {
    ChatParser parser;
    size_t text_offset = 0;  ///< In characters.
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
  void add_choice(Json& reply, const Piece& piece) const;
  void add_prompt_details(Json& to, const Piece& piece) const;
  std::string echo_of(const Piece& piece) const;
  Json message(const Piece& piece) const;
  Json completion_logprobs(const Piece& piece) const;
  Json envelope() const;

  const ParsedRequest& request_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::string model_;
  std::string id_;
  int64_t created_;
  std::map<int, Choice> choices_;
  Usage usage_;
};

}  // namespace lockstep::openai
