// The keywords of a JSON Schema that limit the value itself, as shapes.

#include <algorithm>
#include <cmath>
#include <functional>

#include "runtime/grammar/regex/regex.h"
#include "runtime/grammar/schema/formats.h"
#include "runtime/grammar/schema/reader.h"

namespace lockstep::grammar {
namespace {

// Every other keyword of drafts 3 to 2020-12 is either enforced or only an annotation.
constexpr std::string_view unsupported_keywords[] = {
    "$dynamicRef",          "$recursiveRef", "contains",    "contentSchema", "disallow",
    "divisibleBy",          "extends",       "maxContains", "minContains",   "unevaluatedItems",
    "unevaluatedProperties"};

constexpr std::pair<std::string_view, unsigned> type_names[] = {
    {"null", Shape::null},     {"boolean", Shape::yes | Shape::no}, {"integer", Shape::integer},
    {"number", Shape::number}, {"string", Shape::string},           {"array", Shape::array},
    {"object", Shape::object}};

Number number_of(const Json& value) {
  if (value.is_number_unsigned()) return static_cast<Number>(value.get<uint64_t>());
  if (value.is_number_integer()) return static_cast<Number>(value.get<int64_t>());
  return value.get<double>();
}

}  // namespace

Shape Schema::Reader::literal(const Json& value, Budget& budget) {
  static const Json nothing = false;
  Shape shape;
  const auto size = static_cast<int64_t>(value.size());
  if (value.is_null()) {
    shape.types = Shape::null;
  } else if (value.is_boolean()) {
    shape.types = value.get<bool>() ? Shape::yes : Shape::no;
  } else if (value.is_number()) {
    const Number number = number_of(value);
    if (value.is_number_float() && std::abs(number) >= 0x1p63L) {
      cannot_enforce(fmt::format(R"(a "const" or "enum" of {})", to_text(value)),
                     "it does not fit in 64 bits");
    }
    shape.types = is_integer(number) ? Shape::integer : Shape::fraction;
    shape.numbers.low = shape.numbers.high = Bound{number};
  } else if (value.is_string()) {
    shape.types = Shape::string;
    shape.texts = std::make_shared<Dfa>(one_of({&text_of(value), 1}, budget));
  } else if (value.is_array()) {
    shape.types = Shape::array;
    shape.item_count = {size, size};
    for (const Json& item : value) shape.first_items.push_back({{&item, true}});
  } else {
    auto members = std::make_shared<Members>();
    for (const auto& [key, member] : entries(value)) {
      members->names.push_back(key);
      members->named.emplace(key, Term{&member, true});
    }
    members->others = Term{&nothing};
    shape.types = Shape::object;
    shape.required = members->names;
    shape.members = {members};
  }
  budget.spend(shape.weight());
  return shape;
}

Shapes Schema::Reader::read() {
  for (const std::string_view keyword : unsupported_keywords) {
    if (!is_wide() && find(keyword)) cannot(keyword, "that keyword is not supported; remove it");
  }
  read_type();
  read_numbers();
  if (own_.types & Shape::string) read_strings();
  read_arrays();
  read_objects();
  require({own_});
  if (const Json* reference = find("$ref", &Json::is_string, "a string")) {
    require(shapes_of(schema_.resolve(node_, text_of(*reference))));
  }
  if (const Json* value = find("const")) require({literal(*value, budget_)});
  if (const Json* values = find("enum", &Json::is_array, "a list")) require(enumerated(*values));
  read_combinators();
  return std::move(result_);
}

const Json* Schema::Reader::find(std::string_view keyword) const {
  budget_.spend(std::ssize(entries(node_)));
  for (const auto& [key, value] : entries(node_)) {
    if (key == keyword) return is_wide() && schema_.skips(node_, keyword) ? nullptr : &value;
  }
  return nullptr;
}

const Json* Schema::Reader::find(std::string_view keyword, bool (Json::*test)() const,
                                 std::string_view expected) const {
  const Json* value = find(keyword);
  if (value && !(value->*test)()) malformed(keyword, expected);
  return value;
}

const Json* Schema::Reader::subschema(std::string_view keyword) const {
  const Json* value = find(keyword);
  if (value && !is_schema(*value)) malformed(keyword, "a schema");
  return value;
}

const Json* Schema::Reader::subschemas(std::string_view keyword, bool by_name) const {
  const Json* list = find(keyword);
  if (list && !((by_name ? list->is_object() : list->is_array()) &&
                std::all_of(list->begin(), list->end(), is_schema))) {
    malformed(keyword, by_name ? "an object of schemas" : "a list of schemas");
  }
  return list;
}

std::vector<std::string> Schema::Reader::keys_in(const Json& list, std::string_view keyword) const {
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), std::mem_fn(&Json::is_string))) {
    malformed(keyword, keyword == "required" ? "a list of strings"
                                             : "an object of schemas or of lists of strings");
  }
  return list.get<std::vector<std::string>>();
}

Count Schema::Reader::read_count(std::string_view min_keyword, std::string_view max_keyword) const {
  const auto read = [&](std::string_view keyword, int64_t otherwise) {
    const Json* value = find(keyword, &Json::is_number, "a whole number");
    if (!value) return otherwise;
    const Number number = number_of(*value);
    if (number < 0 || !is_integer(number)) malformed(keyword, "a whole number, 0 or more");
    return static_cast<int64_t>(std::min<Number>(number, unlimited));
  };
  return {read(min_keyword, 0), read(max_keyword, unlimited)};
}

