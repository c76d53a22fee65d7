#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "core/text/utf8.h"
#include "runtime/calls/markers.h"
#include "runtime/grammar/answers/answer_rules.h"
#include "runtime/grammar/ebnf/ebnf_rules.h"
#include "runtime/grammar/gate.h"
#include "runtime/grammar/grammar.h"
#include "runtime/grammar/masks/marker.h"
#include "runtime/grammar/masks/matcher.h"
#include "runtime/grammar/masks/time_limit.h"
#include "runtime/grammar/regex/regex.h"
#include "runtime/grammar/regex/spelling.h"
#include "runtime/grammar/schema/json_rules.h"
#include "runtime/grammar/schema/loosening.h"

namespace lockstep {
namespace {

using grammar::Budget;
using grammar::Gate;
using grammar::refuse;

constexpr size_t max_source_bytes = size_t{1} << 20;
constexpr size_t max_regex_bytes = size_t{64} << 10;
constexpr int64_t rule_steps = 400'000'000;
constexpr int64_t mask_steps = 2'000'000'000;
constexpr size_t max_cached = 1024;
constexpr size_t max_cached_bytes = size_t{512} << 20;

// Equal for equal constraints only. It refuses those that are too large or are not text.
std::string checked_key(const StructuredOutputs& outputs) {
  const int kinds = !outputs.json.empty() + outputs.json_object + !outputs.regex.empty() +
                    !outputs.choice.empty() + !outputs.grammar.empty();
  if (kinds != 1) refuse("set one of json, json_object, regex, choice and grammar, not {}", kinds);
  grammar::check_formats(outputs);
  std::string key = fmt::format("{}:{}:{}:{}:", outputs.calls, static_cast<int>(outputs.call_use),
                                outputs.reasoning, static_cast<int>(outputs.reasoning_start));
  const auto add = [&](std::string_view what, std::string_view text, size_t limit) {
    if (text.size() > limit) {
      refuse("{} has {} bytes, but the limit is {}; shorten it", what, text.size(), limit);
    }
    if (utf8::valid_size(text) < text.size()) refuse("{} is not valid UTF-8", what);
    key += fmt::format("{}:{}", text.size(), text);
  };
  add("the schema", outputs.json, max_source_bytes);
  add("the grammar", outputs.grammar, max_source_bytes);
  add("the regex", outputs.regex, max_regex_bytes);
  add("the text that comes before the answer", outputs.after, grammar::Marker::max_bytes);
  size_t choice_bytes = 0;
  for (const std::string& choice : outputs.choice) {
    choice_bytes += choice.size() + 1;
    if (choice_bytes > max_source_bytes) {
      refuse("the choices pass the limit of {} bytes in all; list fewer", max_source_bytes);
    }
    add("a choice", choice, max_source_bytes);
  }
  return key;
}

std::string subject_of(const StructuredOutputs& outputs) {
  return !outputs.regex.empty()     ? "the regex"
         : !outputs.choice.empty()  ? "the choice"
         : !outputs.grammar.empty() ? "the grammar"
                                    : "the schema";
}

// How many compiles of each weight run at once. The rest of the cores are the model's.
int compiles_at_once() {
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 8, 1, 4);
}

grammar::Rules content_rules(const StructuredOutputs& outputs, Budget& budget) {
  grammar::Rules rules(1);
  if (!outputs.regex.empty()) {
    rules[0].leaf = as_utf8(matching(outputs.regex, budget), budget);
  } else if (!outputs.choice.empty()) {
    rules[0].leaf = as_utf8(one_of(outputs.choice, budget), budget);
  } else if (!outputs.grammar.empty()) {
    rules = ebnf_rules(outputs.grammar, budget);
  } else {
    const std::string_view schema = outputs.json;
    rules = json_rules(outputs.json_object ? R"({"type": "object"})" : schema,
                       !outputs.after.empty(), budget);
  }
  if (!remove_dead_ends(rules)) {
    refuse("no answer can be found that satisfies {}; loosen it", budget.subject);
  }
  return rules;
}

grammar::Rules rules_of(const StructuredOutputs& outputs, Budget budget) {
  budget.subject = subject_of(outputs);
  return answer_rules(
      outputs, [&](const StructuredOutputs& form) { return content_rules(form, budget); }, budget);
}

grammar::Rules best_rules_of(const StructuredOutputs& outputs, int fraction,
                             const std::stop_token& stop) {
  const auto new_budget = [&](int64_t steps) { return Budget(steps, fraction, stop); };
  try {
    return rules_of(outputs, new_budget(rule_steps));
  } catch (const grammar::Unenforceable&) {
    if (outputs.json.find(grammar::loose_keyword) == std::string::npos) throw;
  }
  StructuredOutputs loose = outputs;
  loose.json = grammar::loosened(outputs.json, new_budget);
  return rules_of(loose, new_budget(rule_steps));
}

}  // namespace

