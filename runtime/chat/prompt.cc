#include "runtime/chat/prompt.h"

#include <algorithm>
#include <charconv>
#include <exception>
#include <optional>
#include <set>
#include <utility>

#include "core/fail.h"
#include "core/fields.h"
#include "core/text/control_tokens.h"
#include "runtime/calls/pattern.h"
#include "runtime/chat/fitting.h"
#include "runtime/chat/messages.h"

namespace lockstep::chat {
namespace {

/// A label is this and a number. Digits come through whatever a template does to a text.
constexpr std::string_view kLabel = "9081726354";
constexpr size_t kLabelDigits = 7;
/// Each repair may bring another loss to light, but a conversation must not cost renders without
/// end.
constexpr int kMaxAttempts = 8;

class Writer {
 public:
  Writer(const PromptSettings& settings, Conversation conversation)
      : settings_(settings), given_(std::move(conversation)) {}

  Prompt write() {
    Prompt prompt{.text = render_whole()};
    const bool add_special_tokens = settings_.request.add_special_tokens;
    prompt.tokens =
        settings_.controls
            ? settings_.controls->encode(prompt.text, render_masked(), add_special_tokens)
            : settings_.tokenizer.encode(prompt.text, add_special_tokens);
    return prompt;
  }

 private:
  std::string render(Json messages) const {
    const Tools& tools = settings_.tools;
    const TemplateTraits& traits = settings_.traits;
    Json variables = given_.variables;
    std::string instructions;
    if (!traits.shows_tools && tools.choice() != Tools::Choice::none) {
      instructions = tools.instructions(traits.written_calls(), given_.tools);
    } else if (!given_.tools.empty()) {
      variables["tools"] = fit_tools(given_.tools, repairs_);
    }
    const Chat& asked = settings_.request.chat;
    const Chat chat{
        .messages_json = to_text(fit_messages(std::move(messages), traits, repairs_, instructions)),
        .variables_json = variables.empty() ? "" : to_text(variables),
        .add_generation_prompt = asked.add_generation_prompt,
        .continue_final_message = asked.continue_final_message};
    check_value_count(chat.messages_json, "messages");  // Arguments in strings have been opened.
    try {
      return settings_.tokenizer.render_chat(chat);
    } catch (const Error& error) {
      if (!error.param().empty()) throw;
      throw Error(error.code(), error.what(), "messages");
    }
  }

  /// Repairs the conversation until the template takes all of it. If nothing helps, the first
  /// fault is the one that the caller can act on.
  std::string render_whole() {
    std::exception_ptr first_fault;
    for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
      const Repairs before = repairs_;
      try {
        std::string text = render(given_.messages);
        const std::set<size_t> lost = find_lost(text);
        if (lost.empty()) return text;
        repair_losses(lost);
        if (repairs_ == before || !first_fault) first_fault = loss_of(*lost.begin());
      } catch (const Error&) {
        if (!first_fault) first_fault = std::current_exception();
        repair_refusal();
      }
      if (repairs_ == before) break;
    }
    std::rethrow_exception(first_fault);
  }

  std::exception_ptr loss_of(size_t place) const {
    return std::make_exception_ptr(Error(
        ErrorCode::invalid_argument,
        fmt::format("the model's chat template leaves out messages[{}], whose role is {}; give it "
                    "a role and a place that the template takes, or use --chat-template",
                    place, describe(given_.messages[place]["role"])),
        fmt::format("messages[{}].role", place)));
  }

