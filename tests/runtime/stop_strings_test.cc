#include "runtime/engine/stop_strings.h"

#include <algorithm>
#include <vector>

#include "tests/support/property.h"

namespace lockstep {
namespace {

std::string random_text(int shortest, int longest) {
  std::string text(pick(shortest, longest), ' ');
  for (char& letter : text) letter = static_cast<char>('a' + pick(0, 2));
  return text;
}

/// The text before the stop string that ends first.
std::string cut_at_stop(const std::string& text, const std::vector<std::string>& stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (size_t start = 0; start < end; ++start) {
      if (std::ranges::count(stops, text.substr(start, end - start))) return text.substr(0, start);
    }
  }
  return text;
}

TEST(StopStrings, HoweverTheTextIsCutNoPartOfAStopIsSent) {
  expect_property([] {
    std::vector<std::string> stops(pick(0, 3));
    for (std::string& stop : stops) stop = random_text(1, 5);
    StopStrings matcher(stops);
    std::string text;
    std::string sent;
    for (int pieces = pick(1, 12); pieces > 0; --pieces) {
      const std::string piece = random_text(0, 4);
      text += piece;
      if (matcher.push(piece, true, sent)) break;
    }
    RC_ASSERT(sent + std::string(matcher.held()) == cut_at_stop(text, stops));
  });
}

TEST(StopStrings, HiddenTextCanStopButIsNeverSent) {
  const std::vector<std::string> stops{"a<s>b"};
  StopStrings matcher(stops);
  std::string sent;
  EXPECT_FALSE(matcher.push("a<s>", true, sent, 3));
  EXPECT_EQ(matcher.held(), "a");
  EXPECT_FALSE(matcher.push("ca<s>", true, sent, 3));
  EXPECT_TRUE(matcher.push("b", true, sent));
  EXPECT_EQ(sent, "ac");
}

}  // namespace
}  // namespace lockstep
