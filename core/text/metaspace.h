#pragma once

#include <string>

#include "core/fields.h"
#include "core/text/utf8.h"

namespace lockstep::text {

/// How SentencePiece vocabularies write spaces. A pre-tokenizer and a decoder share these settings.
struct Metaspace {
  /// Which pieces of a text get a space that was not there.
  enum class Prepend { always, first, never };

  explicit Metaspace(const Config& setting) : mark(setting["replacement"].as_text()) {
    if (utf8::length(mark) != 1) setting["replacement"].unsupported("one character");
    const std::string scheme = setting.text("prepend_scheme", "always");
    if (scheme == "never" || !setting.flag("add_prefix_space", true)) {
      prepend = Prepend::never;
    } else if (scheme == "first") {
      prepend = Prepend::first;
    } else if (scheme != "always") {
      setting["prepend_scheme"].unsupported("always, first or never");
    }
  }

  std::string mark;
  Prepend prepend = Prepend::always;
};

}  // namespace lockstep::text
