#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "launch/openai/dialect.h"

namespace lockstep::dialects {

/// A stretch of an answer.
struct Block {
  enum class Kind { reasoning, text, call };

  Kind kind;
  std::string text;  ///< For a call, its arguments.
  std::string call_id;
  std::string name;
  bool cut = false;  ///< Whether it was left unfinished. Known once it has closed.
};

/// For the APIs that give an answer as a list of blocks, one open at a time. A whole reply is
/// made as a stream is, but without the events.
class BlockWriter : public openai::Writer {
 public:
  std::string whole(std::span<const openai::Delivery> choices, size_t expected_bytes) final;
  std::string events(const openai::Delivery& delivery) final;
  std::string last_events() final;
  std::string failure_events(const std::exception& error) final;
  const openai::Usage& usage() const final { return usage_; }

 protected:
  explicit BlockWriter(const openai::ParsedRequest& request);

  /// The reply, once the answer has ended.
  virtual std::string conclude() = 0;

  // Each of these may `send`, and is called only for a stream.
  virtual void on_start() = 0;
  virtual void on_open(size_t index) = 0;
  virtual void on_growth(size_t index, const std::string& piece) = 0;
  virtual void on_close(size_t index) = 0;
  virtual void on_end() = 0;
  virtual void on_failure(const std::exception& error) = 0;

  void send(std::string_view type, std::string_view data);

  const std::vector<Block>& blocks() const { return blocks_; }
  /// The latest output, without its text and tokens.
  const Output& ending() const { return ending_; }
  bool called() const { return parser_.called(); }
  bool started() const { return started_; }

 private:
  void add(const Output& output);
  void add_text(Block::Kind kind, const std::string& piece);
  void open(Block block);
  void grow(size_t index, const std::string& piece);
  void close(bool cut);

  const bool streams_;
  const bool shows_reasoning_;
  openai::Stamps* const stamps_;
  ChatParser parser_;
  openai::Usage usage_;
  std::vector<Block> blocks_;
  std::map<int, size_t> calls_;  ///< The block of each.
  Output ending_;
  bool started_ = false;
  std::string events_;
};

}  // namespace lockstep::dialects
