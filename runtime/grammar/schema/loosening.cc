#include "runtime/grammar/schema/loosening.h"

#include <nlohmann/json.hpp>

#include "core/json.h"
#include "runtime/grammar/schema/json_rules.h"

namespace lockstep::grammar {
namespace {

constexpr int64_t steps_for_one_try = 50'000'000;
constexpr int64_t steps_for_all = 1'000'000'000;

// A path's keys are not escaped, so each way to cut it is tried.
Json* find_holder(Json& node, std::string_view path, const std::string& keyword, Budget& budget) {
  if (path.empty()) return node.is_object() && node.contains(keyword) ? &node : nullptr;
  if (path[0] != '/' || !node.is_structured()) return nullptr;
  path.remove_prefix(1);
  size_t index = 0;
  for (auto child = node.begin(); child != node.end(); ++child, ++index) {
    budget.spend(16);
    const std::string key = node.is_object() ? child.key() : std::to_string(index);
    if (!path.starts_with(key)) continue;
    if (Json* found = find_holder(*child, path.substr(key.size()), keyword, budget)) return found;
  }
  return nullptr;
}

// Takes out what a subject such as `"pattern" at #/properties/code` names, if it names a keyword.
bool remove(Json& schema, std::string_view subject, Budget& budget) {
  constexpr std::string_view between = "\" at #";
  const size_t end = subject.find(between);
  if (end == std::string_view::npos) return false;
  const std::string keyword(subject.substr(1, end - 1));
  Json* holder = find_holder(schema, subject.substr(end + between.size()), keyword, budget);
  if (!holder) return false;
  Json value = std::move((*holder)[keyword]);
  holder->erase(keyword);
  if (keyword == "oneOf" && !holder->contains("anyOf")) (*holder)["anyOf"] = std::move(value);
  // The keys that the patterns let in must not count as others.
  if (keyword == "patternProperties") (*holder)["additionalProperties"] = true;
  return true;
}

// Each definition is tried alone, so that a retry costs no more than it does.
Json loosen(const std::string& key, Json definition, Budget& total,
            const std::function<Budget(int64_t)>& new_budget) {
  Json alone = {{"$ref", "#/$defs/" + key}};
  alone["$defs"][key] = std::move(definition);
  for (bool retries = true; retries;) {
    const std::string text = to_text(alone);
    Budget budget = new_budget(steps_for_one_try);
    try {
      Rules rules = json_rules(text, /*after_text=*/false, budget);
      total.spend(steps_for_one_try - budget.left());
      if (remove_dead_ends(rules)) return std::move(alone["$defs"][key]);
      retries = false;
    } catch (const Unenforceable& refusal) {
      total.spend(steps_for_one_try - budget.left() + 64 * std::ssize(text));
      retries = remove(alone, refusal.subject(), total);
    }
  }
  return {{"type", "object"}};
}

}  // namespace

std::string loosened(std::string_view schema, const std::function<Budget(int64_t)>& new_budget) {
  Json document = parse_json(schema, "the schema");
  const auto definitions = document.find("$defs");
  if (definitions == document.end() || !definitions->is_object()) return std::string(schema);
  Budget total = new_budget(steps_for_all);
  for (auto& [key, definition] : definitions->get_ref<Json::object_t&>()) {
    if (!definition.contains(loose_keyword)) continue;
    try {
      total.spend(0);
      definition = loosen(key, std::move(definition), total, new_budget);
    } catch (const Unenforceable&) {
      definition = {{"type", "object"}};
    }
  }
  return to_text(document);
}

}  // namespace lockstep::grammar
