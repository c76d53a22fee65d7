// Parts: a request body, then what a model might answer.

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/text/load_tokenizer.h"
#include "core/text/utf8.h"
#include "launch/dialects/routes.h"
#include "launch/openai/queries.h"
#include "tests/fuzz/fuzz.h"

namespace lockstep::fuzz {
namespace {

constexpr std::string_view kTokenizer = R"({"model": {"type": "BPE", "unk_token": "?",
  "vocab": {"?": 0, "a": 1, "é": 2}, "merges": []}})";
/// One that ignores tools, and one that takes a single call at a time.
constexpr std::string_view kPlainTemplate =
    "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}";
constexpr std::string_view kToolTemplate = R"({{ tools | tojson }}<|start_header_id|>
  {%- for m in messages %}{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}
  {%- endfor %}{{ '<think>' if think }})";

openai::Model model_with(std::string_view chat_template, const ChatParsers& parsers) {
  const Folder folder;
  folder.put("tokenizer.json", kTokenizer);
  folder.put("chat_template.jinja", chat_template);
  openai::Model model{.info = {.name = "m", .vocab_size = 3, .max_model_len = 100},
                      .tokenizer = load_tokenizer(folder.path()).tokenizer};
  model.chat.emplace(model.tokenizer, parsers);
  model.room_to_answer = [](size_t tokens) { return 100 - static_cast<int>(tokens); };
  return model;
}

void require_json(const std::string& text) {
  require(Json::accept(text), "every reply, and every schema for the engine, is JSON");
}

/// Its content, its reasoning, and each call's name and arguments.
std::vector<std::string> take_apart(ChatParser parser, std::string_view text, size_t step) {
  std::vector<std::string> said(2);
  do {
    const std::string_view piece = text.substr(0, step);
    text.remove_prefix(piece.size());
    const ChatDelta delta =
        parser.push(piece, text.empty() ? FinishReason::stop : FinishReason::none);
    said[0] += delta.content;
    said[1] += delta.reasoning;
    for (const ToolCall& call : delta.tool_calls) {
      said.resize(3 + call.index);
      said.back() += call.name + call.arguments;
    }
  } while (!text.empty());
  return said;
}

void answer(const openai::Model& model, openai::Reader& reader, const std::string& text) {
  const openai::ParsedRequest request = reader.parse(model);
  const std::string& schema = request.sampling.structured_outputs.json;
  if (!schema.empty()) require_json(schema);
  require(take_apart(request.parser, text, 1) == take_apart(request.parser, text, text.size()),
          "a stream joins to the whole answer");

  // The engine would refuse these, so no reply is ever written for them.
  const SamplingParams& sampling = request.sampling;
  if (request.prompts.front().tokens.empty() || sampling.logprobs.value_or(0) < 0) return;
  openai::Delivery delivery;
  delivery.output = {.tokens = {1}, .text = text, .finish_reason = FinishReason::stop};
  if (sampling.logprobs) delivery.output.logprobs.push_back({.chosen = {.token = 1}});
  const auto writer = reader.writer(model, request, "id");
  if (!request.stream) return require_json(writer->whole({&delivery, 1}, 0));
  std::string events = writer->events(delivery);
  std::istringstream lines(events += writer->last_events());
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("data: ") && line != "data: [DONE]") require_json(line.substr(6));
  }
}

void run(Parts parts) {
  static const std::vector<openai::Model> models = {
      model_with(kPlainTemplate, {}), model_with(kToolTemplate, {.reasoning_parser = "qwen3"})};
  const std::string_view body = parts.next();
  const std::string text = utf8::repaired(parts.next());
  Json json;
  if (!accepts([&] { json = parse_request_body(body); })) return;
  for (const openai::Model& model : models) {
    for (const char* path :
         {"/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"}) {
      accepts([&] { answer(model, *dialects::dialect_at(path)->reader(Fields(json)), text); });
    }
  }
  accepts([&] { require_json(openai::tokenize(models.front(), body)); });
  accepts([&] { require_json(openai::detokenize(models.front(), body)); });
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::run({data, size});
  return 0;
}
