#include "runtime/grammar/schema/shape.h"

#include <algorithm>
#include <set>

namespace lockstep::grammar {
namespace {

bool has(const std::vector<std::string>& keys, const std::string& key) {
  return std::ranges::find(keys, key) != keys.end();
}

// Returns whether any value is left.
bool drop_empty_types(Shape& shape) {
  const NumberLimits& numbers = shape.numbers;
  if (numbers.bounds_cross()) {
    shape.types &= ~Shape::number;
  } else if (numbers.is_one_value()) {
    shape.types &= ~(is_integer(numbers.low->value) ? Shape::fraction : Shape::integer);
  }
  if (shape.length.empty() || (shape.texts && shape.texts->empty())) shape.types &= ~Shape::string;
  if (shape.item_count.empty()) shape.types &= ~Shape::array;
  if (shape.member_count.empty() ||
      std::ranges::any_of(shape.forbidden, [&](auto& key) { return has(shape.required, key); })) {
    shape.types &= ~Shape::object;
  }
  return shape.types != 0;
}

void narrow(Shape& a, const Shape& b, Budget& budget) {
  a.types &= b.types;
  a.numbers.narrow(b.numbers);
  if (b.has_multiples) a.has_multiples = b.has_multiples;
  a.length.narrow(b.length);
  if (b.texts && (a.types & Shape::string)) {
    a.texts = a.texts ? std::make_shared<Dfa>(both(*a.texts, *b.texts, budget)) : b.texts;
  }

  a.item_count.narrow(b.item_count);
  a.first_items.resize(std::max(a.first_items.size(), b.first_items.size()), a.other_items);
  for (size_t i = 0; i < a.first_items.size(); ++i) add_terms(a.first_items[i], b.item(i));
  add_terms(a.other_items, b.other_items);
  if (b.unique_items) a.unique_items = b.unique_items;

  if (b.member_count.min > a.member_count.min) a.counts_members = b.counts_members;
  a.member_count.narrow(b.member_count);
  a.members.insert(a.members.end(), b.members.begin(), b.members.end());
  a.member_terms.insert(a.member_terms.end(), b.member_terms.begin(), b.member_terms.end());
  a.required.insert(a.required.end(), b.required.begin(), b.required.end());
  a.forbidden.insert(a.forbidden.end(), b.forbidden.begin(), b.forbidden.end());
  add_terms(a.keys, b.keys);
}

}  // namespace

void add_terms(Terms& terms, const Terms& more) {
  for (const Term& term : more) {
    if (std::ranges::find(terms, term) == terms.end()) terms.push_back(term);
  }
}

const Terms& Shape::item(size_t index) const {
  return index < first_items.size() ? first_items[index] : other_items;
}

Terms Shape::member(const std::string& key, Reading reading) const {
  Terms terms;
  const bool wide = reading == Reading::wide;
  for (const auto& source : members) {
    const auto named = source->named.find(key);
    bool covered = named != source->named.end();
    if (covered) add_terms(terms, {named->second});
    for (const auto& [surely, maybe, value] : source->patterns) {
      if ((wide ? surely : maybe).accepts(key)) add_terms(terms, {value});
      covered = covered || (wide ? maybe : surely).accepts(key);
    }
    if (!covered && source->others) add_terms(terms, {*source->others});
  }
  for (const auto& [name, term] : member_terms) {
    if (name == key) add_terms(terms, {term});
  }
  return terms;
}

bool Shape::declares(const std::string& key) const {
  return has(required, key) ||
         std::ranges::any_of(members, [&](auto& source) { return source->named.contains(key); });
}

std::vector<std::string> Shape::named_keys() const {
  std::vector<std::string> names;
  std::set<std::string_view> seen;
  const auto add = [&](const std::vector<std::string>& more) {
    for (const std::string& key : more) {
      if (seen.insert(key).second) names.push_back(key);
    }
  };
  for (const auto& source : members) add(source->names);
  add(required);
  return names;
}

int64_t Shape::weight() const {
  const auto terms = [](const Terms& list) { return 16 * list.size() * (1 + list.size() / 32); };
  size_t bytes =
      sizeof(Shape) + terms(other_items) + terms(keys) +
      16 * (members.size() + numbers.multiple_of.size() + numbers.not_multiple_of.size()) +
      required.size() * forbidden.size();
  for (const Terms& item : first_items) bytes += 32 + terms(item);
  for (const auto& [key, term] : member_terms) bytes += 48 + key.size();
  for (const std::string& key : required) bytes += 32 + key.size();
  for (const std::string& key : forbidden) bytes += 32 + key.size();
  return static_cast<int64_t>(bytes);
}

Shapes both(const Shapes& a, const Shapes& b, Budget& budget) {
  Shapes result;
  for (const Shape& left : a) {
    for (const Shape& right : b) {
      budget.spend(1);
      if (!(left.types & right.types)) continue;
      Shape shape = left;
      narrow(shape, right, budget);
      budget.spend(shape.weight());
      if (drop_empty_types(shape)) result.push_back(std::move(shape));
    }
  }
  return result;
}

}  // namespace lockstep::grammar
