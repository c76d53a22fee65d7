#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/fields.h"

namespace lockstep::text {

/// Rewrites a text before it is cut into words.
class Normalizer {
 public:
  /// From the `normalizer` of tokenizer.json, which may be null.
  explicit Normalizer(const Config& setting) { add(setting); }

  std::string operator()(std::string_view text) const;

 private:
  void add(const Config& setting);

  std::vector<std::function<std::string(std::string_view)>> steps_;
};

}  // namespace lockstep::text
