#include "runtime/grammar/schema/difference.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::grammar {
namespace {

// Collects parts of `a` that lie outside `b`, a type at a time.
class Difference {
 public:
  Difference(const Shape& a, const Shape& b, Extent extent, const Contradictory& contradictory,
             Budget& budget)
      : a_(a), b_(b), extent_(extent), contradictory_(contradictory), budget_(budget) {}

  Shapes find() {
    const unsigned common = a_.types & b_.types;
    const unsigned parted = extent_ == Extent::all ? common & ~inexact_types() : common;
    keep({.types = ~parted});
    if (parted & Shape::number) numbers();
    if (parted & Shape::string) strings();
    if (parted & Shape::array) arrays();
    if (parted & Shape::object) objects();
    return std::move(parts_);
  }

 private:
  // Those whose values can fail `b` in a way that no shape describes.
  unsigned inexact_types() const {
    const auto covers_any_key = [](auto& members) {
      return members->others || !members->patterns.empty();
    };
    unsigned types = 0;
    if (!b_.numbers.multiple_of.empty() || !b_.numbers.not_multiple_of.empty()) {
      types |= Shape::number;
    }
    if (!b_.other_items.empty() || b_.unique_items) types |= Shape::array;
    if (!b_.keys.empty() || std::ranges::any_of(b_.members, covers_any_key)) types |= Shape::object;
    return types;
  }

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
    return !b.empty() && extent_ != Extent::all && contradictory_(a);
  }

  // The opposite of each of `theirs` that a value of `ours` might fail.
  Terms failures(const Terms& ours, const Terms& theirs) const {
    Terms result;
    for (Term term : theirs) {
      if (std::ranges::find(ours, term) != ours.end()) continue;
      term.is_negated = !term.is_negated;
      if (!disjoint(ours, {term})) result.push_back(term);
    }
    return result;
  }

  void numbers() {
    const unsigned types = b_.types & Shape::number;
    const auto& [low, high, multiple_of, ignored] = b_.numbers;
    if (low) keep({.types = types, .numbers = {.high = Bound{low->value, !low->exclusive}}});
    if (high) keep({.types = types, .numbers = {.low = Bound{high->value, !high->exclusive}}});
    for (const Number divisor : multiple_of) {
      if (is_integer(divisor)) keep({.types = types, .numbers = {.not_multiple_of = {divisor}}});
    }
  }

  void strings() {
    keep_other_counts(Shape::string, &Shape::length);
    if (!b_.texts) return;
    Shape limit{.types = Shape::string};
    limit.texts = std::make_shared<Dfa>(without(any_text(), *b_.texts, budget_));
    keep(limit);
  }

  void arrays() {
    const bool found = keep_other_counts(Shape::array, &Shape::item_count);
    const int64_t places = std::max(a_.first_items.size(), b_.first_items.size()) + 1;
    int64_t clash = 0;
    while (clash < places && !disjoint(a_.item(clash), b_.item(clash))) ++clash;
    if (clash < places) keep({.types = Shape::array, .item_count = {.min = clash + 1}});
    if (extent_ == Extent::plainest && (found || clash < places)) return;
    // Unique items cannot be written with a term for one place.
    if (a_.unique_items && extent_ != Extent::all) return;
    for (int64_t i = 0; i < clash; ++i) {
      for (const Term& failure : failures(a_.item(i), b_.item(i))) {
        Shape limit{.types = Shape::array, .item_count = {.min = i + 1}};
        limit.first_items.resize(i);
        limit.first_items.push_back({failure});
        keep(limit);
      }
    }
  }

  Terms ours(const std::string& key) const {
    budget_.spend(a_.weight() + b_.weight());
    return a_.member(key, extent_ == Extent::all ? Reading::wide : Reading::narrow);
  }

  Terms theirs(const std::string& key) const {
    return b_.member(key, extent_ == Extent::all ? Reading::narrow : Reading::wide);
  }

  bool keep_objects(std::vector<std::string> Shape::* keys, const std::string& key) {
    Shape limit{.types = Shape::object};
    limit.*keys = {key};
    return keep(limit);
  }

  bool keep_failing(const std::string& key) {
    bool found = false;
    for (const Term& failure : failures(ours(key), theirs(key))) {
      Shape limit{.types = Shape::object};
      limit.required = {key};
      limit.member_terms = {{key, failure}};
      found = keep(limit) || found;
    }
    return found;
  }

  void objects() {
    // At best they differ already, or in a key that `a` would not write.
    const auto clashes = [&](const std::string& key) { return disjoint(ours(key), theirs(key)); };
    if (std::ranges::any_of(a_.required, clashes)) {
      keep({.types = Shape::object});
      return;
    }
    const bool plainest = extent_ == Extent::plainest;
    for (const std::string& key : b_.required) {
      if (plainest && !a_.declares(key) && keep_objects(&Shape::forbidden, key)) return;
    }
    bool found = keep_other_counts(Shape::object, &Shape::member_count);
    for (const std::string& key : b_.required) found |= keep_objects(&Shape::forbidden, key);
    for (const std::string& key : b_.forbidden) found |= keep_objects(&Shape::required, key);
    const std::vector<std::string> declared = a_.named_keys();
    if (plainest) {
      for (const std::string& key : declared) {
        if (clashes(key) && !contradictory_(ours(key)) && keep_objects(&Shape::required, key))
          return;
      }
      if (found) return;
    }
    for (const std::string& key : declared) found |= keep_failing(key);
    const std::set<std::string> tried(declared.begin(), declared.end());
    for (const std::string& key : b_.named_keys()) {
      if (!tried.contains(key) && !(plainest && found)) found |= keep_failing(key);
    }
  }

  const Shape& a_;
  const Shape& b_;
  Extent extent_;
  const Contradictory& contradictory_;
  Budget& budget_;
  Shapes parts_;
};

}  // namespace

Shapes without(const Shape& a, const Shape& b, Extent extent, const Contradictory& contradictory,
               Budget& budget) {
  if (both({a}, {b}, budget).empty()) return {a};
  return Difference(a, b, extent, contradictory, budget).find();
}

}  // namespace lockstep::grammar