  /// The messages whose text is not in the prompt. A template may rightly trim or escape a text,
  /// and a short one may be there by chance, so the chat is rendered with a label for each.
  std::set<size_t> find_lost(const std::string& prompt) const {
    Json labelled = given_.messages;
    std::vector<std::pair<size_t, std::string>> texts;  // By label: its message, and its text.
    const auto next_label = [&] {
      return fmt::format("{}{:0{}}", kLabel, texts.size(), kLabelDigits);
    };
    for (size_t place = 0; place < labelled.size(); ++place) {
      for (Json& part : labelled[place]["content"]) {
        auto& text = part.get_ref<std::string&>();
        if (std::ranges::all_of(text, is_space)) continue;
        std::string label = next_label();
        texts.emplace_back(place, std::exchange(text, std::move(label)));
      }
      // Some templates show a message's text in place of its calls.
      if (texts.empty() || texts.back().first != place || !labelled[place].contains("tool_calls")) {
        continue;
      }
      for (Json& call : labelled[place]["tool_calls"]) {
        call["function"]["arguments"] = {{"label", next_label()}};
        texts.emplace_back(place, call["function"]["name"].get<std::string>());
      }
    }
    std::vector<bool> found(texts.size());
    try {
      const std::string sample = render(std::move(labelled));
      for (size_t at = 0; (at = sample.find(kLabel, at)) != std::string::npos;) {
        at += kLabel.size();
        const std::string_view digits = std::string_view(sample).substr(at, kLabelDigits);
        size_t label = found.size();
        std::from_chars(digits.data(), digits.data() + digits.size(), label);
        if (label < found.size()) found[label] = true;
      }
    } catch (const Error&) {  // It takes only certain texts.
      for (size_t label = 0; label < texts.size(); ++label) {
        found[label] = prompt.find(texts[label].second) != std::string::npos;
      }
    }
    std::set<size_t> lost;
    for (size_t label = 0; label < texts.size(); ++label) {
      if (!found[label]) lost.insert(texts[label].first);
    }
    return lost;
  }

  bool merge_systems() {
    const Json& messages = given_.messages;
    if (messages.size() < 2 || !is_system(messages[0]) || !is_system(messages[1])) return false;
    return !std::exchange(repairs_.merge_systems, true);
  }

  void repair_losses(const std::set<size_t>& lost) {
    const Json& messages = given_.messages;
    const auto has_parts = [&](size_t place) { return messages[place]["content"].is_array(); };
    if (std::ranges::any_of(lost, has_parts) && !std::exchange(repairs_.join_parts, true)) return;
    if (merge_systems()) return;
    for (const size_t place : lost) {
      const Json& message = messages[place];
      if (is_system(message)) {
        repairs_.to_user.insert(place);
      } else if (message.contains("tool_calls")) {
        if (!repairs_.before_calls.insert(place).second) repairs_.calls_as_text = true;
      } else if (message["role"] == "tool") {
        repairs_.calls_as_text = true;
      }
    }
  }

  bool has_user_after_result() const {
    const auto is_such = [](const Json& first, const Json& second) {
      return first["role"] == "tool" && second["role"] == "user";
    };
    const Json& messages = given_.messages;
    return std::adjacent_find(messages.begin(), messages.end(), is_such) != messages.end();
  }

  void repair_refusal() {
    if (!given_.tools.empty() && !std::exchange(repairs_.complete_tools, true)) return;
    if (merge_systems()) return;
    // A template may insist that the roles alternate.
    if (has_user_after_result() && !std::exchange(repairs_.users_to_results, true)) return;
    if (!repairs_.before_calls.empty()) repairs_.calls_as_text = true;
  }

  /// Nothing if there is nothing to mask. It leaves the conversation masked.
  std::optional<std::string> render_masked() {
    text::ControlTokens::Masker masker(*settings_.controls);
    masker.mask_messages(given_.messages);
    masker.mask(given_.tools);
    masker.mask_variables(given_.variables);
    if (!masker.changed_any()) return std::nullopt;
    return render(std::move(given_.messages));
  }

  const PromptSettings& settings_;
  Conversation given_;
  Repairs repairs_;
};

}  // namespace

Prompt write_prompt(const PromptSettings& settings, Conversation conversation) {
  return Writer(settings, std::move(conversation)).write();
}

}  // namespace lockstep::chat
