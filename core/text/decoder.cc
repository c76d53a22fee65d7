#include "core/text/decoder.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/text/byte_level.h"
#include "core/text/growth.h"
#include "core/text/metaspace.h"
#include "core/text/utf8.h"

namespace lockstep::text {

Decoder::Decoder(const Config& setting) {
  if (!setting) {
    steps_.push_back({.kind = Step::Kind::separate, .text = " "});
  } else {
    add(setting);
  }
  // Checked here, since a stream cannot be refused half way.
  size_t growth = 1;
  for (const Step& step : steps_) {
    if (step.kind != Step::Kind::replace && step.kind != Step::Kind::replace_across) continue;
    const size_t literal = step.pattern.literal_text().size();
    // A regular expression may match nothing, on both sides of a byte.
    growth *= literal > 0 ? std::max<size_t>(ceil_div(step.text.size(), literal), 1)
                          : 2 * step.text.size() + 1;
    if (growth > max_growth) {
      setting.complain(fmt::format("can make a text more than {} times longer", max_growth));
    }
  }
}

void Decoder::add(const Config& setting) {
  if (steps_.size() >= max_steps) setting.complain("is one step too many for a decoder");
  const std::string type = setting["type"].as_text();
  if (type == "Sequence") {
    for (const Config& part : setting["decoders"].items()) add(part);
    return;
  }
  if (type != "Fuse") steps_.push_back(make_step(setting));
  fused_ = fused_ || type == "Fuse" || type == "ByteLevel";
}

void Decoder::clean_up_spaces() {
  for (const std::string loose :
       {" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"}) {
    std::string tight = loose;
    std::erase(tight, ' ');
    steps_.push_back({Step::Kind::replace_across, Pattern::literal(loose), tight});
  }
}

Decoder::Step Decoder::make_step(const Config& setting) const {
  using enum Step::Kind;
  const std::string type = setting["type"].as_text();
  Step step{};
  bool needs_whole_tokens = true;
  if (type == "ByteLevel") {
    step.kind = byte_level;
  } else if (type == "ByteFallback") {
    step.kind = byte_fallback;
  } else if (type == "Metaspace") {
    const Metaspace space(setting);
    needs_whole_tokens = space.prepend != Metaspace::Prepend::never;
    step = {needs_whole_tokens ? metaspace : replace, Pattern::literal(space.mark), " "};
  } else if (type == "Replace") {
    step = {fused_ ? replace_across : replace, Pattern::from(setting["pattern"]),
            setting["content"].as_text()};
    needs_whole_tokens = step.pattern.literal_text().empty();
  } else if (type == "Strip") {
    step = {.kind = fused_ ? strip_start : strip_token,
            .text = setting["content"].as_text(),
            .left = setting["start"].as_count(),
            .right = setting["stop"].as_count()};
    if (utf8::length(step.text) != 1) setting["content"].unsupported("one character");
    needs_whole_tokens = step.right > 0;
  } else {
    setting["type"].unsupported("ByteLevel, ByteFallback, Metaspace, Replace, Strip or Fuse");
  }
  if (fused_ && needs_whole_tokens) {
    setting.complain("is a " + type + " that follows Fuse or ByteLevel, which cannot be streamed");
  }
  return step;
}

std::string Decoder::Step::apply(std::string_view token) const {
  switch (kind) {
    case Kind::replace:
    case Kind::replace_across:
    case Kind::metaspace:
      return pattern.replace(token, text);
    case Kind::strip_token:
      for (int i = 0; i < left && token.starts_with(text); ++i) token.remove_prefix(text.size());
      for (int i = 0; i < right && token.ends_with(text); ++i) token.remove_suffix(text.size());
      break;
    case Kind::separate:
      return text + std::string(token);
    case Kind::byte_level:
      return from_byte_level(token);
    case Kind::byte_fallback:
      if (const auto byte = from_fallback_token(token)) return {*byte};
      break;
    case Kind::strip_start:
      break;
  }
  return std::string(token);
}

std::string Decoder::bytes_of(std::string_view token) const {
  std::string bytes(token);
  for (const Step& step : steps_) {
    if (utf8::valid_size(bytes) < bytes.size()) break;  // Steps work on whole characters.
    bytes = step.apply(bytes);
  }
  return bytes;
}

DecoderStream::DecoderStream(const Decoder& decoder)
    : steps_(&decoder.steps_), states_(decoder.steps_.size()) {}

void DecoderStream::finish() {
  for (size_t step = 0; step < states_.size(); ++step) release(step, 0);
}

void DecoderStream::forget() {
  for (size_t step = 0; step < states_.size(); ++step) {
    State& state = states_[step];
    release(step, utf8::unfinished_size(state.bytes));
    state.forgotten = state.bytes.size();
  }
  text_.clear();
}

std::string DecoderStream::take() { return std::exchange(text_, {}); }

std::string_view DecoderStream::held() const {
  for (const State& state : states_) {
    if (state.valid > 0 && state.valid == state.bytes.size()) return state.bytes;
  }
  return {};
}

void DecoderStream::feed(size_t step, std::string_view token) {
  if (step == states_.size()) {
    text_ += token;
    return;
  }
  using enum Decoder::Step::Kind;
  const Decoder::Step& rule = (*steps_)[step];
  State& state = states_[step];
  const bool is_first = !std::exchange(state.started, true);
  switch (rule.kind) {
    case replace:
    case strip_token:
      return feed(step + 1, rule.apply(token));
    case metaspace:
      return feed(step + 1, is_first ? rule.pattern.replace(token, "") : rule.apply(token));
    case separate:
      return is_first ? feed(step + 1, token) : feed(step + 1, rule.apply(token));
    case replace_across:
      return replace_spanning(step, token);
    case strip_start:
      return strip_leading(step, token);
    case byte_level:
      state.bytes += rule.apply(token);
      return release(step, utf8::unfinished_size(state.bytes));
    case byte_fallback:
      if (const auto byte = from_fallback_token(token)) return hold_byte(step, *byte);
      release(step, 0);
      return feed(step + 1, token);
  }
}

void DecoderStream::strip_leading(size_t step, std::string_view text) {
  const Decoder::Step& rule = (*steps_)[step];
  int& stripped = states_[step].stripped;
  for (; stripped < rule.left && text.starts_with(rule.text); ++stripped) {
    text.remove_prefix(rule.text.size());
  }
  if (!text.empty()) stripped = rule.left;
  feed(step + 1, text);
}

void DecoderStream::replace_spanning(size_t step, std::string_view text) {
  const Pattern& pattern = (*steps_)[step].pattern;
  const std::string_view bytes = states_[step].bytes += text;
  size_t matched = 0;
  pattern.for_each_match(bytes, [&](size_t, size_t end) { matched = end; });
  // Keep the longest ending that more text could make into a match.
  size_t keep = std::min(bytes.size() - matched, pattern.literal_text().size() - 1);
  while (!pattern.literal_text().starts_with(bytes.substr(bytes.size() - keep))) --keep;
  release(step, keep);
}

void DecoderStream::hold_byte(size_t step, char byte) {
  State& state = states_[step];
  state.bytes += byte;
  const utf8::Character next = utf8::first(std::string_view(state.bytes).substr(state.valid));
  if (next.state == utf8::Character::State::whole) state.valid += next.size;
}

void DecoderStream::release(size_t step, size_t keep) {
  State& state = states_[step];
  if (state.bytes.size() == keep) return;
  const std::string_view bytes(state.bytes.data(), state.bytes.size() - keep);
  // Forgotten bytes that never became a character already have their U+FFFD in the old text.
  const size_t forgotten = std::exchange(state.forgotten, 0);

  const Decoder::Step& rule = (*steps_)[step];
  if (rule.kind == Decoder::Step::Kind::replace_across) {
    feed(step + 1, rule.apply(bytes));
  } else if (rule.kind == Decoder::Step::Kind::byte_level) {
    const utf8::Character first = utf8::first(bytes);
    const bool skips = forgotten > 0 && first.state != utf8::Character::State::whole;
    feed(step + 1, utf8::repaired(bytes.substr(skips ? first.size : 0)));
  } else if (state.valid == bytes.size()) {
    feed(step + 1, bytes);
  } else {
    for (size_t i = forgotten; i < bytes.size(); ++i) feed(step + 1, utf8::replacement);
  }
  state.bytes.erase(0, bytes.size());
  state.valid = 0;
}

}  // namespace lockstep::text
