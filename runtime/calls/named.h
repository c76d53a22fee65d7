#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>

namespace lockstep::chat {

// These take formats of calls or of reasoning.

/// Null if none has that name.
template <typename Format>
const Format* find_named(std::span<const Format> formats, std::string_view name) {
  for (const Format& format : formats) {
    if (std::ranges::count(format.names, name) > 0) return &format;
  }
  return nullptr;
}

/// The first that has a sign in the text, or null.
template <typename Format>
const Format* find_signed(std::span<const Format> formats, std::string_view text) {
  for (const Format& format : formats) {
    for (const std::string_view sign : format.signs) {
      if (text.find(sign) != std::string_view::npos) return &format;
    }
  }
  return nullptr;
}

/// For a message.
template <typename Format>
std::string names_of(std::span<const Format> formats) {
  std::string text;
  for (const Format& format : formats) {
    for (const std::string_view name : format.names) (text += text.empty() ? "" : ", ") += name;
  }
  return text;
}

}  // namespace lockstep::chat
