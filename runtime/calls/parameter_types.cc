#include "runtime/calls/parameter_types.h"

#include <nlohmann/json.hpp>
#include <set>
#include <vector>

namespace lockstep::chat {
namespace {

using enum ParameterTypes::Type;

constexpr int kMaxDepth = 32;
/// Each takes a search of the document.
constexpr size_t kMaxReferences = 1024;

/// Null if there is none.
const Json* member(const Json& schema, const char* key) {
  const auto found = schema.find(key);
  return found == schema.end() ? nullptr : &*found;
}

unsigned type_named(const Json& name) {
  static const std::map<std::string, unsigned> types = {
      {"null", null},       {"boolean", boolean},
      {"integer", integer}, {"number", integer | fraction},
      {"string", string},   {"array", array},
      {"object", object}};
  const auto found = name.is_string() ? types.find(name.get<std::string>()) : types.end();
  return found == types.end() ? unsigned{any} : found->second;
}

unsigned type_of(const Json& value) {
  return value.is_number_integer() ? unsigned{integer} : type_named(value.type_name());
}

class Reader {
 public:
  explicit Reader(const Json& document) : document_(document) {}

  /// Null unless the schema has a reference that can be followed.
  const Json* target_of(const Json& schema) {
    const Json* reference = member(schema, "$ref");
    if (!reference || !reference->is_string() || targets_.size() >= kMaxReferences) return nullptr;
    const auto [known, is_new] = targets_.try_emplace(reference->get<std::string>(), nullptr);
    if (!is_new || !known->first.starts_with('#')) return known->second;
    try {
      return known->second = &document_.at(Json::json_pointer(known->first.substr(1)));
    } catch (const Json::exception&) {
      return nullptr;
    }
  }

  unsigned types(const Json& schema, int depth = 0) {
    if (!schema.is_object() || depth > kMaxDepth) return any;
    const auto [known, is_new] = types_.try_emplace(&schema, any);
    if (is_new) known->second = read(schema, depth);
    return known->second;
  }

 private:
  unsigned read(const Json& schema, int depth) {
    const auto nested = [&](const Json& part) { return types(part, depth + 1); };
    unsigned found = any;
    // A value that is no list is its own only item.
    const auto among = [&](const char* key, const auto& types_of) {
      const Json* items = member(schema, key);
      if (!items || items->is_null()) return;
      unsigned some = 0;
      for (const Json& item : *items) some |= types_of(item);
      found &= some;
    };
    among("type", type_named);
    among("enum", type_of);
    among("anyOf", nested);
    among("oneOf", nested);
    if (const Json* value = member(schema, "const")) found &= type_of(*value);
    if (const Json* parts = member(schema, "allOf")) {
      for (const Json& part : *parts) found &= nested(part);
    }
    // Under an id of its own, a reference starts from elsewhere.
    const Json* target = schema.contains("$id") ? nullptr : target_of(schema);
    if (target) found &= nested(*target);
    if (const Json* nullable = member(schema, "nullable"); nullable && *nullable == true) {
      found |= null;
    }
    return found == 0 ? unsigned{any} : found;
  }

  const Json& document_;
  std::map<std::string, const Json*> targets_;
  std::map<const Json*, unsigned> types_;
};

}  // namespace

ParameterTypes::ParameterTypes(const Json& parameters, const Json& document) {
  Reader reader(document);
  std::set<const Json*> seen;
  unsigned others = 0;
  for (std::vector<const Json*> pending{&parameters}; !pending.empty();) {
    const Json* schema = pending.back();
    pending.pop_back();
    if (!schema || !schema->is_object() || !seen.insert(schema).second) continue;
    if (const Json* properties = member(*schema, "properties")) {
      for (const auto& entry : properties->items()) {
        declared_[entry.key()] |= reader.types(entry.value());
      }
    }
    if (const Json* patterns = member(*schema, "patternProperties")) {
      for (const Json& value : *patterns) others |= reader.types(value);
    }
    if (const Json* rest = member(*schema, "additionalProperties"); rest && *rest != false) {
      others |= reader.types(*rest);
    }
    pending.push_back(reader.target_of(*schema));
    for (const char* key : {"allOf", "anyOf", "oneOf"}) {
      if (const Json* parts = member(*schema, key)) {
        for (const Json& part : *parts) pending.push_back(&part);
      }
    }
  }
  if (others != 0) others_ = others;
}

}  // namespace lockstep::chat
