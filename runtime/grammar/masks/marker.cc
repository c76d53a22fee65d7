#include "runtime/grammar/masks/marker.h"

namespace lockstep::grammar {

Marker::Marker(std::string_view text, const Vocabulary& vocabulary,
               const std::function<bool(std::string_view)>& may_begin)
    : next_(text.size()), masks_(text.size(), std::vector<uint32_t>(vocabulary.words())) {
  // Knuth, Morris and Pratt's automaton.
  for (size_t state = 0, fallback = 0; state < text.size(); ++state) {
    const auto byte = static_cast<uint8_t>(text[state]);
    next_[state] = next_[fallback];
    fallback = next_[fallback][byte];
    next_[state][byte] = static_cast<uint8_t>(state + 1);
  }
  for (int from = 0; from < std::ssize(text); ++from) {
    for (TokenId token = 0; token < vocabulary.size(); ++token) {
      int state = from;
      const std::string_view rest = advance(state, vocabulary.bytes[token]);
      bool allowed = !vocabulary.bytes[token].empty() && (rest.empty() || may_begin(rest));
      // A special token may be hidden, and the text around it would then join up.
      if (vocabulary.special[token])
        allowed = rest.empty() && (is_found(state) || from + state == 0);
      set_bit(masks_[from], token, allowed);
    }
  }
}

std::string_view Marker::advance(int& state, std::string_view bytes) const {
  for (; !bytes.empty() && !is_found(state); bytes.remove_prefix(1)) {
    state = next_[state][static_cast<uint8_t>(bytes[0])];
  }
  return bytes;
}

}  // namespace lockstep::grammar
