#pragma once

#include <lockstep/tokenizer.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/fail.h"
#include "core/json.h"

namespace lockstep {

/// A place in the JSON of a request or of a model's file, read by type. A member that is `null`
/// counts as left out. An error names the place, and either the file or its `Error::param`.
class Fields {
 public:
  /// Left out.
  Fields();
  /// An object of a request, which must outlive this. `name` is empty for a whole body.
  explicit Fields(const Json& object, std::string name = {});
  /// A model's file, which holds an object.
  explicit Fields(const std::filesystem::path& file);
  static Fields read_if_present(const std::filesystem::path& file);
  static Fields parse(std::string_view json, const std::string& file);
  /// Any value of a request, which must outlive this.
  static Fields of(const Json& value, std::string name);

  // The value itself.

  /// Whether it is there, and not null.
  explicit operator bool() const;
  bool is_text() const;
  bool is_list() const;
  bool is_object() const;
  const Json& json() const { return *value_; }
  /// As errors give it, such as "messages[2].role".
  const std::string& name() const { return name_; }

  /// `T` is bool, int, float, double, std::string, or uint64_t for the bits of any 64-bit integer.
  template <typename T>
  T as() const;
  const std::string& as_text() const;
  /// A whole number from 0 to 2^31 - 1.
  int as_count() const;
  std::vector<TokenId> as_token_ids() const;
  const Fields& as_object() const;
  /// What is left out has no items and no members.
  std::vector<Fields> items(std::string_view kind = "a list") const;
  std::vector<std::pair<std::string, Fields>> members() const;

  /// Throws "NAME PROBLEM".
  [[noreturn]] void complain(std::string_view problem) const;
  /// Throws because it is left out, or is not what `kind` says, such as "a string".
  [[noreturn]] void must_be(std::string_view kind) const;
  /// Throws for a value that we do not implement, and lists those that we do.
  [[noreturn]] void unsupported(std::string_view supported) const;

  // The members of an object.

  /// This object with `base` behind it, which answers for the keys that this one lacks. A key that
  /// is null here hides the one in `base`.
  Fields over(const Fields& base) const;
  std::vector<std::string> keys() const;
  bool empty() const { return keys().empty(); }

  Fields operator[](std::string_view key) const;
  Fields required(std::string_view key) const;
  /// A nested object, which is empty if left out.
  Fields section(std::string_view key) const;
  /// Null if it is left out.
  const Json* find(std::string_view key) const;
  bool has(std::string_view key) const { return find(key) != nullptr; }
  /// For the few keys where null turns something off that is on by default.
  bool is_null(std::string_view key) const;

  template <typename T>
  std::optional<T> get(std::string_view key) const {
    return has(key) ? std::optional((*this)[key].as<T>()) : std::nullopt;
  }
  bool flag(std::string_view key, bool fallback) const { return get<bool>(key).value_or(fallback); }
  std::string text(std::string_view key, const std::string& fallback = {}) const {
    return get<std::string>(key).value_or(fallback);
  }
  /// Without a fallback, the key must be there.
  double number(std::string_view key, std::optional<double> fallback = {}) const;
  /// A number above 0.
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  /// A whole number from 1 to 2^24.
  int size(std::string_view key, std::optional<int> fallback = {}) const;
  /// These take one value or a list.
  std::vector<int> integers(std::string_view key) const;
  std::vector<double> numbers(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;

  /// A value as JSON, or "missing".
  std::string show(std::string_view key) const;
  /// Throws "FILE: KEY is VALUE; ADVICE".
  [[noreturn]] void refuse(std::string_view key, std::string_view advice) const;

 private:
  struct File;

  Fields(std::string file, Json root);
  Fields child(const Json& value, std::string name) const;
  Fields member(std::string_view key, const Json* value) const;
  /// The layer that has a key, even as null, and its value there. Else this one, and no value.
  std::pair<const Fields*, const Json*> locate(std::string_view key) const;

  std::shared_ptr<const File> file_;  ///< Null in a request.
  const Json* value_;
  std::string name_;
  std::shared_ptr<const Fields> base_;
};

/// The fields of a model's or a tokenizer's file.
using Config = Fields;

/// A value in few enough words for a message, however large it is.
std::string describe(const Json& value);

[[noreturn]] void reject_type(const std::string& field, const Json& value,
                              std::string_view expected);

/// For a field that holds JSON as text.
Json parse_json_field(std::string_view text, const std::string& field);

}  // namespace lockstep
