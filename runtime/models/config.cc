#include "runtime/models/config.h"

#include <cfloat>
#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>

namespace lockstep {

Config::Config(const std::filesystem::path& file)
    : object_(std::make_shared<const Json>(read_json_file(file))), file_(file.string()) {
  if (!object_->is_object()) reject("{} must hold a JSON object; download it again", file_);
}

const Json* Config::find(const std::string& key) const {
  if (!object_) return nullptr;
  const auto it = object_->find(key);
  return it == object_->end() || it->is_null() ? nullptr : &*it;
}

bool Config::has(const std::string& key) const { return find(key) != nullptr; }

bool Config::is_null(const std::string& key) const {
  return object_ && object_->contains(key) && !has(key);
}

bool Config::empty() const { return !object_ || object_->empty(); }

std::string Config::show(const std::string& key) const {
  return has(key) ? to_text(*find(key)) : "missing";
}

void Config::refuse(const std::string& key, const std::string& advice) const {
  reject("{}: {}{} is {:.200}; {}", file_, prefix_, key, show(key), advice);
}

double Config::number(const std::string& key, std::optional<double> fallback) const {
  const Json* value = find(key);
  if (!value && fallback) return *fallback;
  if (!value || !value->is_number()) refuse(key, "it must be a number");
  return value->get<double>();
}

double Config::positive(const std::string& key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (!(value > 0)) refuse(key, "it must be above 0");
  if (value < FLT_MIN || value > FLT_MAX) refuse(key, "it must fit in a float32");
  return value;
}

int Config::size(const std::string& key, std::optional<int> fallback) const {
  constexpr int kLargest = 1 << 24;
  const double value = number(key, fallback);
  if (value < 1 || value > kLargest || value != std::floor(value)) {
    refuse(key, fmt::format("it must be a whole number from 1 to {}", kLargest));
  }
  return static_cast<int>(value);
}

bool Config::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key);
  if (value && !value->is_boolean()) refuse(key, "it must be true or false");
  return value ? value->get<bool>() : fallback;
}

std::string Config::text(const std::string& key, const std::string& fallback) const {
  const Json* value = find(key);
  if (value && !value->is_string()) refuse(key, "it must be a string");
  return value ? value->get<std::string>() : fallback;
}

// Iterating over a lone JSON value visits it once, so this needs no case for it.
template <typename T, typename Test>
std::vector<T> Config::list(const std::string& key, const char* kind, Test is_kind) const {
  std::vector<T> values;
  if (!has(key)) return values;
  for (const Json& value : *find(key)) {
    if (!is_kind(value)) refuse(key, fmt::format("it must be {} or a list of them", kind));
    values.push_back(value.get<T>());
  }
  return values;
}

std::vector<int> Config::integers(const std::string& key) const {
  return list<int>(key, "a whole number", [](const Json& value) {
    return value.is_number_integer() && std::abs(value.get<double>()) <= INT_MAX;
  });
}

std::vector<double> Config::numbers(const std::string& key) const {
  return list<double>(key, "a number", [](const Json& value) { return value.is_number(); });
}

std::vector<std::string> Config::texts(const std::string& key) const {
  return list<std::string>(key, "a string", [](const Json& value) { return value.is_string(); });
}

Config Config::section(const std::string& key) const {
  const Json* value = find(key);
  if (value && !value->is_object()) refuse(key, "it must be an object");
  Config nested;
  if (value) nested.object_ = {object_, value};
  nested.file_ = file_;
  nested.prefix_ = prefix_ + key + ".";
  return nested;
}

}  // namespace lockstep
