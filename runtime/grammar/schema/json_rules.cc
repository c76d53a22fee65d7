#include "runtime/grammar/schema/json_rules.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <set>

#include "core/text/utf8.h"
#include "runtime/grammar/regex/regex.h"
#include "runtime/grammar/schema/network.h"
#include "runtime/grammar/schema/object_keys.h"
#include "runtime/grammar/schema/schema.h"

namespace lockstep::grammar {
namespace {

constexpr std::string_view gap_regex = R"( |\n( {0,32}|\t{0,8}))";
constexpr size_t max_sets_of_items = 1024;

// Every text of an automaton over bytes that has few.
std::vector<std::string> texts_of(const Dfa& dfa, Budget& budget) {
  std::vector<std::string> texts;
  std::vector<std::pair<int, std::string>> pending(!dfa.empty());
  while (!pending.empty()) {
    const auto [state, text] = std::move(pending.back());
    pending.pop_back();
    budget.spend(32 + std::ssize(text) / 8);
    if (dfa.states[state].final) texts.push_back(text);
    for (const auto& [first, last, to] : dfa.states[state].edges) {
      for (char32_t byte = first; byte <= last; ++byte) {
        pending.emplace_back(to, text + static_cast<char>(byte));
      }
    }
  }
  return texts;
}

class Writer final : public ValueRules {
 public:
  Writer(std::string_view text, const Notation& notation, Budget& budget)
      : schema_(text, budget), notation_(notation), budget_(budget) {
    gap_ = add({.leaf = notation.is_raw() ? Dfa() : matching(gap_regex, budget_),
                .followers = {"\"", "{", "}", "[", "]", "-", "0", "1", "2", "3", "4", "5", "6", "7",
                              "8", "9", "true", "false", "null"}});
  }

  Schema& schema() override { return schema_; }

  Rules finish(Rule root) override {
    rules_[0] = std::move(root);
    // A queue, since a schema may nest deeper than the stack would.
    for (; !unwritten_.empty(); unwritten_.pop_front()) {
      const auto& [rule, shapes] = unwritten_.front();
      Network net = network();
      for (const int scalar : scalars(shapes)) net.call_to(Rule::start, scalar, {1, 1}, Rule::end);
      for (const Shape& shape : shapes) {
        if (shape.types & Shape::array) array(net, shape);
        if (shape.types & Shape::object) object(net, shape);
      }
      rules_[rule] = net.take();
    }
    return std::move(rules_);
  }

  int add(Rule rule) override {
    budget_.spend(8 * state_steps);
    rules_.push_back(std::move(rule));
    return static_cast<int>(rules_.size()) - 1;
  }

  Shapes shapes_of(const Terms& terms) override {
    Shapes shapes = schema_.shapes(terms);
    for (Shape& shape : shapes) {
      // With no `type` any scalar would be valid, but that is not what its author meant.
      if (shape.types == Shape::any && !shape.members.empty()) shape.types = Shape::object;
    }
    return shapes;
  }

  int value(const Terms& terms) override {
    if (const auto known = values_.find(terms); known != values_.end()) return known->second;
    return values_[terms] = any_of(shapes_of(terms));
  }

  int any_of(Shapes shapes) override {
    const auto nests = [](const Shape& shape) {
      return shape.types & (Shape::array | Shape::object);
    };
    if (std::ranges::none_of(shapes, nests)) {
      if (const auto rules = scalars(shapes); rules.size() == 1) return rules[0];
    }
    const int rule = add({});
    unwritten_.emplace_back(rule, std::move(shapes));
    return rule;
  }

 private:
  Network network() { return {gap_, budget_}; }

  int leaf(const Dfa& bytes) {
    budget_.spend(state_steps * std::ssize(bytes.states));
    const auto [place, is_new] = leaves_.try_emplace(bytes);
    if (is_new) {
      place->second = add({.leaf = bytes, .followers = {",", ":", "}", "]", " ", "\n", "<"}});
    }
    return place->second;
  }

  // The scalars among some shapes, but for strings with no pattern.
  Dfa spelled_scalars(const Shapes& shapes, bool one_spelling) {
    std::vector<std::string> words;
    Dfa others;
    Dfa texts;
    for (const Shape& shape : shapes) {
      if (shape.types & Shape::null) words.emplace_back("null");
      if (shape.types & Shape::yes) words.emplace_back("true");
      if (shape.types & Shape::no) words.emplace_back("false");
      if ((shape.types & Shape::string) && shape.texts) {
        texts = either(texts, with_length(*shape.texts, shape.length, budget_), budget_);
      }
      if (!(shape.types & Shape::number)) continue;
      const NumberLimits& limits = shape.numbers;
      if (limits.is_one_value()) {
        if (limits.admits(limits.low->value)) words.push_back(decimal(limits.low->value));
        continue;
      }
      const NumberForms forms{(shape.types & Shape::integer) != 0,
                              (shape.types & Shape::fraction) != 0, one_spelling};
      const auto [place, is_new] = numbers_.try_emplace({limits, forms});
      const Budget::Subject subject(budget_, shape.has_multiples
                                                 ? schema_.name(*shape.has_multiples, "multipleOf")
                                                 : budget_.subject);
      if (is_new) place->second = numbers(limits, forms, budget_);
      others = either(others, place->second, budget_);
    }
    others = either(others, one_of(words, budget_), budget_);
    return either(others, notation_.strings(texts, budget_), budget_);
  }

