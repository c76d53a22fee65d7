#include "launch/cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/json.h"

namespace lockstep::cli {
namespace {

constexpr size_t kMostBytes = size_t{1} << 20;
/// A value at depth d costs d. An alias may hold itself, or double the size at each level.
constexpr int kMostCost = 100'000;

/// Outside quotes, a scalar may be a number or a truth value.
Json scalar_of(const YAML::Node& node) {
  const std::string& text = node.Scalar();
  if (node.Tag() != "?") return text;
  if (bool truth = false; text.size() > 1 && YAML::convert<bool>::decode(node, truth)) return truth;
  const Json number = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return number.is_number() ? number : Json(text);
}

Json json_of(const YAML::Node& node, int depth, int& cost) {
  cost += depth;
  if (cost > kMostCost) {
    throw YAML::Exception(node.Mark(), "this value is too large or too deep");
  }
  if (node.IsScalar()) return scalar_of(node);
  if (node.IsNull()) return nullptr;
  Json value = node.IsMap() ? Json::object() : Json::array();
  for (const auto& item : node) {
    if (node.IsMap()) {
      value[item.first.as<std::string>()] = json_of(item.second, depth + 1, cost);
    } else {
      value.push_back(json_of(item, depth + 1, cost));
    }
  }
  return value;
}

std::vector<std::string> values_of(const YAML::Node& node, int& cost) {
  const auto text_of = [&](const YAML::Node& value) {
    const Json json = json_of(value, 1, cost);
    return value.IsScalar() ? value.Scalar() : to_text(json);
  };
  if (node.IsNull()) return {};
  if (!node.IsSequence()) return {text_of(node)};
  std::vector<std::string> values;
  for (const auto& item : node) values.push_back(text_of(item));
  return values;
}

}  // namespace

std::vector<ConfigEntry> read_config_file(const std::string& file) {
  const std::string text = read_text_file(file);
  if (text.size() > kMostBytes)
    reject("{} has over {} bytes, too many for flags", file, kMostBytes);
  try {
    const YAML::Node root = YAML::Load(text);
    if (!root.IsNull() && !root.IsMap()) {
      throw YAML::Exception(root.Mark(), "it must map flags to values, as in `port: 8000`");
    }
    std::vector<ConfigEntry> entries;
    int cost = 0;
    for (const auto& item : root) {
      entries.push_back({item.first.as<std::string>(), values_of(item.second, cost)});
    }
    return entries;
  } catch (const YAML::ParserException& error) {
    reject("{}, line {}: {}; write each flag as in `port: 8000`, with plain spaces and no tabs",
           file, error.mark.line + 1, error.msg);
  } catch (const YAML::Exception& error) {
    reject("{}, line {}: {}", file, error.mark.line + 1, error.msg);
  }
}

}  // namespace lockstep::cli
