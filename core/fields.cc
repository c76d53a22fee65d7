#include "core/fields.h"

#include <cfloat>
#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/model_file.h"

namespace lockstep {
namespace {

/// Its address tells a member that is left out from an item that is null.
const Json& left_out() {
  static const Json null;
  return null;
}

/// Python writes numbers that are not finite as bare words, which JSON lacks. This respells them as
/// `transformers` 5 does.
std::string wrap_bare_floats(std::string_view json) {
  std::string wrapped;
  size_t copied = 0;
  bool in_string = false;
  for (size_t at = 0; at < json.size(); ++at) {
    if (json[at] == '"') in_string = !in_string;
    if (json[at] == '\\') ++at;
    if (in_string || at == json.size()) continue;
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (!json.substr(at).starts_with(word)) continue;
      wrapped.append(json.substr(copied, at - copied));
      wrapped += fmt::format(R"({{"__float__":"{}"}})", word);
      copied = at + word.size();
      at = copied - 1;
      break;
    }
  }
  return wrapped.append(json.substr(copied));
}

/// The word in `{"__float__": WORD}`, or else nothing.
std::string_view wrapped_float(const Json& value) {
  const auto word = value.find("__float__");
  if (word == value.end() || value.size() != 1 || !word->is_string()) return {};
  return word->get_ref<const std::string&>();
}

std::optional<double> infinity_in(const Json& value) {
  if (wrapped_float(value) == "Infinity") return HUGE_VAL;
  if (wrapped_float(value) == "-Infinity") return -HUGE_VAL;
  return std::nullopt;
}

std::string shown(const Json& value) {
  if (infinity_in(value) || wrapped_float(value) == "NaN") return std::string(wrapped_float(value));
  return value.is_null() ? "missing" : to_text(value);
}

template <typename T>
bool holds(const Json& value) {
  if constexpr (std::is_same_v<T, bool>) return value.is_boolean();
  if constexpr (std::is_same_v<T, std::string>) return value.is_string();
  if (!value.is_number()) return false;
  if (std::is_floating_point_v<T>) return true;
  if (std::is_same_v<T, uint64_t> && value.is_number_integer()) return true;
  // 16.0 is as good as 16: some languages have only the one kind of number.
  const auto number = value.get<double>();
  return number >= INT_MIN && number <= INT_MAX && number == std::trunc(number);
}

template <typename T>
constexpr std::string_view kKind = "a number";
template <>
constexpr std::string_view kKind<bool> = "true or false";
template <>
constexpr std::string_view kKind<int> = "a 32-bit integer";
template <>
constexpr std::string_view kKind<uint64_t> = "a 64-bit integer";
template <>
constexpr std::string_view kKind<std::string> = "a string";

/// Lists may be long, so their items get no `Fields` of their own.
template <typename T>
std::vector<T> read_list(const Fields& list, std::string_view kind) {
  std::vector<T> values;
  values.reserve(list.json().size());
  for (const Json& item : list.json()) {
    if (!holds<T>(item)) {
      list.complain(fmt::format("holds {}, which is not {}", describe(item), kind));
    }
    values.push_back(item.get<T>());
  }
  return values;
}

template <typename T>
std::vector<T> one_or_list(const Fields& given, std::string_view plural) {
  if (holds<T>(given.json())) return {given.as<T>()};
  if (given && !given.is_list()) given.must_be(fmt::format("{} or a list of {}", kKind<T>, plural));
  return read_list<T>(given, kKind<T>);
}

}  // namespace

struct Fields::File {
  std::string name;
  Json root;
};

Fields::Fields() : value_(&left_out()) {}

Fields::Fields(const Json& object, std::string name) : value_(&object), name_(std::move(name)) {
  as_object();
}

Fields::Fields(std::string file, Json root)
    : file_(std::make_shared<File>(File{std::move(file), std::move(root)})), value_(&file_->root) {
  if (is_object()) return;
  reject("{} must hold a JSON object, not {}; download it again", file_->name, describe(*value_));
}

Fields::Fields(const std::filesystem::path& file)
    : Fields(parse(read_model_text(file.parent_path(), file.filename()), file.string())) {}

Fields Fields::read_if_present(const std::filesystem::path& file) {
  return is_listed(file) ? Fields(file) : Fields();
}

Fields Fields::parse(std::string_view json, const std::string& file) {
  return {file, parse_json(wrap_bare_floats(json), file)};
}

Fields Fields::of(const Json& value, std::string name) {
  return Fields().child(value, std::move(name));
}

Fields Fields::child(const Json& value, std::string name) const {
  Fields child;
  child.file_ = file_;
  child.value_ = &value;
  child.name_ = std::move(name);
  return child;
}

Fields Fields::member(std::string_view key, const Json* value) const {
  return child(value && !value->is_null() ? *value : left_out(),
               fmt::format("{}{}{}", name_, name_.empty() ? "" : ".", key));
}

Fields::operator bool() const { return !value_->is_null(); }
bool Fields::is_text() const { return value_->is_string(); }
bool Fields::is_list() const { return value_->is_array(); }
bool Fields::is_object() const { return value_->is_object(); }

template <typename T>
T Fields::as() const {
  if (std::is_floating_point_v<T> && infinity_in(*value_)) must_be("a finite number");
  if (!holds<T>(*value_)) must_be(kKind<T>);
  if (std::is_same_v<T, float> && std::abs(value_->get<double>()) > FLT_MAX) {
    must_be("a number within the range of float32");
  }
  if constexpr (std::is_same_v<T, uint64_t>) {
    if (value_->is_number_float()) return value_->get<int>();
  }
  return value_->get<T>();
}