  std::vector<int> scalars(const Shapes& shapes) {
    std::set<int> rules;
    if (const Dfa spelled = spelled_scalars(shapes, false); !spelled.empty()) {
      rules.insert(leaf(spelled));
    }
    for (const Shape& shape : shapes) {
      if ((shape.types & Shape::string) && !shape.texts) rules.insert(free_string(shape.length));
    }
    return {rules.begin(), rules.end()};
  }

  int free_string(Count length) {
    int& rule = strings_[{length.min, length.max}];
    if (rule) return rule;
    if (length.max == unlimited && length.min <= 1) {
      return rule = leaf(notation_.any_string(length.min == 0, budget_));
    }
    if (!character_) {
      character_ =
          add({.leaf = notation_.character(budget_), .followers = {""}, .is_character = true});
    }
    Network net = network();
    const int closing = net.state();
    net.call_to(net.text(Rule::start, notation_.string_quote()), character_, length, closing);
    net.join(net.text(closing, notation_.string_quote()), Rule::end);
    return rule = add(net.take());
  }

  // More of something that has come once, each after a comma.
  void repeat(Network& net, int from, int rule, Count times, int to) {
    if (times.max == unlimited && times.min == 0) {
      const int loop = net.state();
      net.join(from, loop);
      net.call_to(net.comma(loop), rule, {1, 1}, loop);
      net.join(loop, to);
      return;
    }
    Network next = network();
    next.call_to(next.comma(Rule::start), rule, {1, 1}, Rule::end);
    net.call_to(from, add(next.take()), times, to);
  }

  // What is left of a count once some have come.
  static Count less(Count count, int64_t done) {
    return {std::max<int64_t>(count.min - done, 0),
            count.max == unlimited ? unlimited : count.max - done};
  }

  // Returns the state after the opening bracket, and the one that leads to the closing one.
  static std::pair<int, int> brackets(Network& net, std::string_view pair, bool may_be_empty) {
    const int opened = net.text(Rule::start, pair.substr(0, 1));
    const int closing = net.state();
    net.join(net.text(net.gap(closing), pair.substr(1)), Rule::end);
    if (may_be_empty) net.join(opened, closing);
    return {net.gap(opened), closing};
  }

  void array(Network& net, const Shape& shape) {
    const Count count = shape.item_count;
    auto [at, closing] = brackets(net, "[]", count.min == 0);
    if (shape.unique_items && count.max > 1) return unique_items(net, shape, at, closing);
    const int64_t first_count = std::ssize(shape.first_items);
    for (int64_t done = 1; done <= count.max; ++done) {
      const int item = value(shape.item(done - 1));
      at = net.call(done == 1 ? at : net.comma(at), item);
      if (done > first_count) return repeat(net, at, item, less(count, done), closing);
      if (done >= count.min) net.join(at, closing);
    }
  }

  // A grammar cannot remember, so there is a state for each set of items that may have come.
  void unique_items(Network& net, const Shape& shape, int opened, int closing) {
    const auto cannot = [&] {
      cannot_enforce(schema_.name(*shape.unique_items, "uniqueItems"),
                     "it needs items from a short list of scalars, with at most {} "
                     "ways to pick them; remove it, and drop repeats afterwards",
                     max_sets_of_items);
    };
    const Shapes shapes = schema_.shapes(shape.other_items);
    for (const Shape& item : shapes) {
      if (item.types & (Shape::array | Shape::object | (item.texts ? 0U : Shape::string))) cannot();
    }
    const Dfa spelled = spelled_scalars(shapes, true);
    if (!shape.first_items.empty() || (!spelled.empty() && count_texts(spelled)[0] > 64)) cannot();
    std::vector<int> items;
    for (const std::string& text : texts_of(spelled, budget_)) {
      Network item = network();
      item.join(item.text(Rule::start, text), Rule::end);
      items.push_back(add(item.take()));
    }
    // A set sorts before those that hold it.
    std::map<uint64_t, int> states{{0, opened}};
    for (const auto& [set, state] : states) {
      if (states.size() > max_sets_of_items) cannot();
      const int size = std::popcount(set);
      if (size > 0 && size >= shape.item_count.min) net.join(state, closing);
      if (size == shape.item_count.max) continue;
      const int from = size == 0 ? state : net.comma(state);
      for (size_t i = 0; i < items.size(); ++i) {
        if (set >> i & 1) continue;
        const auto [place, is_new] = states.try_emplace(set | uint64_t{1} << i);
        if (is_new) place->second = net.state();
        net.call_to(from, items[i], {1, 1}, place->second);
      }
    }
  }

