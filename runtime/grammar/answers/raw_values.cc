#include "runtime/grammar/answers/raw_values.h"

#include <string>
#include <utility>

#include "runtime/calls/parameter_types.h"
#include "runtime/grammar/regex/regex.h"
#include "runtime/grammar/regex/spelling.h"

namespace lockstep::grammar {
namespace {

using Kind = chat::Part::Kind;
using Types = chat::ParameterTypes;

// Up to this length, each has its own states.
constexpr int64_t short_string = 64;

unsigned shape_types(unsigned types) {
  constexpr std::pair<unsigned, unsigned> same[] = {
      {Types::null, Shape::null},       {Types::boolean, Shape::yes | Shape::no},
      {Types::integer, Shape::integer}, {Types::fraction, Shape::fraction},
      {Types::array, Shape::array},     {Types::object, Shape::object}};
  unsigned found = 0;
  for (const auto& [type, in_shape] : same) {
    if (types & type) found |= in_shape;
  }
  return found;
}

}  // namespace

int RawValues::rule(const Terms& terms, unsigned types, const chat::Part& slot,
                    std::string_view close) {
  if (slot.kind == Kind::string_value) types = Types::string;
  if (slot.kind == Kind::json_value) types = Types::any & ~Types::string;
  Network net(budget_);
  if (terms.empty() && slot.kind == Kind::value) {  // However it is read, it fits.
    add_string(net, {}, 0, slot.text, close);
    return values_.add(net.take());
  }
  Shapes others;
  for (Shape& shape : values_.shapes_of(terms)) {
    if ((types & Types::string) && (shape.types & Shape::string)) {
      add_string(net, shape, types & ~Types::string, slot.text, close);
    }
    shape.types &= shape_types(types);
    if (shape.types != 0) others.push_back(std::move(shape));
  }
  if (!others.empty()) {
    const int value = net.call(net.text(Rule::start, slot.text), values_.any_of(std::move(others)));
    net.join(net.text(net.text(value, slot.text), close), Rule::end);
  }
  return values_.add(net.take());
}

void RawValues::add_string(Network& net, const Shape& shape, unsigned other_types,
                           std::string_view pad, std::string_view close) {
  const Count length = shape.length;
  const bool is_long = length.max == unlimited
                           ? length.min > short_string
                           : length.max > short_string && length.min < length.max;
  if (!shape.texts && is_long && (other_types & ~Types::null) == 0) {
    if (!character_) {
      character_ = values_.add({.leaf = Notation{.quote = close}.character(budget_),
                                .followers = {""},
                                .is_character = true});
    }
    // The last of these may be the padding.
    const int closing = net.state();
    net.call_to(net.text(Rule::start, pad), character_, {length.min + std::ssize(pad), length.max},
                closing);
    net.join(net.text(closing, close), Rule::end);
    return;
  }
  Dfa texts = with_length(shape.texts ? *shape.texts : any_text(), length, budget_);
  if (!shape.texts && (length.min > 1 || length.max != unlimited)) {
    // Or else each length would need a state for each byte of the marker.
    const std::string start = bytes_regex(close.substr(0, 1));
    const std::string early = fmt::format("^[^{0}]{{0,{1}}}{0}", start, length.min - 1);
    const std::string& regex = length.max == unlimited ? early : start;
    texts = without(texts, containing(regex, Reading::wide, budget_), budget_);
  }
  if (other_types != 0) texts = without(texts, lookalikes(other_types), budget_);
  if (texts.empty()) return;
  const auto [known, is_new] = strings_.try_emplace(texts);
  if (is_new) {
    const Dfa bytes =
        both(as_utf8(texts, budget_), bytes_avoiding(bytes_regex(close), budget_), budget_);
    known->second =
        values_.add({.leaf = enclosed(pad, bytes, fmt::format("{}{}", pad, close), budget_),
                     .followers = {""}});
  }
  net.call_to(Rule::start, known->second, {1, 1}, Rule::end);
}

const Dfa& RawValues::lookalikes(unsigned types) {
  constexpr std::pair<unsigned, std::string_view> spellings[] = {
      {Types::null, "(null|None)$"}, {Types::boolean, "([tT]rue|[fF]alse)$"},
      {Types::integer, "-?[0-9]+$"}, {Types::fraction, "-?[0-9][-+.0-9Ee]*$"},
      {Types::array, R"(\[)"},       {Types::object, R"(\{)"}};
  const auto [known, is_new] = lookalikes_.try_emplace(types);
  if (is_new) {
    std::string regex;
    for (const auto& [type, spelling] : spellings) {
      if (types & type) regex += fmt::format("|^{}", spelling);
    }
    known->second = containing(regex.substr(1), Reading::wide, budget_);
  }
  return known->second;
}

}  // namespace lockstep::grammar
