#include "runtime/grammar/schema/object_keys.h"

#include <set>
#include <utility>

namespace lockstep::grammar {
namespace {

// The keys that an object's `propertyNames` admits. Left out for any.
std::optional<Dfa> allowed_keys(const Shape& shape, Schema& schema, Budget& budget) {
  Dfa keys;
  for (const Shape& key : schema.shapes(shape.keys)) {
    if (!(key.types & Shape::string)) continue;
    if (!key.texts && key.length.min == 0 && key.length.max == unlimited) return std::nullopt;
    const Dfa texts = with_length(key.texts ? *key.texts : any_text(), key.length, budget);
    keys = either(keys, texts, budget);
  }
  return keys;
}

// The allowed keys that are not taken.
std::vector<ExtraKeys> extra_keys(const Shape& shape, const std::vector<std::string>& taken,
                                  const std::optional<Dfa>& allowed, bool needed, Schema& schema,
                                  Budget& budget) {
  bool open = needed || shape.members.empty();
  bool has_patterns = false;
  Terms others;
  for (const auto& members : shape.members) {
    open = open || members->others;
    has_patterns = has_patterns || !members->patterns.empty();
    if (members->others) add_terms(others, {*members->others});
  }
  if (!has_patterns && (!open || schema.shapes(others).empty())) return {};
  if (!has_patterns && !allowed && taken.empty()) return {{std::nullopt, others}};

  std::vector<ExtraKeys> parts(1);
  parts[0].keys = without(allowed ? *allowed : any_text(), one_of(taken, budget), budget);
  Dfa matched;
  const auto apply = [&](const Dfa& keys, Term term) {
    std::vector<ExtraKeys> split;
    for (ExtraKeys& part : parts) {
      Dfa outside = without(*part.keys, keys, budget);
      if (!outside.empty()) split.push_back({std::move(outside), part.value});
      part.keys = both(*part.keys, keys, budget);
      add_terms(part.value, {term});
      if (!part.keys->empty()) split.push_back(std::move(part));
    }
    parts = std::move(split);
  };
  for (const auto& members : shape.members) {
    Dfa covered;
    for (const Members::Pattern& pattern : members->patterns) {
      apply(pattern.maybe, pattern.value);
      covered = either(covered, pattern.surely, budget);
    }
    if (members->others) apply(without(any_text(), covered, budget), *members->others);
    matched = either(matched, covered, budget);
  }
  if (!open) {
    for (ExtraKeys& part : parts) part.keys = both(*part.keys, matched, budget);
  }
  return parts;
}

}  // namespace

ObjectKeys keys_of(const Shape& shape, Schema& schema, Budget& budget) {
  const std::optional<Dfa> allowed = allowed_keys(shape, schema, budget);
  std::set<std::string> taken(shape.forbidden.begin(), shape.forbidden.end());
  std::vector<std::string> keys;
  for (const std::string& key : shape.named_keys()) {
    budget.spend(state_steps + std::ssize(key));
    if (taken.insert(key).second && (!allowed || allowed->accepts(key))) keys.push_back(key);
  }
  const bool needed = shape.member_count.min > std::ssize(keys);
  return {std::move(keys),
          extra_keys(shape, {taken.begin(), taken.end()}, allowed, needed, schema, budget)};
}

}  // namespace lockstep::grammar