template bool Fields::as() const;
template int Fields::as() const;
template uint64_t Fields::as() const;
template float Fields::as() const;
template double Fields::as() const;
template std::string Fields::as() const;

const std::string& Fields::as_text() const {
  if (!is_text()) must_be(kKind<std::string>);
  return value_->get_ref<const std::string&>();
}

int Fields::as_count() const {
  if (!holds<int>(*value_) || *value_ < 0) must_be("a whole number from 0 to 2147483647");
  return value_->get<int>();
}

std::vector<TokenId> Fields::as_token_ids() const {
  if (!is_list()) must_be("a list of token ids");
  return read_list<TokenId>(*this, "a token id");
}

const Fields& Fields::as_object() const {
  if (!is_object()) must_be("an object");
  return *this;
}

std::vector<Fields> Fields::items(std::string_view kind) const {
  if (*this && !is_list()) must_be(kind);
  std::vector<Fields> items;
  for (const Json& item : *value_) {
    items.push_back(child(item, fmt::format("{}[{}]", name_, items.size())));
  }
  return items;
}

std::vector<std::pair<std::string, Fields>> Fields::members() const {
  std::vector<std::pair<std::string, Fields>> members;
  if (*this) {
    for (const auto& [key, value] : as_object().json().get_ref<const Json::object_t&>()) {
      members.emplace_back(key, member(key, &value));
    }
  }
  if (!base_) return members;
  for (auto& behind : base_->members()) {
    if (!value_->contains(behind.first)) members.push_back(std::move(behind));
  }
  return members;
}

void Fields::complain(std::string_view problem) const {
  if (file_) reject("{}: {} {}", file_->name, name_, problem);
  reject_field(name_, "{} {}", name_, problem);
}

void Fields::must_be(std::string_view kind) const {
  if (file_) complain(fmt::format("is {:.200}; it must be {}", shown(*value_), kind));
  if (value_ == &left_out()) complain("is required");
  reject_type(name_, *value_, kind);
}

void Fields::unsupported(std::string_view supported) const {
  complain(fmt::format("is {:.200}, which is not supported; use {}", shown(*value_), supported));
}

Fields Fields::over(const Fields& base) const {
  Fields layered = *this;
  layered.base_ = std::make_shared<const Fields>(base_ ? base_->over(base) : base);
  return layered;
}

std::vector<std::string> Fields::keys() const {
  std::vector<std::string> keys;
  for (auto& [key, value] : members()) keys.push_back(std::move(key));
  return keys;
}

std::pair<const Fields*, const Json*> Fields::locate(std::string_view key) const {
  for (const Fields* layer = this; layer; layer = layer->base_.get()) {
    if (layer->value_ == &left_out()) continue;
    const Json& object = layer->as_object().json();
    if (const auto found = object.find(key); found != object.end()) return {layer, &*found};
  }
  return {this, nullptr};
}

Fields Fields::operator[](std::string_view key) const {
  const auto [layer, value] = locate(key);
  return layer->member(key, value);
}

Fields Fields::required(std::string_view key) const {
  Fields given = (*this)[key];
  if (!given) given.complain("is required");
  return given;
}

Fields Fields::section(std::string_view key) const {
  const Fields given = (*this)[key];
  return given ? given.as_object() : given;
}

const Json* Fields::find(std::string_view key) const {
  const Json* value = locate(key).second;
  return value && !value->is_null() ? value : nullptr;
}

bool Fields::is_null(std::string_view key) const { return locate(key).second && !has(key); }

double Fields::number(std::string_view key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const Fields given = (*this)[key];
  const std::optional<double> infinity = given.file_ ? infinity_in(given.json()) : std::nullopt;
  return infinity ? *infinity : given.as<double>();
}

double Fields::positive(std::string_view key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (!(value > 0)) refuse(key, "it must be above 0");
  if (value < FLT_MIN || value > FLT_MAX) refuse(key, "it must fit in a float32");
  return value;
}

int Fields::size(std::string_view key, std::optional<int> fallback) const {
  constexpr int kLargest = 1 << 24;
  const double value = number(key, fallback);
  if (value < 1 || value > kLargest || value != std::floor(value)) {
    refuse(key, fmt::format("it must be a whole number from 1 to {}", kLargest));
  }
  return static_cast<int>(value);
}

std::vector<int> Fields::integers(std::string_view key) const {
  return one_or_list<int>((*this)[key], "them");
}

std::vector<double> Fields::numbers(std::string_view key) const {
  const Fields given = (*this)[key];
  if (!given.file_) return one_or_list<double>(given, "numbers");
  if (given && !given.is_list()) return {number(key)};
  std::vector<double> values;
  for (const Fields& item : given.items()) {
    const std::optional<double> infinity = infinity_in(item.json());
    values.push_back(infinity ? *infinity : item.as<double>());
  }
  return values;
}

std::vector<std::string> Fields::texts(std::string_view key) const {
  return one_or_list<std::string>((*this)[key], "strings");
}

std::string Fields::show(std::string_view key) const { return shown((*this)[key].json()); }

void Fields::refuse(std::string_view key, std::string_view advice) const {
  (*this)[key].complain(fmt::format("is {:.200}; {}", show(key), advice));
}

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

Json parse_json_field(std::string_view text, const std::string& field) {
  try {
    return parse_json(text, field);
  } catch (const Error& error) {
    throw Error(error.code(), error.what(), field);
  }
}

}  // namespace lockstep
