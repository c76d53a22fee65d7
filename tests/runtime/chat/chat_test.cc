#include <fmt/core.h>
#include <gmock/gmock.h>
#include <lockstep/chat.h>

#include <functional>

#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "tests/support/property.h"

namespace lockstep {
namespace {

/// Its template writes out what it is given, and then `tail`.
class PlainTokenizer final : public Tokenizer {
 public:
  explicit PlainTokenizer(std::string tail) : tail_(std::move(tail)) {}

  std::vector<TokenId> encode(std::string_view text, bool /*special*/) const override {
    return {text.begin(), text.end()};
  }
  std::string decode(std::span<const TokenId> tokens, bool /*skip*/) const override {
    return {tokens.begin(), tokens.end()};
  }
  std::string token_bytes(TokenId token) const override { return {static_cast<char>(token)}; }
  bool has_chat_template() const override { return true; }
  std::string render_chat(const Chat& chat) const override {
    return chat.variables_json + chat.messages_json + tail_;
  }
  std::string info_json() const override { return "{}"; }

 private:
  std::string tail_;
};

struct Setting {
  std::string tools = "hermes";
  std::string reasoning;
  std::string choice;
  bool parallel = true;
  std::string prompt_tail;
  std::string schema;
};

PreparedChat prepare(const Setting& setting) {
  const ChatFormat format(std::make_shared<PlainTokenizer>(setting.prompt_tail),
                          {setting.tools, setting.reasoning});
  ChatRequest request;
  request.chat.messages_json = R"([{"role": "user", "content": "Hello"}])";
  request.tools_json = R"([{"function": {"name": "f"}}, {"function": {"name": "g"}}])";
  request.tool_choice = setting.choice;
  request.parallel_tool_calls = setting.parallel;
  SamplingParams sampling;
  sampling.structured_outputs.json = setting.schema;
  return format.prepare(request, sampling);
}

struct Answer {
  std::string content;
  std::vector<std::string> calls;  ///< Each is its name, and then its arguments.
  std::string reasoning;

  bool operator==(const Answer&) const = default;

