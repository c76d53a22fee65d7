// The keywords that apply further subschemas to the same value, as shapes.

#include <algorithm>
#include <utility>

#include "runtime/grammar/schema/reader.h"

namespace lockstep::grammar {

void Schema::Reader::require(const Shapes& shapes) {
  const bool multiplies = result_.size() > 1 && shapes.size() > 1;
  result_ = both(result_, shapes, budget_);
  if (multiplies && !is_wide()) schema_.drop_impossible_objects(result_);
}

void Schema::Reader::add_to(Shapes& shapes, const Shapes& more) {
  for (const Shape& shape : more) {
    budget_.spend(shape.weight());
    shapes.push_back(shape);
  }
}

void Schema::Reader::read_combinators() {
  if (const Json* parts = subschemas("allOf")) {
    for (const Json& part : *parts) require(shapes_of(part));
  }
  if (const Json* parts = subschemas("anyOf")) any_of(*parts);
  if (const Json* parts = subschemas("oneOf")) is_wide() ? any_of(*parts) : exactly_one(*parts);
  if (const Json* other = subschema("not")) {
    const Budget::Subject subject(budget_, schema_.name(node_, "not"));
    result_ = schema_.excluding(std::move(result_), {other}, whole_extent(reading_));
    const bool is_never = *other == true || (other->is_object() && other->empty());  // As Zod's.
    if (result_.empty() && !is_never && !is_wide()) {
      cannot("not", "no value is sure to be left; remove it");
    }
  }
  // Some drafts have no such keywords, and a wide reading may always leave one out.
  if (is_wide()) return;
  if (const Json* condition = subschema("if")) conditional(*condition);
  for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) {
    dependencies(keyword);
  }
}

void Schema::Reader::any_of(const Json& parts) {
  Shapes shapes;
  for (const Json& part : parts) add_to(shapes, shapes_of(part));
  require(shapes);
}

void Schema::Reader::exactly_one(const Json& parts) {
  const Budget::Subject subject(budget_, schema_.name(node_, "oneOf"));
  Shapes context = std::exchange(result_, {});
  // Pydantic leaves a tag that has a default out of `required`, and yet needs it.
  const Json* discriminator = find("discriminator");
  if (discriminator && discriminator->is_object()) {
    for (const auto& [key, tag] : entries(*discriminator)) {
      if (key != "propertyName" || !tag.is_string()) continue;
      for (Shape& shape : context) shape.required.push_back(text_of(tag));
    }
  }
  for (const Json& part : parts) {
    Shapes shapes = both(context, shapes_of(part), budget_);
    for (const Json& other : parts) {
      if (&other != &part)
        shapes = schema_.excluding(std::move(shapes), {&other}, Extent::plainest);
    }
    std::ranges::move(shapes, std::back_inserter(result_));
  }
  if (result_.empty()) cannot("oneOf", R"(no value is sure to fit just one branch; use "anyOf")");
}

void Schema::Reader::conditional(const Json& condition) {
  const Json* then = subschema("then");
  const Json* otherwise = subschema("else");
  if (!then && !otherwise) return;
  const Budget::Subject subject(budget_, schema_.name(node_, "if"));
  Shapes failing = schema_.excluding(result_, {&condition}, Extent::most);
  if (otherwise) failing = both(failing, shapes_of(*otherwise), budget_);
  require(shapes_of(condition));
  if (then) require(shapes_of(*then));
  add_to(result_, failing);
  schema_.drop_impossible_objects(result_);
}

void Schema::Reader::dependencies(std::string_view keyword) {
  const Json* by_key = find(keyword, &Json::is_object, "an object");
  if (!by_key) return;
  const Budget::Subject subject(budget_, schema_.name(node_, keyword));
  for (const auto& [key, needs] : entries(*by_key)) {
    Shapes cases{{.types = Shape::object}};
    if (!is_schema(needs)) cases[0].required = keys_in(needs, keyword);
    cases[0].required.insert(cases[0].required.begin(), key);
    if (is_schema(needs)) cases = both(cases, shapes_of(needs), budget_);
    cases.emplace_back().forbidden = {key};
    require(cases);
  }
}

}  // namespace lockstep::grammar
