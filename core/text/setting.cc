#include "core/text/setting.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/model_file.h"
#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

const Json& null_json() {
  static const Json null;
  return null;
}

std::string excerpt(const Json& value) {
  constexpr size_t limit = 80;
  const std::string text = to_text(value);
  return text.size() <= limit ? text : utf8::repaired(text.substr(0, limit)) + "...";
}

}  // namespace

struct Setting::File {
  std::string name;
  Json root;
};

Setting::Setting() : value_(&null_json()) {}

Setting Setting::parse(std::string_view json, const std::string& file) {
  Setting root;
  root.file_ = std::make_shared<File>(File{file, parse_json(json, file)});
  root.value_ = &root.file_->root;
  if (!root.is_object()) reject("{} must hold a JSON object, not {}", file, excerpt(root.json()));
  return root;
}

Setting Setting::read_if_present(const std::filesystem::path& file) {
  if (!is_listed(file)) return {};
  return parse(read_model_text(file.parent_path(), file.filename()), file.string());
}

Setting Setting::operator[](std::string_view key) const {
  expect(is_null() || is_object(), "an object");
  const auto found = value_->find(std::string(key));
  return child(found == value_->end() ? null_json() : *found,
               fmt::format("{}{}{}", place_, place_.empty() ? "" : ".", key));
}

bool Setting::is_null() const { return value_->is_null(); }
bool Setting::is_text() const { return value_->is_string(); }
bool Setting::is_list() const { return value_->is_array(); }
bool Setting::is_object() const { return value_->is_object(); }

const std::string& Setting::text() const {
  expect(is_text(), "a string");
  return value_->get_ref<const std::string&>();
}

std::string Setting::text_or(std::string_view fallback) const {
  return is_null() ? std::string(fallback) : text();
}

bool Setting::flag_or(bool fallback) const {
  expect(is_null() || value_->is_boolean(), "true or false");
  return is_null() ? fallback : value_->get<bool>();
}

double Setting::number_or(double fallback) const {
  expect(is_null() || value_->is_number(), "a number");
  return is_null() ? fallback : value_->get<double>();
}

int32_t Setting::count() const {
  expect(value_->is_number_unsigned() &&
             value_->get<uint64_t>() <= std::numeric_limits<int32_t>::max(),
         "a whole number from 0 to 2147483647");
  return value_->get<int32_t>();
}

std::vector<Setting> Setting::items() const {
  expect(is_null() || is_list(), "a list");
  std::vector<Setting> items;
  for (const Json& item : *value_) {
    items.push_back(child(item, fmt::format("{}[{}]", place_, items.size())));
  }
  return items;
}

std::vector<std::pair<std::string, Setting>> Setting::members() const {
  if (is_null()) return {};
  expect(is_object(), "an object");
  std::vector<std::pair<std::string, Setting>> members;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    members.emplace_back(key, child(value, place_.empty() ? key : place_ + "." + key));
  }
  return members;
}

void Setting::refuse(std::string_view problem) const {
  reject("{} in {} {}", place_, file_ ? file_->name : "the tokenizer's settings", problem);
}

void Setting::unsupported(std::string_view supported) const {
  refuse(fmt::format("is {}, which is not supported; use {}", excerpt(*value_), supported));
}

Setting Setting::child(const Json& value, std::string place) const {
  Setting child;
  child.file_ = file_;
  child.value_ = &value;
  child.place_ = std::move(place);
  return child;
}

void Setting::expect(bool holds, std::string_view kind) const {
  if (holds) return;
  refuse(fmt::format("must be {}, but is {}", kind, is_null() ? "missing" : excerpt(*value_)));
}

}  // namespace lockstep::text
