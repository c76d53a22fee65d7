#include "runtime/grammar/answers/call_rules.h"

#include <algorithm>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "runtime/calls/parameter_types.h"
#include "runtime/grammar/answers/raw_values.h"
#include "runtime/grammar/regex/regex.h"
#include "runtime/grammar/regex/spelling.h"
#include "runtime/grammar/schema/json_rules.h"
#include "runtime/grammar/schema/network.h"
#include "runtime/grammar/schema/object_keys.h"

namespace lockstep::grammar {
namespace {

using chat::Part;
using Kind = Part::Kind;
using Parts = std::span<const Part>;

Notation notation_of(const chat::CallFormat& format) {
  Notation notation{.quote = format.quote};
  for (const chat::Graph::Step& step : format.graph.steps) {
    if (is_value(step.kind)) notation.barred = format.graph.steps[step.next[0]].text;
  }
  return notation;
}

class CallWriter {
 public:
  CallWriter(const chat::CallFormat& format, std::string_view schema, bool parallel, Budget& budget)
      : format_(format),
        parallel_(parallel),
        budget_(budget),
        values_(value_rules(schema, notation_of(format), budget)),
        schema_(values_->schema()),
        raw_values_(*values_, budget) {}

  CallRules write() {
    Network root(budget_);
    root.join(write(root, format_.pattern, Rule::start), Rule::end);
    return {values_->finish(root.take()), std::move(whole_)};
  }

 private:
  struct Tool {
    Terms arguments;
    chat::ParameterTypes types;
  };
  // A key that the schema names, or else any of some keys.
  struct Member {
    const std::string* key;
    const ExtraKeys* extra;
    Terms value;
  };

  // Returns the state after the parts.
  int write(Network& net, Parts parts, int at) {
    for (; !parts.empty(); parts = parts.subspan(1)) {
      const Part& part = parts[0];
      if (part.kind == Kind::name) return net.call(at, each_tool(parts.subspan(1)));
      if (part.kind == Kind::key) {
        at = key(net, parts[1].text, at);
      } else if (is_value(part.kind)) {
        const unsigned types =
            member_->key ? tool_->types.of(*member_->key) : tool_->types.of_others();
        at = net.call(at, raw_values_.rule(member_->value, types, part, parts[1].text));
        parts = parts.subspan(1);
      } else {
        at = write_part(net, part, at);
      }
    }
    return at;
  }

  int write_part(Network& net, const Part& part, int at) {
    switch (part.kind) {
      case Kind::text:
        return marker(net, part.text, at);
      case Kind::gap:
        return part.text.empty() ? at : net.maybe(at, part.text);
      case Kind::word:
        return net.call(at, word(part.text));
      case Kind::object:
        return net.call(at, values_->value(schema_.root()));
      case Kind::arguments:
        return net.call(at, values_->value(tool_->arguments));
      case Kind::done:
        if (!tool_) whole_.push_back(at);
        return at;
      case Kind::either: {
        const int after = net.state();
        for (const chat::Pattern& branch : part.branches) net.join(write(net, branch, at), after);
        return after;
      }
      case Kind::parameters: {
        const int after = net.state();
        for (const Shape& shape : schema_.shapes(tool_->arguments)) {
          if (shape.types & Shape::object) parameters(net, part.branches[0], shape, at, after);
        }
        return after;
      }
      case Kind::calls: {
        const int first = net.state();
        net.join(at, first);
        const int after = write(net, part.branches[0], first);
        if (parallel_) net.join(write(net, part.branches[1], after), first);
        return after;
      }
      default:
        return at;
    }
  }

  // Every state costs a mask, so the tools and their keys share the states of a long marker.
  int marker(Network& net, std::string_view text, int at) {
    if (!tool_ || text.size() < 4) return net.text(at, text);
    int& rule = markers_[text];
    if (!rule) {
      Network own(budget_);
      own.join(own.text(Rule::start, text), Rule::end);
      rule = values_->add(own.take());
    }
    return net.call(at, rule);
  }