struct GrammarCompiler::State {
  // A refusal is kept too, since it can cost the whole budget.
  struct Entry {
    Gate compiling{1};
    std::atomic<bool> done = false;  // The next two no longer change.
    std::shared_ptr<const Grammar> grammar;
    std::string refusal;
    size_t bytes = 0;       // Guarded by the cache's mutex,
    uint64_t last_use = 0;  // as is this.
  };

  std::shared_ptr<Entry> entry_for(const std::string& key) {
    const std::lock_guard lock(mutex);
    std::shared_ptr<Entry>& entry = cache[key];
    if (!entry) entry = std::make_shared<Entry>();
    entry->last_use = ++uses;
    return entry;
  }

  void make_room_for(Entry& entry, size_t bytes) {
    std::vector<std::shared_ptr<Entry>> evicted;  // Freed once the lock is released.
    const std::lock_guard lock(mutex);
    entry.bytes = bytes;
    size_t total = 0;
    for (const auto& [key, cached] : cache) total += key.size() + cached->bytes;
    while (cache.size() > max_cached || total > max_cached_bytes) {
      const auto oldest =
          std::ranges::min_element(cache, {}, [](auto& item) { return item.second->last_use; });
      total -= oldest->first.size() + oldest->second->bytes;
      evicted.push_back(std::move(oldest->second));
      cache.erase(oldest);
    }
  }

  std::shared_ptr<const grammar::Vocabulary> indexed_vocabulary() {
    const std::lock_guard lock(indexing);
    if (!vocabulary) vocabulary = std::make_shared<grammar::Vocabulary>(*tokenizer, vocab_size);
    return vocabulary;
  }

  // Returns the bytes that the grammar holds.
  size_t build(const StructuredOutputs& outputs, Entry& entry, int fraction,
               const std::stop_token& stop) {
    const grammar::Rules rules = best_rules_of(outputs, fraction, stop);
    auto tokens = indexed_vocabulary();
    Budget budget(mask_steps, fraction, stop);
    budget.subject = subject_of(outputs);
    grammar::Masks masks = compile_masks(rules, *tokens, budget);
    const size_t free_masks = outputs.after.size() + 1;  // At most.
    const size_t bytes = masks.bytes + free_masks * tokens->words() * sizeof(uint32_t);
    entry.grammar = make_grammar(std::move(masks), outputs.after,
                                 chat::special_tokens_in(grammar::markers_of(outputs), *tokenizer),
                                 std::move(tokens));
    if (!outputs.grammar.empty()) entry.grammar = grammar::with_time_limit(entry.grammar);
    return bytes;
  }

  // One that outgrows a lane starts again in the next, so that it holds no memory while it waits.
  void compile(const StructuredOutputs& outputs, Entry& entry, const std::stop_token& stop) {
    size_t bytes = 0;
    try {
      for (Lane& lane : lanes) {
        const Gate::Pass pass(lane.gate, stop);
        try {
          bytes = build(outputs, entry, lane.fraction, stop);
          break;
        } catch (const Budget::Heavy&) {
          continue;
        }
      }
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_argument) {
        make_room_for(entry, 0);  // Even an empty entry holds its key.
        throw;
      }
      entry.refusal = error.what();
      bytes = entry.refusal.size();
    }
    entry.done = true;
    make_room_for(entry, bytes);
  }

  std::shared_ptr<const Tokenizer> tokenizer;
  int vocab_size = 0;

  struct Lane {
    int fraction;  // Of the budget.
    Gate gate{compiles_at_once()};
  };
  std::array<Lane, 3> lanes{{{256}, {16}, {1}}};

  std::mutex indexing;
  std::shared_ptr<const grammar::Vocabulary> vocabulary;

  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Entry>> cache;
  uint64_t uses = 0;
};

GrammarCompiler::GrammarCompiler(std::shared_ptr<const Tokenizer> tokenizer, int vocab_size)
    : state_(std::make_unique<State>()) {
  state_->tokenizer = std::move(tokenizer);
  state_->vocab_size = vocab_size;
}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const StructuredOutputs& outputs,
                                                        const std::stop_token& stop) {
  if (!state_->tokenizer) refuse("a constraint needs the tokenizer; drop --skip-tokenizer-init");
  const std::shared_ptr<State::Entry> entry = state_->entry_for(checked_key(outputs));
  if (!entry->done) {
    const Gate::Pass pass(entry->compiling, stop);
    if (!entry->done) state_->compile(outputs, *entry, stop);
  }
  if (!entry->grammar) reject_field("structured_outputs", "{}", entry->refusal);
  return entry->grammar;
}

}  // namespace lockstep
