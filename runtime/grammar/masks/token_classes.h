#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "runtime/grammar/masks/vocabulary.h"

namespace lockstep::grammar {

// What one state of a rule makes of the tokens, by place in the vocabulary's sorted order.
struct TokenClasses {
  // Adds the tokens that begin with a byte from `first` to `last`, which must ascend from call to
  // call. `reader.read(taken, byte)` says whether the rule takes a byte after the first `taken` of
  // those it has read. `reader.may_leave(bytes, taken)` says whether these bytes, of which the rule
  // takes `taken`, might end it and go on in its caller.
  void add(const Vocabulary& vocabulary, int first, int last, auto& reader) {
    const auto& sorted = vocabulary.index.GetSortedDecodedVocab();
    const auto& extensions_end = vocabulary.index.GetTrieSubtreeNodesRange();
    const std::vector<int>& shared = vocabulary.shared_with_previous;
    const int end = vocabulary.first_with_byte[last + 1];
    int taken = 0;
    for (int place = vocabulary.first_with_byte[first]; place < end;) {
      const std::string_view token = sorted[place].second;
      const int size = static_cast<int>(token.size());
      taken = std::min(taken, shared[place]);
      for (; taken < size && reader.read(taken, token[taken]); ++taken) ++steps;
      steps += 4;
      if (taken == size) {
        accepted.push_back(place++);
      } else if (reader.may_leave(token.substr(0, taken + 1), taken)) {
        if (reader.may_leave(token, taken)) uncertain.push_back(place);
        ++place;
      } else {
        do {
          place = extensions_end[place];
          ++steps;
        } while (place < end && shared[place] > taken);
      }
    }
  }

  void clear() {
    accepted.clear();
    uncertain.clear();
    steps = 0;
  }

  std::vector<int32_t> accepted;
  std::vector<int32_t> uncertain;  // They fit or not by the rule's caller.
  int64_t steps = 0;
};

}  // namespace lockstep::grammar