  void add(const ChatDelta& delta) {
    content += delta.content;
    reasoning += delta.reasoning;
    for (const ToolCall& call : delta.tool_calls) {
      EXPECT_EQ(call.id.empty(), call.name.empty());
      if (!call.id.empty()) calls.push_back(call.name);
      ASSERT_EQ(call.index + 1, std::ssize(calls));
      calls.back() += call.arguments;
    }
  }
};

std::ostream& operator<<(std::ostream& out, const Answer& answer) {
  return out << testing::PrintToString(std::tie(answer.content, answer.calls, answer.reasoning));
}

/// `next_size` gives the size of each piece.
Answer parse(ChatParser parser, std::string_view text, FinishReason reason,
             const std::function<size_t()>& next_size) {
  Answer answer;
  while (true) {
    const std::string_view piece = text.substr(0, next_size());
    text.remove_prefix(piece.size());
    answer.add(parser.push(piece, text.empty() ? reason : FinishReason::none));
    if (text.empty()) return answer;
  }
}

/// The answer, which must be the same from the whole text and from single bytes.
Answer parse(const ChatParser& parser, std::string_view text,
             FinishReason reason = FinishReason::stop) {
  Answer whole = parse(parser, text, reason, [&] { return text.size(); });
  EXPECT_EQ(parse(parser, text, reason, [] { return 1; }), whole);
  return whole;
}

Answer parse(const Setting& setting, std::string_view text,
             FinishReason reason = FinishReason::stop) {
  return parse(prepare(setting).parser, text, reason);
}

std::string tagged(const std::string& body) { return "<tool_call>\n" + body + "\n</tool_call>"; }

const std::string kCall = R"({"name": "f", "arguments": {"x": 1}})";
const std::string kCalled = R"(f{"x": 1})";
const Setting kLlama{.tools = "llama3_json"};

const std::vector<std::string> kArguments = {
    "{}", R"({"x": [1, {"y": null}], "z": 123456789012345678901234567890.10})",
    R"({"text": "</tool_call> <tool_call>{ \" \\", "name": "g"})", "{\n  \"é\": \"😀\"\n}"};

const std::vector<std::string> kLookalikes = {
    "a < b",
    "<tool_cal>",
    "<<tool",
    "</tool_call>",
    "<tool_call> is the tag",
    tagged(""),
    tagged("[1]"),
    tagged(R"({"name": "unknown", "arguments": {}})"),
    tagged(R"({"name": 5, "arguments": {}})"),
    tagged(R"({"name": "f", "arguments": [1]})"),
    tagged(R"({"name": "f", "arguments": "no"})"),
    tagged(R"({"name": "f", "name": "g", "arguments": {}})"),
    tagged(R"({"type": "person", "name": "f", "arguments": {}})"),
    tagged("{'name': 'f', 'arguments': {}}"),
};

template <typename T>
const T& any_of(const std::vector<T>& items) {
  return items[pick(0, static_cast<int>(items.size()) - 1)];
}

size_t random_size() { return pick(0, 12); }

TEST(Hermes, CallsAmongTextComeBackAsWritten) {
  const ChatParser parser = prepare({}).parser;
  expect_property([&] {
    std::string text;
    Answer expected;
    for (int count = pick(0, 6); count > 0; --count) {
      if (pick(0, 1) == 0) {
        const std::string& lookalike = any_of(kLookalikes);
        expected.content += lookalike;
        text += lookalike;
        continue;
      }
      const std::string name = pick(0, 1) == 0 ? "f" : "g";
      const std::string& arguments = any_of(kArguments);
      text += tagged(pick(0, 1) == 0
                         ? fmt::format(R"({{"name": "{}", "arguments": {}}})", name, arguments)
                         : fmt::format(R"({{ "arguments":{} ,"name":"{}" }})", arguments, name));
      expected.calls.push_back(name + arguments);
    }
    RC_ASSERT(parse(parser, text, FinishReason::stop, random_size) == expected);
  });
}

TEST(Parsers, AnyTextGivesTheSameHoweverItIsCut) {
  const std::vector<std::string> fragments = {"<tool_call>",
                                              "</tool_call>",
                                              "<|python_tag|>",
                                              "<think>",
                                              "</think>",
                                              kCall,
                                              kCall,
                                              "<",
                                              "</",
                                              "\n",
                                              " ",
                                              "{",
                                              "}",
                                              "[",
                                              "]",
                                              "\"",
                                              "\\",
                                              ";",
                                              ",",
                                              "word",
                                              R"({"name": "f", "arguments": )"};
  std::vector<std::pair<ChatParser, bool>> parsers;
  for (const char* reasoning : {"", "qwen3", "deepseek_r1"}) {
    for (Setting setting : {Setting(), kLlama, Setting{.choice = "required"},
                            Setting{.parallel = false}, Setting{.schema = "{}"}}) {
      setting.reasoning = reasoning;
      parsers.emplace_back(prepare(setting).parser, *reasoning != 0 || !setting.choice.empty());
    }
  }
  expect_property([&] {
    std::string text;
    for (int count = pick(0, 12); count > 0; --count) text += any_of(fragments);
    const FinishReason reason = pick(0, 1) == 0 ? FinishReason::stop : FinishReason::length;
    for (const auto& [parser, drops_text] : parsers) {
      const Answer whole = parse(parser, text, reason);
      RC_ASSERT(parse(parser, text, reason, random_size) == whole);
      if (whole.calls.empty() && !drops_text) RC_ASSERT(whole.content == text);
    }
  });
}

TEST(Hermes, ACallThatIsCutOffIsTextUntilItsArgumentsBegin) {
  const ChatParser parser = prepare({}).parser;
  const std::string call = tagged(kCall);
  const size_t begin = call.find(R"({"x")");
  for (size_t size = 1; size < call.size(); ++size) {
    const std::string part = "\n" + call.substr(0, size);
    const Answer expected = size <= begin
                                ? Answer{part, {kCalled}}
                                : Answer{"", {kCalled, kCalled.substr(0, 1 + size - begin)}};
    EXPECT_EQ(parse(parser, call + part, FinishReason::length), expected);
  }
}

TEST(Hermes, ACallThatBreaksKeepsWhatWasWritten) {
  for (const std::string arguments : {R"({"x": })", R"({"x": [1)"}) {
    ChatParser parser = prepare({}).parser;
    Answer answer;
    answer.add(parser.push(R"(<tool_call>{"name": "f", "arguments": )" + arguments + "</tool_call>",
                           FinishReason::stop));
    EXPECT_EQ(answer, (Answer{"", {"f" + arguments}}));
    EXPECT_FALSE(parser.called());
  }
  EXPECT_EQ(parse(Setting(), "<tool_call>" + kCall + " and more"),
            (Answer{" and more", {kCalled}}));
  EXPECT_EQ(parse(Setting(), "<tool_call>" + kCall + tagged(kCall)),
            (Answer{"", {kCalled, kCalled}}));
}

TEST(Hermes, HabitsOfRealModels) {
  const Answer one{"", {kCalled}};
  EXPECT_EQ(parse(Setting(), "<tool_call>" + kCall + "\n"), one);
  EXPECT_EQ(parse(Setting(), tagged(R"({"name": "f", "arguments": "{\"x\": 1}"})")), one);
  EXPECT_EQ(parse(Setting(), tagged(kCall.substr(0, kCall.size() - 1))), one);
  EXPECT_EQ(parse(Setting(), tagged("{\"name\": \"f\", \"arguments\": {\"x\": \"a\nb\"}}")),
            (Answer{"", {R"(f{"x": "a\nb"})"}}));
  EXPECT_EQ(parse(Setting(), tagged(R"({"name": "g"})")), (Answer{"", {"g{}"}}));
  EXPECT_EQ(parse(Setting(), "\n" + tagged(kCall) + "\n" + tagged(kCall) + "\n"),
            (Answer{"", {kCalled, kCalled}}));
  EXPECT_EQ(parse(Setting(), "First:\n" + tagged(kCall) + "\nDone."),
            (Answer{"First:\n\nDone.", {kCalled}}));
  EXPECT_EQ(parse(Setting(), kCall), Answer{kCall});
}

TEST(Hermes, TheChoiceLimitsWhatIsACall) {
  const std::string call = tagged(kCall);
  EXPECT_EQ(parse(Setting{.choice = "none"}, call), Answer{call});
  EXPECT_EQ(parse(Setting{.parallel = false}, call + call), (Answer{call, {kCalled}}));
}

TEST(Llama, CallsStartTheAnswerOrFollowTheTag) {
  const std::string call = R"({"type": "function", "name": "f", "parameters": {"x": 1}})";
  EXPECT_EQ(parse(kLlama, call), (Answer{"", {kCalled}}));
  EXPECT_EQ(parse(kLlama, "<|python_tag|>" + call + "; " + kCall),
            (Answer{"", {kCalled, kCalled}}));
  EXPECT_EQ(parse(kLlama, "Wait.<|python_tag|>" + call), (Answer{"Wait.", {kCalled}}));
  for (const std::string& text :
       {"Write " + call, call.substr(0, call.rfind('{')), std::string(R"({"name": "f"})"),
        std::string("<|python_tag|>print({})"), std::string(" ; ")}) {
    EXPECT_EQ(parse(kLlama, text), Answer{text});
  }
}

TEST(Llama, OtherJsonIsNotHeldBack) {
  EXPECT_EQ(prepare(kLlama).parser.push(R"({"age": 3)").content, R"({"age": 3)");
}

TEST(Required, ArgumentsGoOutAsTheyCome) {
  ChatParser parser = prepare({.choice = "required"}).parser;
  Answer answer;
  answer.add(parser.push(R"(<tool_call>{"name": "f", "arguments": {"x)"));
  EXPECT_EQ(answer, (Answer{"", {R"(f{"x)"}}));
  EXPECT_FALSE(parser.called());
  answer.add(parser.push(R"(": 1} }</tool_call>)" + tagged(R"({"name": "g", "arguments": {}})"),
                         FinishReason::stop));
  EXPECT_EQ(answer, (Answer{"", {kCalled, "g{}"}}));
  EXPECT_TRUE(parser.called());
}

TEST(Required, ContentNeverHasPartOfACall) {
  const ChatParser parser = prepare({.choice = "required"}).parser;
  const std::string calls = fmt::format("{0}\n{0}", tagged(kCall));
  for (size_t size = 0; size <= calls.size(); ++size) {
    EXPECT_EQ(parse(parser, calls.substr(0, size), FinishReason::length).content, "") << size;
  }
}

TEST(Reasoning, StartsWhereTheParserAndThePromptSay) {
  const Setting qwen{.reasoning = "qwen3"};
  const Setting opened{.reasoning = "qwen3", .prompt_tail = "<think>\n"};
  const Setting closed{.reasoning = "deepseek_r1", .prompt_tail = "<think>\n\n</think>\n\n"};
  const Answer apart{.content = "b</think>", .reasoning = "a<"};
  EXPECT_EQ(parse(qwen, "\n<think>a<</think>b</think>"), apart);
  EXPECT_EQ(parse(opened, "a<</think>b</think>"), apart);
  EXPECT_EQ(parse(Setting{.reasoning = "deepseek_r1"}, "a<</think>b</think>"), apart);
  EXPECT_EQ(parse(opened, "</think>b"), Answer{"b"});
  EXPECT_EQ(parse(qwen, "Say <think>a</think>"), Answer{"Say <think>a</think>"});
  EXPECT_EQ(parse(qwen, " <thin"), Answer{" <thin"});
  EXPECT_EQ(parse(closed, "a</think>"), Answer{"a</think>"});
  EXPECT_EQ(parse(qwen, "<think>a</thi", FinishReason::length), Answer{.reasoning = "a</thi"});
  EXPECT_EQ(parse(opened, tagged(kCall) + "</think>\n\n" + tagged(kCall)),
            (Answer{"", {kCalled}, tagged(kCall)}));
}

TEST(Reasoning, TheLineBreaksAfterItAreNotContent) {
  const Setting qwen{.reasoning = "qwen3"};
  EXPECT_EQ(parse(qwen, "<think>a</think>\n\n  Yes\n"), (Answer{"  Yes\n", {}, "a"}));
  EXPECT_EQ(parse(qwen, "\n\nYes"), Answer{"\n\nYes"});
}

TEST(Reasoning, ACallCountsIfTheAnswerEndsWithinIt) {
  const Setting qwen{.reasoning = "qwen3"};
  const std::string call = tagged(kCall);
  EXPECT_EQ(parse(qwen, "<think>a" + call + "\n" + call), (Answer{"", {kCalled, kCalled}, "a"}));
  EXPECT_EQ(parse(qwen, "<think>a" + call + "b"), (Answer{"", {kCalled}, "ab"}));
  EXPECT_EQ(parse(qwen, "<think>a" + call + "b</think>c"), (Answer{"c", {}, "a" + call + "b"}));
  // The model had not finished thinking it over.
  EXPECT_EQ(parse(qwen, "<think>a" + call + "b", FinishReason::length),
            (Answer{"", {}, "a" + call + "b"}));
  for (const std::string& text : kLookalikes) {
    EXPECT_EQ(parse(qwen, "<think>a" + text), (Answer{"", {}, "a" + text}));
  }
}

TEST(Reasoning, AConstraintWaitsOnlyForAModelThatThinks) {
  const auto start = [](const char* tail) {
    const StructuredOutputs form =
        prepare({.reasoning = "deepseek_r1", .choice = "required", .prompt_tail = tail})
            .request.sampling.structured_outputs;
    return form.reasoning.empty() ? ReasoningStart::answering : form.reasoning_start;
  };
  EXPECT_EQ(start("<think>\n"), ReasoningStart::thinking);
  EXPECT_EQ(start("</think>\n\n"), ReasoningStart::answering);
  EXPECT_EQ(start(""), ReasoningStart::answering);
}

// Were held text searched or copied again for each byte, these would outlast the time limit.
TEST(Parsers, WorkGrowsInStepWithTheText) {
  const ChatParser parser = prepare({.reasoning = "qwen3"}).parser;
  const std::vector<std::pair<std::string, std::string>> shapes = {
      {"", " "},
      {"", "<tool_call>"},
      {"<tool_call>", "\n"},
      {R"(<tool_call>{"name": ")", "<tool_call>{"},
      {R"(<tool_call>{"arguments": {"x": )", "["}};
  for (const auto& [start, unit] : shapes) {
    std::string text = start;
    while (text.size() < size_t{1} << 20) text += unit;
    EXPECT_TRUE(parse(parser, text, FinishReason::length, [] { return 1; }) == Answer{text});
  }
}

}  // namespace
}  // namespace lockstep
