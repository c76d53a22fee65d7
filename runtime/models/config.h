#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/fail.h"
#include "core/json.h"

namespace lockstep {

/// A JSON object of model settings. A null value counts as left out, and one of the wrong kind is
/// an error that names the file and the key.
class Config {
 public:
  explicit Config(const std::filesystem::path& file);

  bool has(const std::string& key) const;
  /// For the few keys where null turns something off that is on by default.
  bool is_null(const std::string& key) const;
  /// A whole number from 1 to 2^24. Without a fallback, the key must be there.
  int size(const std::string& key, std::optional<int> fallback = {}) const;
  /// A number above 0.
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::string& fallback = {}) const;
  /// These take one value or a list.
  std::vector<int> integers(const std::string& key) const;
  std::vector<double> numbers(const std::string& key) const;
  std::vector<std::string> texts(const std::string& key) const;
  /// A nested object, which is empty if left out.
  Config section(const std::string& key) const;

  /// For a value of another kind. Null if it is left out.
  const Json* find(const std::string& key) const;

  bool empty() const;
  /// A value as JSON.
  std::string show(const std::string& key) const;

  /// Throws "FILE: KEY is VALUE; ADVICE".
  [[noreturn]] void refuse(const std::string& key, const std::string& advice) const;

 private:
  Config() = default;
  template <typename T, typename Test>
  std::vector<T> list(const std::string& key, const char* kind, Test is_kind) const;

  std::shared_ptr<const Json> object_;
  std::string file_;
  std::string prefix_;  ///< The path to a nested object.
};

}  // namespace lockstep