  int extra_member(const std::vector<ExtraKeys>& extras) {
    Network net = network();
    for (const auto& [keys, terms] : extras) {
      const int key = keys || notation_.is_raw()
                          ? leaf(notation_.keys(keys.value_or(any_text()), budget_))
                          : free_string({});
      net.call_to(net.colon(net.call(Rule::start, key)), value(terms), {1, 1}, Rule::end);
    }
    return add(net.take());
  }

  // The declared keys come in the schema's order, and then any others.
  void object(Network& net, const Shape& shape) {
    const std::set<std::string> required(shape.required.begin(), shape.required.end());
    auto [keys, more] = keys_of(shape, schema_, budget_);
    if (notation_.is_raw()) std::ranges::stable_sort(keys, {}, utf8::to_lower);
    const auto is_required = [&](const std::string& key) { return required.contains(key); };
    int64_t still_required = std::ranges::count_if(keys, is_required);
    if (still_required < std::ssize(required)) return;

    const Count count = shape.member_count;
    // Other keys may repeat, and then they count as one.
    if (!more.empty() && count.min > std::ssize(keys) + 1 && shape.counts_members) {
      cannot_enforce(schema_.name(*shape.counts_members, "minProperties"),
                     R"(it needs different keys that are not in "properties"; list them there)");
    }

    const auto [opened, closing] = brackets(net, "{}", count.min == 0 && required.empty());
    // By how many members have come, the state in which the next key may start.
    std::map<int64_t, int> ready{{0, opened}};
    const int64_t enough = count.max == unlimited ? std::max<int64_t>(count.min, 1) : count.max;
    int64_t skippable = 0;
    for (const std::string& key : keys) {
      // The mask for each comma will try every key that could come next.
      budget_.spend(200 * skippable * std::ssize(ready));
      skippable = is_required(key) ? 0 : skippable + 1;
      const auto spellings = texts_of(notation_.keys(one_of({&key, 1}, budget_), budget_), budget_);
      if (spellings.empty())
        refuse("a key holds the marker that ends a value in a call; rename it");
      const std::string& spelled = spellings[0];
      const int rule = value(shape.member(key, Reading::narrow));
      still_required -= is_required(key);
      std::map<int64_t, int> keyed;
      std::map<int64_t, int> next;
      const auto state_in = [&](std::map<int64_t, int>& states, int64_t done) {
        const auto [place, is_new] = states.try_emplace(done);
        return is_new ? place->second = net.state() : place->second;
      };
      for (const auto& [done, state] : ready) {
        if (done < count.max) net.join(state, state_in(keyed, std::min(done + 1, enough)));
        if (!is_required(key)) net.join(state, state_in(next, done));
      }
      for (const auto& [done, state] : keyed) {
        const int written = net.call(net.colon(net.text(state, spelled)), rule);
        if (still_required == 0 && done >= count.min) net.join(written, closing);
        net.join(net.comma(written), state_in(next, done));
      }
      ready = std::move(next);
    }
    if (more.empty()) return;
    const int member = extra_member(more);
    for (const auto& [done, state] : ready) {
      if (done >= count.max || done + 1 < count.min) continue;
      repeat(net, net.call(state, member), member, less(count, done + 1), closing);
    }
  }

  Schema schema_;
  Notation notation_;
  Budget& budget_;
  Rules rules_{1};
  std::deque<std::pair<int, Shapes>> unwritten_;
  int gap_ = 0;
  int character_ = 0;
  std::map<Terms, int> values_;
  std::map<Dfa, int> leaves_;
  std::map<std::pair<int64_t, int64_t>, int> strings_;
  std::map<std::pair<NumberLimits, NumberForms>, Dfa> numbers_;
};

}  // namespace

Rules json_rules(std::string_view schema, bool after_text, Budget& budget) {
  Writer writer(schema, {}, budget);
  Network root(budget);
  root.call_to(after_text ? root.blank(Rule::start) : Rule::start,
               writer.value(writer.schema().root()), {1, 1}, Rule::end);
  return writer.finish(root.take());
}

std::unique_ptr<ValueRules> value_rules(std::string_view schema, const Notation& notation,
                                        Budget& budget) {
  return std::make_unique<Writer>(schema, notation, budget);
}

}  // namespace lockstep::grammar
