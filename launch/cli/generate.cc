#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/fail.h"
#include "core/json.h"
#include "launch/cli/answer.h"
#include "launch/cli/commands.h"
#include "launch/openai/logprob.h"

namespace lockstep::cli {
namespace {

std::string read_prompt(const GenerateOptions& options) {
  if (options.prompt) return *options.prompt;
  if (options.prompt_file.empty()) reject("give the prompt, with --prompt TEXT or --prompt-file");
  return read_text_file(options.prompt_file == "-" ? "/dev/stdin" : options.prompt_file);
}

std::vector<TokenId> parse_token_ids(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c == ',' || c == '[' || c == ']'; }, ' ');
  std::istringstream words(text);
  std::vector<TokenId> tokens;
  for (std::string word; words >> word;) {
    const char* end = word.data() + word.size();
    const auto [stop, error] = std::from_chars(word.data(), end, tokens.emplace_back());
    if (error != std::errc() || stop != end) {
      reject("with --skip-tokenizer-init the prompt is token ids, such as 1,2,3, but it has '{}'",
             word);
    }
  }
  return tokens;
}

std::vector<TokenId> encode(const Engine& engine, const GenerateOptions& options,
                            const std::string& prompt) {
  if (options.chat) return Conversation(engine, options).ask(prompt);
  if (!engine.tokenizer()) return parse_token_ids(prompt);
  return engine.tokenizer()->encode(prompt, /*add_special_tokens=*/true);
}

/// Prints the choices in order: the first as it comes, and each other once those before it end.
class Printer {
 public:
  Printer(const Engine& engine, const SamplingParams& sampling)
      : tokenizer_(engine.tokenizer()), as_json_(sampling.logprobs.has_value()) {}

  void take(const Output& output) {
    Choice& choice = choices_[output.choice];
    choice.unprinted += render(output, choice.tokens);
    choice.tokens += output.tokens.size();
    choice.ended = output.finish_reason != FinishReason::none;
    if (choice.ended && !as_json_) choice.unprinted += '\n';
    while (choices_.contains(current_)) {
      print(std::exchange(choices_[current_].unprinted, {}));
      if (!choices_[current_].ended) break;
      ++current_;
    }
  }

 private:
  struct Choice {
    std::string unprinted;
    size_t tokens = 0;
    bool ended = false;
  };

  std::string render(const Output& output, size_t tokens_before) const {
    std::string text;
    if (as_json_) {
      for (const PositionLogprobs& position : output.prompt_logprobs) {
        if (output.choice == 0) text += json_line(nullptr, position);
      }
      for (const PositionLogprobs& position : output.logprobs) {
        text += json_line(output.choice, position);
      }
    } else if (tokenizer_) {
      text = output.text;
    } else {
      for (const TokenId token : output.tokens) {
        text += fmt::format("{}{}", tokens_before++ == 0 ? "" : " ", token);
      }
    }
    return text;
  }

  Json describe(const TokenLogprob& entry) const {
    return {{"token_id", entry.token},
            {"token", tokenizer_ ? Json(tokenizer_->token_bytes(entry.token)) : Json()},
            {"logprob", openai::finite(entry.logprob)}};
  }

  std::string json_line(const Json& choice, const PositionLogprobs& position) const {
    Json line = describe(position.chosen);
    line["choice"] = choice;
    Json& top = line["top_logprobs"] = Json::array();
    for (const TokenLogprob& entry : position.top) top.push_back(describe(entry));
    return to_text(line) + "\n";
  }

  std::shared_ptr<const Tokenizer> tokenizer_;
  bool as_json_;
  std::map<int, Choice> choices_;
  int current_ = 0;
};

void complete(Engine& engine, const GenerateOptions& options, const std::string& prompt,
              const Logger& log) {
  Request request{.prompt = encode(engine, options, prompt),
                  .sampling = options.sampling.over(engine.info().default_sampling)};
  SamplingParams& sampling = request.sampling;
  if (sampling.prompt_logprobs && !sampling.logprobs) sampling.logprobs = sampling.prompt_logprobs;

  const int room = engine.room_to_answer(request.prompt.size());
  const int usual = std::max(GenerateOptions::kDefaultMaxTokens, sampling.min_tokens);
  const bool limited_by_us = !sampling.max_tokens && usual < room;
  if (limited_by_us) sampling.max_tokens = usual;

  Printer printer(engine, sampling);
  bool cut_off = false;
  stream_answer(engine, std::move(request), [&](const Output& output) {
    printer.take(output);
    cut_off |= output.finish_reason == FinishReason::length;
  });
  if (cut_off && limited_by_us) log.info("stopped after {} tokens; --max-tokens gives more", usual);
}

}  // namespace

void generate(Session& session, const EngineOptions& engine, const GenerateOptions& options) {
  std::string prompt;
  session.run(engine,
              {.prepare = [&] { prompt = read_prompt(options); },
               .work = [&](Engine& loaded) { complete(loaded, options, prompt, session.log()); }});
}

}  // namespace lockstep::cli
