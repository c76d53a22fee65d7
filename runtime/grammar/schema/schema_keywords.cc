// What each keyword of a JSON Schema means, as shapes.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "runtime/grammar/regex/regex.h"
#include "runtime/grammar/schema/formats.h"
#include "runtime/grammar/schema/schema.h"

namespace lockstep::grammar {
namespace {

// Every other keyword of drafts 3 to 2020-12 is either enforced or only an annotation.
constexpr std::string_view unsupported_keywords[] = {"$dynamicRef",
                                                     "$recursiveRef",
                                                     "contains",
                                                     "contentSchema",
                                                     "dependencies",
                                                     "dependentRequired",
                                                     "dependentSchemas",
                                                     "disallow",
                                                     "divisibleBy",
                                                     "else",
                                                     "extends",
                                                     "if",
                                                     "maxContains",
                                                     "minContains",
                                                     "then",
                                                     "unevaluatedItems",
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

const Json::object_t& entries(const Json& object) {
  return object.get_ref<const Json::object_t&>();
}
const std::string& text_of(const Json& text) { return text.get_ref<const std::string&>(); }

// The shape whose only value this is.
Shape literal(const Json& value, Budget& budget) {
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

}  // namespace

// Reads one subschema that is an object.
class Schema::Reader {
 public:
  Reader(Schema& schema, const Json& node, Reading reading)
      : schema_(schema), budget_(schema.budget_), node_(node), reading_(reading) {}

  Shapes read() {
    for (const std::string_view keyword : unsupported_keywords) {
      if (find(keyword)) cannot(keyword, "that keyword is not supported; remove it");
    }
    read_type();
    read_numbers();
    if (own_.types & Shape::string) read_strings();
    read_arrays();
    read_objects();

    Shapes result = both({Shape()}, {own_}, budget_);
    const auto require = [&](const Shapes& shapes) { result = both(result, shapes, budget_); };
    if (const Json* reference = find("$ref", &Json::is_string, "a string")) {
      require(shapes_of(schema_.resolve(node_, text_of(*reference))));
    }
    if (const Json* value = find("const")) require({literal(*value, budget_)});
    if (const Json* values = find("enum", &Json::is_array, "a list")) require(enumerated(*values));
    if (const Json* parts = subschemas("allOf")) {
      for (const Json& part : *parts) require(shapes_of(part));
    }
    if (const Json* parts = subschemas("anyOf")) require(any_of(*parts));
    if (const Json* parts = subschemas("oneOf")) {
      result = is_wide() ? both(result, any_of(*parts), budget_) : exactly_one(result, *parts);
    }
    if (const Json* other = subschema("not")) {
      if (*other == true || (other->is_object() && other->empty())) return {};  // As Zod's `never`.
      if (is_wide()) cannot("not", R"(it is inside a "not" or a "oneOf"; move it out)");
      result = excluding(std::move(result), *other, "not");
      if (result.empty()) cannot("not", "no value is sure to be left; remove it");
    }
    return result;
  }

 private:
  bool is_wide() const { return reading_ == Reading::wide; }
  const Shapes& shapes_of(const Json& part) { return schema_.expand({&part}, reading_); }

  [[noreturn]] void cannot(std::string_view keyword, std::string_view why) const {
    cannot_enforce(schema_.name(node_, keyword), "{}", why);
  }
  [[noreturn]] void malformed(std::string_view keyword, std::string_view expected) const {
    refuse("{} must be {}", schema_.name(node_, keyword), expected);
  }

  const Json* find(std::string_view keyword) const {
    budget_.spend(std::ssize(entries(node_)));
    for (const auto& [key, value] : entries(node_)) {
      if (key == keyword) return &value;
    }
    return nullptr;
  }

  const Json* find(std::string_view keyword, bool (Json::*test)() const,
                   std::string_view expected) const {
    const Json* value = find(keyword);
    if (value && !(value->*test)()) malformed(keyword, expected);
    return value;
  }

  static bool is_schema(const Json& value) { return value.is_object() || value.is_boolean(); }

  const Json* subschema(std::string_view keyword) const {
    const Json* value = find(keyword);
    if (value && !is_schema(*value)) malformed(keyword, "a schema");
    return value;
  }

  const Json* subschemas(std::string_view keyword, bool by_name = false) const {
    const Json* list = find(keyword);
    if (list && !((by_name ? list->is_object() : list->is_array()) &&
                  std::all_of(list->begin(), list->end(), is_schema))) {
      malformed(keyword, by_name ? "an object of schemas" : "a list of schemas");
    }
    return list;
  }

  Count read_count(std::string_view min_keyword, std::string_view max_keyword) const {
    const auto read = [&](std::string_view keyword, int64_t otherwise) {
      const Json* value = find(keyword, &Json::is_number, "a whole number");
      if (!value) return otherwise;
      const Number number = number_of(*value);
      if (number < 0 || !is_integer(number)) malformed(keyword, "a whole number, 0 or more");
      return static_cast<int64_t>(std::min<Number>(number, unlimited));
    };
    return {read(min_keyword, 0), read(max_keyword, unlimited)};
  }

  void read_type() {
    const Json* type = find("type");
    if (!type) return;
    own_.types = 0;
    if (type->is_null() || type->is_object()) malformed("type", "a JSON type, or a list of them");
    for (const Json& name : *type) {
      const auto* known = std::ranges::find_if(type_names, [&](auto& entry) {
        return name.is_string() && text_of(name) == entry.first;
      });
      if (known == std::end(type_names)) {
        malformed("type", "null, boolean, integer, number, string, array or object");
      }
      own_.types |= known->second;
    }
  }

  void read_bound(std::optional<Bound> NumberLimits::* side, std::string_view keyword,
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

  void read_numbers() {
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

  void read_strings() {
    own_.length = read_count("minLength", "maxLength");
    const auto require = [&](Dfa texts) {
      if (own_.texts) texts = both(*own_.texts, texts, budget_);
      own_.texts = std::make_shared<Dfa>(std::move(texts));
    };
    if (const Json* pattern = find("pattern", &Json::is_string, "a string")) {
      const Budget::Subject subject(budget_, schema_.name(node_, "pattern"));
      require(containing(text_of(*pattern), reading_, budget_));
    }
    // Some validators check formats and some do not.
    if (const Json* name = find("format"); name && !is_wide()) {
      const std::optional<Format> format = find_format(text_of(*name));
      if (!format) cannot("format", to_text(*name) + R"( is unknown; use a "pattern")");
      if (!format->regex.empty()) require(matching(format->regex, budget_));
      own_.length.narrow({.max = format->max_length});
    }
  }

  void read_arrays() {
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

  void read_objects() {
    own_.member_count = read_count("minProperties", "maxProperties");
    own_.counts_members = &node_;
    if (const Json* keys = subschema("propertyNames")) own_.keys = {{keys}};
    if (const Json* keys = find("required", &Json::is_array, "a list of strings")) {
      for (const Json& key : *keys) {
        if (!key.is_string()) malformed("required", "a list of strings");
        own_.required.push_back(text_of(key));
      }
    }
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

  Shapes enumerated(const Json& values) {
    const Budget::Subject subject(budget_, schema_.name(node_, "enum"));
    Shapes shapes;
    std::vector<std::string> texts;
    for (const Json& value : values) {
      value.is_string() ? texts.push_back(text_of(value))
                        : shapes.push_back(literal(value, budget_));
    }
    if (texts.empty()) return shapes;
    shapes.push_back({.types = Shape::string});
    shapes.back().texts = std::make_shared<Dfa>(one_of(texts, budget_));
    return shapes;
  }

  Shapes any_of(const Json& parts) {
    Shapes result;
    for (const Json& part : parts) {
      for (const Shape& shape : shapes_of(part)) {
        budget_.spend(shape.weight());
        result.push_back(shape);
      }
    }
    return result;
  }

  Shapes excluding(Shapes shapes, const Json& other, std::string_view keyword) {
    const Contradictory contradictory = [&](const Terms& terms) {
      return schema_.shapes(terms, Reading::wide).empty();
    };
    for (const Shape& unwanted : schema_.expand({&other}, Reading::wide)) {
      Shapes rest;
      for (const Shape& shape : shapes) {
        std::optional<Shapes> parts = without(shape, unwanted, contradictory, budget_);
        if (!parts) {
          cannot(keyword, keyword == "not" ? "it reaches too deep into the value; remove it"
                                           : R"(its branches overlap; use "anyOf", or give each a )"
                                             R"(property with its own "const")");
        }
        std::ranges::move(*parts, std::back_inserter(rest));
      }
      shapes = std::move(rest);
    }
    return shapes;
  }

  Shapes exactly_one(Shapes context, const Json& parts) {
    const Budget::Subject subject(budget_, schema_.name(node_, "oneOf"));
    // Pydantic leaves a tag that has a default out of `required`, and yet needs it.
    const Json* discriminator = find("discriminator");
    if (discriminator && discriminator->is_object()) {
      for (const auto& [key, tag] : entries(*discriminator)) {
        if (key != "propertyName" || !tag.is_string()) continue;
        for (Shape& shape : context) shape.required.push_back(text_of(tag));
      }
    }
    Shapes result;
    for (const Json& part : parts) {
      Shapes shapes = both(context, shapes_of(part), budget_);
      for (const Json& other : parts) {
        if (&other != &part) shapes = excluding(std::move(shapes), other, "oneOf");
      }
      std::ranges::move(shapes, std::back_inserter(result));
    }
    if (result.empty()) cannot("oneOf", R"(no value is sure to fit just one branch; use "anyOf")");
    return result;
  }

  Schema& schema_;
  Budget& budget_;
  const Json& node_;
  Reading reading_;
  Shape own_;
};

Shapes Schema::read(Term term, Reading reading) {
  if (term.is_literal) return {literal(*term.node, budget_)};
  return Reader(*this, *term.node, reading).read();
}

}  // namespace lockstep::grammar