  int word(std::string_view regex) {
    int& rule = markers_[regex];
    if (!rule) rule = values_->add({.leaf = matching(regex, budget_), .followers = {""}});
    return rule;
  }

  // The rule for any tool's name, and the parts that follow it.
  int each_tool(Parts parts) {
    Network net(budget_);
    for (const Shape& call : schema_.shapes(schema_.root())) {
      const Terms names = call.member("name", Reading::narrow);
      const Json* name = names.size() == 1 && names[0].node->contains("const")
                             ? &names[0].node->at("const")
                             : nullptr;
      Tool tool{call.member(std::string(format_.arguments_key), Reading::narrow)};
      if (!name || !name->is_string() || tool.arguments.empty()) {
        refuse(R"(a call in the format {} needs a "name" that is a "const", and "arguments")",
               format_.names[0]);
      }
      if (format_.graph.find(Kind::value)) {
        tool.types = {*tool.arguments[0].node, *schema_.root()[0].node};
      }
      tool_ = &tool;
      net.join(write(net, parts, net.text(Rule::start, name->get<std::string>())), Rule::end);
      tool_ = nullptr;
    }
    return values_->add(net.take());
  }

  int key(Network& net, std::string_view end, int at) {
    if (const std::string* key = member_->key) {
      const bool holds_end = (*key + std::string(end)).find(end) < key->size();
      return holds_end ? net.state() : net.text(at, *key);
    }
    const Dfa keys = as_utf8(member_->extra->keys.value_or(any_text()), budget_);
    const auto [known, is_new] = keys_.try_emplace(keys);
    if (is_new) {
      const Dfa plain = bytes_avoiding(bytes_regex(end.substr(0, 1)), budget_);
      known->second = values_->add({.leaf = without_empty(both(keys, plain, budget_), budget_),
                                    .followers = {std::string(end)}});
    }
    return net.call(at, known->second);
  }

  int member(Network& net, Parts parts, const Member& member, int at) {
    member_ = &member;
    const int after = write(net, parts, at);
    member_ = nullptr;
    return after;
  }

  // The declared keys come in the schema's order, and then any others. To meet a limit on their
  // count, the first optional ones are required or the last ones left out.
  void parameters(Network& net, Parts parts, const Shape& shape, int at, int after) {
    const std::set<std::string> required(shape.required.begin(), shape.required.end());
    const auto [keys, more] = keys_of(shape, schema_, budget_);
    const auto is_required = [&](const std::string& key) { return required.contains(key); };
    int64_t most = std::ssize(required);
    const Count count = shape.member_count;
    if (std::ranges::count_if(keys, is_required) < most || most > count.max) return;
    for (const std::string& key : keys) {
      if (!is_required(key) && most == count.max) continue;
      const bool is_optional = !is_required(key) && most++ >= count.min;
      const int next = net.state();
      if (is_optional) net.join(at, next);
      net.join(member(net, parts, {&key, nullptr, shape.member(key, Reading::narrow)}, at), next);
      at = next;
    }
    if (most >= count.min) net.join(at, after);
    if (most + 1 < count.min || most == count.max) return;
    const int loop = net.state();
    net.join(at, loop);
    for (const ExtraKeys& extra : more) {
      const int written = member(net, parts, {nullptr, &extra, extra.value}, loop);
      net.join(written, after);
      if (count.max == unlimited) net.join(written, loop);
    }
  }

  const chat::CallFormat& format_;
  bool parallel_;
  Budget& budget_;
  std::unique_ptr<ValueRules> values_;
  Schema& schema_;
  RawValues raw_values_;
  const Tool* tool_ = nullptr;
  const Member* member_ = nullptr;
  std::vector<int> whole_;
  std::map<std::string_view, int> markers_;
  std::map<Dfa, int> keys_;
};

}  // namespace

CallRules call_rules(const chat::CallFormat& format, std::string_view schema, bool parallel,
                     Budget& budget) {
  return CallWriter(format, schema, parallel, budget).write();
}

}  // namespace lockstep::grammar
