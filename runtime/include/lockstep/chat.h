#pragma once

#include <lockstep/error.h>
#include <lockstep/export.h>
#include <lockstep/request.h>
#include <lockstep/tokenizer.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// How a model writes calls and reasoning. The names are those of vLLM's flags.
struct LOCKSTEP_API ChatParsers {
  std::string tool_call_parser;  ///< Such as "hermes". Empty goes by the chat template.
  /// Such as "qwen3". Empty goes by the chat template, and "none" leaves reasoning in the text.
  std::string reasoning_parser;
  /// Lets a chat's text spell special tokens, and so forge turns. Otherwise such text stays text.
  bool trust_special_tokens = false;
  /// A JSON object of template variables, for the chats that do not set them; or empty.
  std::string default_chat_template_kwargs;

  /// Throws for an unknown name, as `ChatFormat` would once the model had loaded.
  void check() const;
};

/// The fields mean what they do in an OpenAI chat request, and so do those of its messages.
struct ChatRequest {
  Chat chat;
  std::string tools_json;  ///< A JSON array of `{"type": "function", "function": ...}`, or empty.
  /// "none", "auto", "required", or OpenAI's object as JSON, such as one of the type
  /// `allowed_tools`. Empty is "auto".
  std::string tool_choice;
  std::string tool_name;  ///< In place of `tool_choice`: the tool that must be called.
  bool parallel_tool_calls = true;
  bool add_special_tokens = false;
};

/// A call, or a piece of one. Only its first piece has `id` and `name`.
struct ToolCall {
  int index = 0;
  std::string id;
  std::string name;
  /// The pieces join to a JSON object, unless the answer was cut off or the model broke the call.
  std::string arguments;
};

/// What some text adds to an answer.
struct ChatDelta {
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
};

/// Takes one choice's text apart as it comes. However the text is cut, the deltas join to the same.
class LOCKSTEP_API ChatParser {
 public:
  /// One that takes all text for content.
  ChatParser();
  ChatParser(const ChatParser& other);
  ChatParser& operator=(const ChatParser& other);
  ~ChatParser();

  /// Takes an `Output`'s text and finish reason, or the whole text at once. What may yet turn out
  /// to be a tag or a call is held back, at the latest until the choice finishes.
  ChatDelta push(std::string_view text, FinishReason reason = FinishReason::none);
  /// Whether there are calls, all whole and valid. OpenAI then reports `stop` as "tool_calls".
  bool called() const;

 private:
  friend class ChatFormat;
  struct State;
  std::unique_ptr<State> state_;
};

struct PreparedChat {
  Request request;    ///< With `prompt` and `sampling` set.
  ChatParser parser;  ///< Copy it for each choice.
};

/// Turns conversations with tools into one model's requests. Safe to use from many threads.
class LOCKSTEP_API ChatFormat {
 public:
  /// Tries the chat template out, so keep it. Throws for a null tokenizer or an unknown parser.
  explicit ChatFormat(std::shared_ptr<const Tokenizer> tokenizer, const ChatParsers& parsers = {});

  /// `sampling` gains the constraint that the tools call for. One that it already has applies to
  /// the content. Throws `Error` with the field at fault.
  PreparedChat prepare(const ChatRequest& request, SamplingParams sampling) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace lockstep
