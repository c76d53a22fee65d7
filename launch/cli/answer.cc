#include "launch/cli/answer.h"

#include <nlohmann/json.hpp>

#include "core/channel.h"
#include "core/fail.h"
#include "core/json.h"

namespace lockstep::cli {

void stream_answer(Engine& engine, Request request, const std::function<void(const Output&)>& take,
                   const std::function<bool()>& interrupted) {
  const auto outputs = std::make_shared<Channel<Output>>();
  request.on_output = [outputs](Output output) { outputs->send(std::move(output)); };
  const std::vector<LoraInfo> loras = engine.loras();
  if (loras.size() > 1)
    reject("--lora-modules has {} adapters, but this command uses one; give only that",
           loras.size());
  if (!loras.empty()) request.lora.name = loras.front().name;
  const RequestId id = engine.submit(std::move(request));
  for (bool cancelled = false;;) {
    const std::optional<Output> output = outputs->receive(std::chrono::milliseconds(50));
    if (!cancelled && interrupted && interrupted()) {
      engine.cancel(id);
      cancelled = true;
    }
    if (!output) continue;
    if (output->finish_reason == FinishReason::error) fail("{}", output->error);
    take(*output);
    if (output->last) return;
  }
}

Conversation::Conversation(const Engine& engine, const ChatOptions& options)
    : format_(engine.tokenizer()), options_(options) {
  if (!engine.tokenizer()->has_chat_template()) {
    reject(
        "{} has no chat template; give one with --chat-template FILE, or use `generate` without "
        "--chat",
        engine.info().name);
  }
  if (!options.template_variables.empty() &&
      !parse_json(options.template_variables, "--chat-template-kwargs").is_object()) {
    reject("--chat-template-kwargs is {}, but must be a JSON object", options.template_variables);
  }
}

std::vector<TokenId> Conversation::ask(const std::string& question) const {
  Json messages = Json::array();
  const auto add = [&](const char* role, const std::string& content) {
    messages.push_back({{"role", role}, {"content", content}});
  };
  if (options_.system_prompt) add("system", *options_.system_prompt);
  for (const auto& [asked, answered] : turns_) {
    add("user", asked);
    add("assistant", answered);
  }
  add("user", question);
  const Chat chat{.messages_json = to_text(messages),
                  .variables_json = options_.template_variables};
  return format_.prepare({.chat = chat}, {}).request.prompt;
}

void Conversation::add_turn(std::string question, std::string answer) {
  turns_.emplace_back(std::move(question), std::move(answer));
}

}  // namespace lockstep::cli
