// Runs grammars for the Python tests, with no model: grammar_driver FOLDER VOCAB_SIZE.
// Each line of input is a constraint with what to do, and each line of output is the result.

#include <lockstep/error.h>

#include <bit>
#include <ctime>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "core/json.h"
#include "core/text/load_tokenizer.h"
#include "runtime/grammar/grammar.h"

namespace lockstep {
namespace {

using Tokens = std::vector<TokenId>;

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

class Driver {
 public:
  Driver(const char* folder, int vocab_size)
      : loaded_(load_tokenizer(folder)),
        end_{loaded_.end_token.value()},
        vocab_size_(vocab_size),
        compiler_(loaded_.tokenizer, vocab_size),
        mask_((vocab_size + 31) / 32) {
    for (TokenId token = 0; token < vocab_size; ++token) {
      const std::string bytes = loaded_.tokenizer->token_bytes(token);
      if (bytes.size() == 1) single_bytes_.push_back(token);
      if (bytes.find_first_of("\"]},") != std::string::npos) closers_.push_back(token);
    }
  }

  Json run(const Json& job) {
    const auto text = [&](const char* key) { return job.value(key, std::string()); };
    StructuredOutputs form{text("json"), job.contains("json_object"), text("regex")};
    form.choice = job.value("choice", form.choice);
    form.grammar = text("grammar");
    form.after = text("after");
    form.calls = text("calls");
    form.reasoning = text("reasoning");
    if (job.contains("thinking")) form.reasoning_start = ReasoningStart::thinking;
    begins_text_ = job.contains("begins_text");
    random_.seed(1);

    Json result;
    const double start = cpu_seconds();
    std::vector<std::shared_ptr<const Grammar>> others(job.value("threads", 0));
    {
      std::vector<std::jthread> threads;
      threads.reserve(others.size());
      for (auto& other : others) threads.emplace_back([&] { other = compiler_.compile(form); });
    }
    std::shared_ptr<const Grammar> grammar = compiler_.compile(form);
    result["compile_seconds"] = cpu_seconds() - start;
    result["shared"] = std::ranges::count(others, grammar) == std::ssize(others);
    if (job.contains("remember")) remembered_ = grammar;
    result["remembered"] = grammar == remembered_;
    grammar_ = grammar.get();

    for (int i = 0; i < job.value("walks", 0); ++i) {
      result["walks"].push_back(walk(job.value("steps", 400), i < job.value("audits", 0)));
    }
    for (const Json& tokens : job.value("tokens", Json::array())) {
      result["accepted"].push_back(accepts(tokens.get<Tokens>()));
    }
    return result;
  }

 private:
  bool allowed(TokenId token) const { return mask_[token / 32] >> token % 32 & 1; }

  bool accepts(const Tokens& tokens) {
    const auto matcher = grammar_->start(end_, begins_text_);
    for (const TokenId token : tokens) {
      matcher->fill_mask(mask_);
      if (!allowed(token) || !matcher->accept(token)) return false;
    }
    return matcher->complete();
  }

  // Holds the mask against the parser: every token that it bars, and a sample of the rest.
  void audit(Matcher& matcher, const Tokens& so_far) {
    for (TokenId token = 0; token < vocab_size_; ++token) {
      if (!allowed(token) && matcher.accept(token)) {
        throw std::logic_error("the mask lacks token " + std::to_string(token));
      }
    }
    for (int i = 0; i < 4; ++i) {
      const auto again = grammar_->start(end_, begins_text_);
      for (const TokenId token : so_far) again->accept(token);
      if (const TokenId token = pick(); token >= 0 && !again->accept(token)) {
        throw std::logic_error("the mask wrongly has token " + std::to_string(token));
      }
    }
  }

  // Any allowed token, with better odds for those that lead to an end. -1 if there is none.
  TokenId pick() {
    const unsigned kind = random_() % 8;
    Tokens choices;
    for (const TokenId token : kind == 0 ? end_ : kind < 3 ? closers_ : single_bytes_) {
      if (kind < 5 && allowed(token)) choices.push_back(token);
    }
    if (!choices.empty()) return choices[random_() % choices.size()];
    int count = 0;
    for (const uint32_t word : mask_) count += std::popcount(word);
    if (count == 0) return -1;
    int skip = static_cast<int>(random_() % count);
    TokenId token = 0;
    for (; std::popcount(mask_[token / 32]) <= skip; token += 32) {
      skip -= std::popcount(mask_[token / 32]);
    }
    while (!allowed(token) || skip-- > 0) ++token;
    return token;
  }

  Json walk(int steps, bool audits) {
    const auto matcher = grammar_->start(end_, begins_text_);
    Tokens tokens;
    std::vector<double> seconds;
    std::string ending = "length";
    while (std::ssize(tokens) < steps && ending == "length") {
      const double start = cpu_seconds();
      matcher->fill_mask(mask_);
      seconds.push_back(cpu_seconds() - start);
      if (audits) audit(*matcher, tokens);
      const TokenId token = pick();
      if (token < 0 || !matcher->accept(token)) {
        ending = "stuck";
      } else if (token == end_[0]) {
        ending = "stop";
      } else {
        tokens.push_back(token);
      }
    }
    return {{"ending", ending}, {"tokens", tokens}, {"mask_seconds", seconds}};
  }

  LoadedTokenizer loaded_;
  Tokens end_;
  int vocab_size_;
  GrammarCompiler compiler_;
  std::vector<uint32_t> mask_;
  Tokens single_bytes_;
  Tokens closers_;
  std::mt19937 random_;
  bool begins_text_ = false;
  const Grammar* grammar_ = nullptr;
  std::shared_ptr<const Grammar> remembered_;
};

}  // namespace
}  // namespace lockstep

int main(int /*count*/, char** arguments) try {
  using namespace lockstep;
  Driver driver(arguments[1], std::stoi(arguments[2]));
  for (std::string line; std::getline(std::cin, line);) {
    Json result;
    try {
      result = driver.run(parse_json(line, "the job"));
    } catch (const Error& error) {
      result = {{"error", error.what()}, {"param", error.param()}};
    }
    std::cout << to_text(result) << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
