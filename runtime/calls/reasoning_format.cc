#include "runtime/calls/reasoning_format.h"

namespace lockstep::chat {
namespace {

using enum ReasoningFormat::Place;

std::vector<ReasoningFormat::Move> between(std::string_view open, std::string_view close) {
  return {{start, open, reasoning}, {reasoning, close, gap}, {gap, "\n", gap}};
}

/// Where a template has the signs of several, the first is taken.
std::vector<ReasoningFormat> all_formats() {
  return {
      {.names = {"openai_gptoss"},
       .signs = {"<|channel|>analysis", "<|channel|>final"},
       .moves = {{start, "<|channel|>analysis<|message|>", reasoning},
                 {reasoning, "<|end|>", gap},
                 {gap, "<|start|>assistant", start},
                 {start, "<|channel|>final<|message|>", answer},
                 {start, "<|channel|>final <|constrain|>json<|message|>", answer},
                 {start, "<|channel|>final <|constrain|>JSON<|message|>", answer},
                 {start, "<|channel|>commentary<|message|>", answer},
                 {answer, "<|end|><|start|>assistant", start},
                 {answer, "<|end|>", end},
                 {answer, "<|return|>", end}},
       .framed = true},
      {.names = {"gemma4"},
       .signs = {"<|channel>"},
       .moves = between("<|channel>thought\n", "<channel|>")},
      {.names = {"mistral"}, .signs = {"[THINK]"}, .moves = between("[THINK]", "[/THINK]")},
      {.names = {"granite"},
       .signs = {"Here is my thought process:", "<response></response>"},
       .moves = {{start, "Here is my thought process:", reasoning},
                 {reasoning, "Here is my response:", gap},
                 {start, "Here's my thought process:", reasoning},
                 {reasoning, "Here's my response:", gap},
                 {start, "<think>", reasoning},
                 {reasoning, "</think>", gap},
                 {gap, "\n", gap},
                 {gap, " ", gap},
                 {gap, "<response>", answer},
                 {answer, "</response>", end}}},
      {.names = {"seed_oss"},
       .signs = {"<seed:think>"},
       .moves = between("<seed:think>", "</seed:think>")},
      {.names = {"qwen3", "nemotron_v3", "glm45", "glm47", "kimi_k2", "deepseek_v3", "deepseek_v4",
                 "step3p5", "ling3", "mimo", "poolside_v1", "olmo3"},
       .signs = {"<think>", "</think>"},
       .moves = between("<think>", "</think>")},
      {.names = {"deepseek_r1", "minimax_m2", "step5"},
       .moves = between("<think>", "</think>"),
       .usual_start = ReasoningStart::thinking},
  };
}

}  // namespace

std::vector<std::string_view> ReasoningFormat::markers() const {
  std::vector<std::string_view> texts;
  texts.reserve(moves.size());
  for (const Move& move : moves) texts.push_back(move.marker);
  return texts;
}

std::span<const ReasoningFormat> reasoning_formats() {
  static const std::vector<ReasoningFormat> formats = all_formats();
  return formats;
}

}  // namespace lockstep::chat
