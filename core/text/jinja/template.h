#pragma once

#include <string>
#include <string_view>

#include "core/text/jinja/syntax.h"

namespace lockstep::jinja {

/// A Jinja template, with the settings and extensions that `transformers` gives chat templates.
/// Any number of threads may render it at once.
class Template {
 public:
  /// Rejects a template that it cannot parse. `source` must be valid UTF-8.
  explicit Template(std::string_view source);

  /// The keys of `variables` are strings. Any fault, and `raise_exception`, is a rejection.
  std::string render(const Dict& variables, size_t steps = max_steps) const;

 private:
  Block body_;
};

}  // namespace lockstep::jinja
