#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "core/json.h"

namespace lockstep::chat {

/// The types that each of a tool's parameters may have. Where strings are raw, only these tell
/// `2` from `"2"`. Of what a schema does not plainly say, any type is assumed.
class ParameterTypes {
 public:
  enum Type : unsigned {
    null = 1,
    boolean = 2,
    integer = 4,
    fraction = 8,
    string = 16,
    array = 32,
    object = 64,
    any = 127,
  };

  ParameterTypes() = default;
  /// References start from `document`.
  ParameterTypes(const Json& parameters, const Json& document);

  unsigned of(std::string_view key) const {
    const auto found = declared_.find(key);
    return found == declared_.end() ? others_ : found->second;
  }
  /// Of a key that the schema does not name.
  unsigned of_others() const { return others_; }

 private:
  std::map<std::string, unsigned, std::less<>> declared_;
  unsigned others_ = any;
};

}  // namespace lockstep::chat
