// Parts: a chat template, the messages, then further variables.

#include "core/text/chat_template.h"
#include "core/text/utf8.h"
#include "tests/fuzz/fuzz.h"

namespace lockstep::fuzz {
namespace {

/// Far below the real limit, so that endless loops leave time for other inputs.
constexpr size_t kSteps = 20'000;

constexpr std::string_view kMessages = R"([
  {"role": "system", "content": " Be brief.\n"},
  {"role": "user", "content": "Café 한글 🙂?"},
  {"role": "assistant", "content": "<think>hm</think>Yes",
   "tool_calls": [{"id": "a1", "function": {"name": "f", "arguments": {"x": [1, 2.5, null]}}}]}])";

bool is_utf8(std::string_view text) { return utf8::repaired(text) == text; }

void run(Parts parts) {
  const std::string source(parts.next());
  if (!is_utf8(source)) return;  // Such a file is refused when it is read.
  const text::ChatTemplates templates({{"default", source}},
                                      {{"bos_token", "<s>"}, {"eos_token", "</s>"}});
  const std::string_view messages = parts.next();
  Chat chat{.messages_json = std::string(messages.empty() ? kMessages : messages),
            .variables_json = std::string(parts.next())};
  chat.continue_final_message = source.size() % 8 == 0;
  chat.add_generation_prompt = !chat.continue_final_message;
  accepts([&] { require(is_utf8(templates.render(chat, kSteps)), "a prompt is UTF-8"); });
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::run({data, size});
  return 0;
}