void Schema::Reader::read_type() {
  const Json* type = find("type");
  if (!type) return;
  own_.types = 0;
  if (type->is_null() || type->is_object()) malformed("type", "a JSON type, or a list of them");
  for (const Json& name : *type) {
    const auto* known = std::ranges::find_if(
        type_names, [&](auto& entry) { return name.is_string() && text_of(name) == entry.first; });
    if (known == std::end(type_names)) {
      malformed("type", "null, boolean, integer, number, string, array or object");
    }
    own_.types |= known->second;
  }
}

void Schema::Reader::read_bound(std::optional<Bound> NumberLimits::* side, std::string_view keyword,
                                std::string_view exclusive_keyword) {
  const auto add = [&](const Json& value, bool exclusive) {
    NumberLimits limits;
    limits.*side = Bound{number_of(value), exclusive};
    own_.numbers.narrow(limits);
  };
  const Json* exclusive = find(exclusive_keyword);
  const bool is_flag = exclusive && exclusive->is_boolean();  // As in draft 4.
  if (const Json* value = find(keyword, &Json::is_number, "a number")) {
    add(*value, is_flag && exclusive->get<bool>());
  }
  if (exclusive && !is_flag) add(*find(exclusive_keyword, &Json::is_number, "a number"), true);
}

void Schema::Reader::read_numbers() {
  read_bound(&NumberLimits::low, "minimum", "exclusiveMinimum");
  read_bound(&NumberLimits::high, "maximum", "exclusiveMaximum");
  if (const Json* divisor = find("multipleOf", &Json::is_number, "a number")) {
    if (number_of(*divisor) <= 0) malformed("multipleOf", "above 0");
    own_.numbers.multiple_of = {number_of(*divisor)};
    own_.has_multiples = &node_;
  }
  const Json* format = find("format", &Json::is_string, "a string");
  if (!format || is_wide()) return;
  for (const int bits : {8, 16, 32, 64}) {
    const Number size = std::ldexp(1.0L, bits);
    if (text_of(*format) == fmt::format("int{}", bits)) {
      own_.numbers.narrow({.low = Bound{-size / 2 + (bits == 64)}, .high = Bound{size / 2 - 1}});
    } else if (text_of(*format) == fmt::format("uint{}", bits)) {
      own_.numbers.narrow({.low = Bound{0}, .high = Bound{size - 1}});
    }
  }
}

void Schema::Reader::read_strings() {
  own_.length = read_count("minLength", "maxLength");
  const auto match = [&](Dfa texts) {
    if (own_.texts) texts = both(*own_.texts, texts, budget_);
    own_.texts = std::make_shared<Dfa>(std::move(texts));
  };
  if (const Json* pattern = find("pattern", &Json::is_string, "a string")) {
    const Budget::Subject subject(budget_, schema_.name(node_, "pattern"));
    match(containing(text_of(*pattern), reading_, budget_));
  }
  // Some validators check formats and some do not. To all of them, an unknown one is an annotation.
  const Json* name = is_wide() ? nullptr : find("format");
  if (const std::optional<Format> format = name ? find_format(text_of(*name)) : std::nullopt) {
    match(matching(format->regex, budget_));
    own_.length.narrow({.max = format->max_length});
  }
}

void Schema::Reader::read_arrays() {
  own_.item_count = read_count("minItems", "maxItems");
  const Json* items = find("items");
  const bool is_old_tuple = items && items->is_array();
  if (is_old_tuple && find("prefixItems")) malformed("items", "a schema");
  if (const Json* first = subschemas(is_old_tuple ? "items" : "prefixItems")) {
    for (const Json& item : *first) own_.first_items.push_back({{&item}});
  }
  if (const Json* other = subschema(is_old_tuple ? "additionalItems" : "items")) {
    own_.other_items = {{other}};
  }
  const Json* unique = find("uniqueItems", &Json::is_boolean, "true or false");
  if (unique && unique->get<bool>()) own_.unique_items = &node_;
}

void Schema::Reader::read_objects() {
  own_.member_count = read_count("minProperties", "maxProperties");
  own_.counts_members = &node_;
  if (const Json* keys = subschema("propertyNames")) own_.keys = {{keys}};
  if (const Json* keys = find("required")) own_.required = keys_in(*keys, "required");
  const Json* named = subschemas("properties", true);
  const Json* patterns = subschemas("patternProperties", true);
  const Json* others = subschema("additionalProperties");
  if (!named && !patterns && !others) return;

  auto members = std::make_shared<Members>();
  if (named) {
    for (const auto& [key, value] : entries(*named)) {
      members->names.push_back(key);
      members->named.emplace(key, Term{&value});
    }
  }
  if (patterns) {
    const Budget::Subject subject(budget_, schema_.name(node_, "patternProperties"));
    for (const auto& [regex, value] : entries(*patterns)) {
      Members::Pattern& pattern = members->patterns.emplace_back();
      pattern.surely = containing(regex, Reading::narrow, budget_);
      pattern.maybe = containing(regex, Reading::wide, budget_);
      pattern.value = {&value};
    }
  }
  if (others) members->others = Term{others};
  own_.members = {members};
}

Shapes Schema::Reader::enumerated(const Json& values) {
  const Budget::Subject subject(budget_, schema_.name(node_, "enum"));
  Shapes shapes;
  std::vector<std::string> texts;
  for (const Json& value : values) {
    value.is_string() ? texts.push_back(text_of(value)) : shapes.push_back(literal(value, budget_));
  }
  if (texts.empty()) return shapes;
  shapes.push_back({.types = Shape::string});
  shapes.back().texts = std::make_shared<Dfa>(one_of(texts, budget_));
  return shapes;
}

Shapes Schema::read(Term term, Reading reading) {
  if (term.is_literal) return {Reader::literal(*term.node, budget_)};
  return Reader(*this, *term.node, reading).read();
}

}  // namespace lockstep::grammar
