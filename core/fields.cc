#include "core/fields.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/fail.h"

namespace lockstep {
namespace {

/// Takes 16.0 as well as 16: some languages have only the one kind of number.
std::optional<int> to_int(const Json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  const bool fits =
      number >= std::numeric_limits<int>::min() && number <= std::numeric_limits<int>::max();
  if (!fits || number != std::trunc(number)) return std::nullopt;
  return static_cast<int>(number);
}

std::string join_parts(const Json& parts, const std::string& name) {
  std::string joined;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0) joined += '\n';
    if (parts[i].is_string()) {
      joined += parts[i].get_ref<const std::string&>();
      continue;
    }
    const Fields part(parts[i], fmt::format("{}[{}]", name, i));
    const Json* type = part.find("type");
    if (!type) reject_missing(part.name_of("type"));
    if (*type != "text") reject_type(part.name_of("type"), *type, "\"text\"");
    const std::optional<std::string> text = part.text("text");
    if (!text) reject_missing(part.name_of("text"));
    joined += *text;
  }
  return joined;
}

}  // namespace

std::string describe(const Json& value) {
  constexpr size_t kLongest = 100;
  if (value.is_array()) return value.empty() ? "an empty list" : "a list";
  if (value.is_object()) return "an object";
  if (value.is_string() && value.get_ref<const std::string&>().size() > kLongest) {
    return to_text(value.get_ref<const std::string&>().substr(0, kLongest) + "...");
  }
  return to_text(value);
}

void reject_type(const std::string& field, const Json& value, std::string_view expected) {
  reject_field(field, "{} must be {}, but is {}", field.empty() ? "the request body" : field,
               expected, describe(value));
}

void reject_missing(const std::string& field) { reject_field(field, "{} is required", field); }

Json parse_json_field(std::string_view text, const std::string& field) {
  try {
    return parse_json(text, field);
  } catch (const Error& error) {
    throw Error(error.code(), error.what(), field);
  }
}

float as_number(const Json& value, const std::string& field) {
  if (!value.is_number()) reject_type(field, value, "a number");
  const auto number = value.get<double>();
  if (std::abs(number) > std::numeric_limits<float>::max()) {
    reject_type(field, value, "a number within the range of float32");
  }
  return static_cast<float>(number);
}

std::vector<TokenId> as_token_ids(const Json& value, const std::string& field) {
  if (!value.is_array()) reject_type(field, value, "a list of token ids");
  std::vector<TokenId> tokens;
  tokens.reserve(value.size());
  for (const Json& item : value) {
    const std::optional<int> token = to_int(item);
    if (!token) reject_field(field, "{} holds {}, which is not a token id", field, describe(item));
    tokens.push_back(*token);
  }
  return tokens;
}

Fields::Fields(const Json& object, std::string name) : object_(&object), name_(std::move(name)) {
  if (!object.is_object()) reject_type(name_, object, "an object");
}

const Json* Fields::find(std::string_view key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

std::string Fields::name_of(std::string_view key) const {
  return name_.empty() ? std::string(key) : fmt::format("{}.{}", name_, key);
}

std::optional<bool> Fields::flag(std::string_view key) const {
  const Json* value = find(key);
  if (!value) return std::nullopt;
  if (!value->is_boolean()) reject_type(name_of(key), *value, "true or false");
  return value->get<bool>();
}

std::optional<int> Fields::integer(std::string_view key) const {
  const Json* value = find(key);
  if (!value) return std::nullopt;
  const std::optional<int> result = to_int(*value);
  if (!result) reject_type(name_of(key), *value, "a 32-bit integer");
  return result;
}

std::optional<uint64_t> Fields::bits(std::string_view key) const {
  const Json* value = find(key);
  if (!value) return std::nullopt;
  if (value->is_number_integer()) return value->get<uint64_t>();
  const std::optional<int> result = to_int(*value);
  if (!result) reject_type(name_of(key), *value, "a 64-bit integer");
  return static_cast<uint64_t>(*result);
}

std::optional<float> Fields::number(std::string_view key) const {
  const Json* value = find(key);
  if (!value) return std::nullopt;
  return as_number(*value, name_of(key));
}

std::optional<std::string> Fields::text(std::string_view key) const {
  const Json* value = find(key);
  if (!value) return std::nullopt;
  if (!value->is_string()) reject_type(name_of(key), *value, "a string");
  return value->get<std::string>();
}

std::vector<std::string> Fields::texts(std::string_view key) const {
  const Json* value = find(key);
  if (!value) return {};
  if (value->is_string()) return {value->get<std::string>()};
  const std::string name = name_of(key);
  if (!value->is_array()) reject_type(name, *value, "a string or a list of strings");
  std::vector<std::string> result;
  for (const Json& item : *value) {
    if (!item.is_string()) {
      reject_field(name, "{} holds {}, which is not a string", name, describe(item));
    }
    result.push_back(item.get<std::string>());
  }
  return result;
}

std::optional<std::string> Fields::content(std::string_view key) const {
  const Json* value = find(key);
  if (!value) return std::nullopt;
  if (value->is_array()) return join_parts(*value, name_of(key));
  if (!value->is_string()) reject_type(name_of(key), *value, "a string or a list of text parts");
  return value->get<std::string>();
}

std::optional<std::vector<TokenId>> Fields::token_ids(std::string_view key) const {
  const Json* value = find(key);
  if (!value) return std::nullopt;
  return as_token_ids(*value, name_of(key));
}

std::optional<Fields> Fields::object(std::string_view key) const {
  const Json* value = find(key);
  if (!value) return std::nullopt;
  return Fields(*value, name_of(key));
}

}  // namespace lockstep
