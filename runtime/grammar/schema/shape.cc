#include "runtime/grammar/schema/shape.h"

#include <algorithm>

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
  a.required.insert(a.required.end(), b.required.begin(), b.required.end());
  a.forbidden.insert(a.forbidden.end(), b.forbidden.begin(), b.forbidden.end());
  add_terms(a.keys, b.keys);
}

// Collects parts of `a` that lie outside `b`, a type at a time.
class Difference {
 public:
  Difference(const Shape& a, const Shape& b, const Contradictory& contradictory, Budget& budget)
      : a_(a), b_(b), contradictory_(contradictory), budget_(budget) {}

  std::optional<Shapes> find() {
    const unsigned common = a_.types & b_.types;
    keep({.types = ~common});
    if ((common & Shape::number) && !numbers()) return std::nullopt;
    if (common & Shape::string) strings();
    if ((common & Shape::array) && !arrays()) return std::nullopt;
    if ((common & Shape::object) && !objects()) return std::nullopt;
    return std::move(parts_);
  }

 private:
  // Returns whether `a` has any such value.
  bool keep(const Shape& limit) {
    if (!(a_.types & limit.types)) return false;
    Shapes part = both({a_}, {limit}, budget_);
    if (!part.empty()) parts_.push_back(std::move(part[0]));
    return !part.empty();
  }

  bool keep_other_counts(unsigned type, Count Shape::* count) {
    const auto [min, max] = b_.*count;
    bool found = false;
    for (const Count other : {Count{0, min - 1}, Count{max + 1, unlimited}}) {
      Shape limit{.types = type};
      limit.*count = other;
      found = (!other.empty() && keep(limit)) || found;
    }
    return found;
  }

  bool disjoint(Terms a, const Terms& b) const {
    add_terms(a, b);
    return !b.empty() && contradictory_(a);
  }

  bool numbers() {
    const unsigned types = b_.types & Shape::number;
    const auto& [low, high, multiple_of, ignored] = b_.numbers;
    if (low) keep({.types = types, .numbers = {.high = Bound{low->value, !low->exclusive}}});
    if (high) keep({.types = types, .numbers = {.low = Bound{high->value, !high->exclusive}}});
    for (const Number divisor : multiple_of) {
      if (!is_integer(divisor)) return false;
      Shape limit{.types = types};
      limit.numbers.not_multiple_of = {divisor};
      keep(limit);
    }
    return true;
  }

  void strings() {
    keep_other_counts(Shape::string, &Shape::length);
    if (!b_.texts) return;
    Shape limit{.types = Shape::string};
    limit.texts = std::make_shared<Dfa>(without(any_text(), *b_.texts, budget_));
    keep(limit);
  }

  bool arrays() {
    const bool found = keep_other_counts(Shape::array, &Shape::item_count);
    const int64_t places = std::max(a_.first_items.size(), b_.first_items.size()) + 1;
    for (int64_t i = 0; i < places; ++i) {
      if (!disjoint(a_.item(i), b_.item(i))) continue;
      keep({.types = Shape::array, .item_count = {.min = i + 1}});
      return true;
    }
    return found || (b_.first_items.empty() && b_.other_items.empty() && !b_.unique_items);
  }

  bool clash(const std::string& key) const {
    budget_.spend(a_.weight() + b_.weight());
    return disjoint(a_.member(key, Reading::narrow), b_.member(key, Reading::wide));
  }

  bool keep_objects(std::vector<std::string> Shape::* keys, const std::string& key) {
    Shape limit{.types = Shape::object};
    limit.*keys = {key};
    return keep(limit);
  }

  bool objects() {
    // At best they differ already, or in a key that `a` would not write.
    const auto clashes = [&](const std::string& key) { return clash(key); };
    if (std::ranges::any_of(a_.required, clashes)) {
      keep({.types = Shape::object});
      return true;
    }
    for (const std::string& key : b_.required) {
      if (!a_.declares(key) && keep_objects(&Shape::forbidden, key)) return true;
    }
    bool found = keep_other_counts(Shape::object, &Shape::member_count);
    for (const std::string& key : b_.required)
      found = keep_objects(&Shape::forbidden, key) || found;
    for (const auto& members : a_.members) {
      for (const std::string& key : members->names) {
        if (clash(key) && keep_objects(&Shape::required, key)) return true;
      }
    }
    return found || (b_.members.empty() && b_.keys.empty());
  }

  const Shape& a_;
  const Shape& b_;
  const Contradictory& contradictory_;
  Budget& budget_;
  Shapes parts_;
};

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
  return terms;
}

bool Shape::declares(const std::string& key) const {
  return has(required, key) ||
         std::ranges::any_of(members, [&](auto& source) { return source->named.contains(key); });
}

int64_t Shape::weight() const {
  const auto terms = [](const Terms& list) { return 16 * list.size() * (1 + list.size() / 32); };
  size_t bytes =
      sizeof(Shape) + terms(other_items) + terms(keys) +
      16 * (members.size() + numbers.multiple_of.size() + numbers.not_multiple_of.size()) +
      required.size() * forbidden.size();
  for (const Terms& item : first_items) bytes += 32 + terms(item);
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

std::optional<Shapes> without(const Shape& a, const Shape& b, const Contradictory& contradictory,
                              Budget& budget) {
  if (both({a}, {b}, budget).empty()) return Shapes{a};
  return Difference(a, b, contradictory, budget).find();
}

}  // namespace lockstep::grammar
