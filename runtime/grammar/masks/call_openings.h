#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/calls/call_syntax.h"
#include "runtime/grammar/masks/vocabulary.h"

namespace lockstep::grammar {

// Finds where free text opens a call, wherever `CallParser` would, however it is cut into tokens.
// A text starts in state 0, and so does what follows a call. Reasoning may only mention the tag, so
// there it takes a brace after the tag to open one.
class CallOpenings {
 public:
  static constexpr int opened = -1;
  static constexpr int thinking = 1;  // Where a text starts that is reasoning already.

  // `may_begin` says whether a call may start with some bytes.
  CallOpenings(const chat::CallSyntax& syntax, const Vocabulary& vocabulary,
               const std::function<bool(std::string_view)>& may_begin);

  // Takes a token's bytes until the state is `opened`, and returns those that are the call's.
  std::string_view advance(int& state, TokenId token) const;
  std::span<const uint32_t> mask(int state) const { return masks_[state]; }

 private:
  static constexpr int opened_by_brace = -2;

  void add_states(const chat::CallSyntax& syntax);
  bool is_tag(std::string_view text) const;

  const Vocabulary& vocabulary_;
  std::vector<std::string_view> tags_;  // The one that opens a call is first.
  std::vector<std::array<int8_t, 256>> next_;
  std::vector<bool> within_tag_;
  std::vector<std::vector<uint32_t>> masks_;
};

}  // namespace lockstep::grammar
