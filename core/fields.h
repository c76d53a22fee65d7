#pragma once

#include <lockstep/tokenizer.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace lockstep {

/// Reads the fields of a JSON object by type. `null` counts as left out, and a value of another
/// type throws an `Error` that names the field.
class Fields {
 public:
  /// `name` is the object's own, and empty for a whole body.
  explicit Fields(const Json& object, std::string name = {});

  const Json* find(std::string_view key) const;
  /// The key as errors give it, such as "messages[2].role".
  std::string name_of(std::string_view key) const;

  std::optional<bool> flag(std::string_view key) const;
  std::optional<int> integer(std::string_view key) const;
  /// Any signed or unsigned 64-bit integer, as its bits.
  std::optional<uint64_t> bits(std::string_view key) const;
  std::optional<float> number(std::string_view key) const;
  std::optional<std::string> text(std::string_view key) const;
  /// A string or a list of them.
  std::vector<std::string> texts(std::string_view key) const;
  /// A string, or a list of OpenAI's text parts, which are joined with newlines.
  std::optional<std::string> content(std::string_view key) const;
  std::optional<std::vector<TokenId>> token_ids(std::string_view key) const;
  std::optional<Fields> object(std::string_view key) const;

  const Json& json() const { return *object_; }

 private:
  const Json* object_;
  std::string name_;
};

[[noreturn]] void reject_type(const std::string& field, const Json& value,
                              std::string_view expected);
[[noreturn]] void reject_missing(const std::string& field);

/// A value in few enough words for a message, however large it is.
std::string describe(const Json& value);

/// For a field that holds JSON as text.
Json parse_json_field(std::string_view text, const std::string& field);
float as_number(const Json& value, const std::string& field);
std::vector<TokenId> as_token_ids(const Json& value, const std::string& field);

}  // namespace lockstep
