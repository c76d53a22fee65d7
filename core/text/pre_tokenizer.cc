#include "core/text/pre_tokenizer.h"

#include "core/text/byte_level.h"
#include "core/text/growth.h"
#include "core/text/metaspace.h"
#include "core/text/pattern.h"

namespace lockstep::text {
namespace {

constexpr std::string_view gpt2_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// What becomes of the delimiters.
enum class Behavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };

Behavior behavior_of(const Config& setting) {
  const std::string name = setting ? setting.as_text() : "Isolated";
  if (name == "Removed") return Behavior::removed;
  if (name == "Isolated") return Behavior::isolated;
  if (name == "MergedWithPrevious") return Behavior::merged_with_previous;
  if (name == "MergedWithNext") return Behavior::merged_with_next;
  if (name == "Contiguous") return Behavior::contiguous;
  setting.unsupported("Removed, Isolated, MergedWithPrevious, MergedWithNext or Contiguous");
}

struct Split {
  Pattern pattern;
  Behavior behavior = Behavior::isolated;
  bool invert = false;  ///< The delimiters are what the pattern does not match.

  /// Whether two neighbouring stretches, each a delimiter or not, stay in one piece.
  bool joins(bool left, bool right) const {
    return (behavior == Behavior::contiguous && left == right) ||
           (behavior == Behavior::merged_with_previous && !left && right) ||
           (behavior == Behavior::merged_with_next && left && !right);
  }

  void operator()(Piece piece, const OnPiece& on_piece) const {
    size_t begin = 0;  // The open piece, which is at first empty.
    size_t end = 0;
    bool ends_with_delimiter = false;
    const auto close = [&] {
      if (behavior != Behavior::removed || !ends_with_delimiter) on_piece(piece.slice(begin, end));
      begin = end;
    };
    const auto stretch_to = [&](size_t stretch_end, bool is_delimiter) {
      if (!joins(ends_with_delimiter, is_delimiter)) close();
      end = stretch_end;
      ends_with_delimiter = is_delimiter;
    };

    pattern.for_each_match(piece.text, [&](size_t match_begin, size_t match_end) {
      if (end < match_begin) stretch_to(match_begin, invert);
      stretch_to(match_end, !invert);
    });
    if (end < piece.text.size()) stretch_to(piece.text.size(), invert);
    close();
  }
};

Split make_split(const Config& setting) {
  const std::string type = setting["type"].as_text();
  if (type == "Split") {
    return {Pattern::from(setting["pattern"]), behavior_of(setting["behavior"]),
            setting.flag("invert", false)};
  }
  if (type == "Digits") {
    const bool apart = setting.flag("individual_digits", false);
    return {Pattern::regex(R"(\p{N})"), apart ? Behavior::isolated : Behavior::contiguous};
  }
  if (type == "Punctuation") {
    return {Pattern::regex(R"([\p{P}$+<=>^`|~])"), behavior_of(setting["behavior"])};
  }
  if (type == "Whitespace") return {Pattern::regex(R"(\w+|[^\w\s]+)"), Behavior::removed, true};
  if (type == "WhitespaceSplit") return {Pattern::regex(R"(\s+)"), Behavior::removed};
  if (type == "CharDelimiterSplit") {
    return {Pattern::literal(setting["delimiter"].as_text()), Behavior::removed};
  }
  setting["type"].unsupported(
      "ByteLevel, Metaspace, Split, Digits, Punctuation, Whitespace, WhitespaceSplit or "
      "CharDelimiterSplit");
}

}  // namespace

void PreTokenizer::add(const Config& setting) {
  if (!setting) return;
  if (steps_.size() >= max_steps) setting.complain("is one step too many for a pre-tokenizer");
  const std::string type = setting["type"].as_text();
  if (type == "Sequence") {
    for (const Config& part : setting["pretokenizers"].items()) add(part);
  } else if (type == "ByteLevel") {
    add_byte_level(setting);
  } else if (type == "Metaspace") {
    add_metaspace(setting);
  } else {
    steps_.emplace_back(make_split(setting));
  }
}

void PreTokenizer::add_byte_level(const Config& setting) {
  if (setting.flag("add_prefix_space", true)) {
    steps_.emplace_back([](Piece piece, const OnPiece& on_piece) {
      if (piece.text.starts_with(' ')) return on_piece(piece);
      on_piece({" " + std::string(piece.text), piece.starts_input});
    });
  }
  if (setting.flag("use_regex", true)) steps_.emplace_back(Split{Pattern::regex(gpt2_words)});
  steps_.emplace_back([](Piece piece, const OnPiece& on_piece) {
    on_piece({to_byte_level(piece.text), piece.starts_input});
  });
}

void PreTokenizer::add_metaspace(const Config& setting) {
  const Metaspace space(setting);
  steps_.emplace_back([space, blank = Pattern::literal(" ")](Piece piece, const OnPiece& on_piece) {
    std::string text = blank.replace(piece.text, space.mark);
    const bool prepends = space.prepend == Metaspace::Prepend::always ||
                          (space.prepend == Metaspace::Prepend::first && piece.starts_input);
    if (prepends && !text.starts_with(space.mark)) text.insert(0, space.mark);
    on_piece({text, piece.starts_input});
  });
  if (setting.flag("split", true)) {
    steps_.emplace_back(Split{Pattern::literal(space.mark), Behavior::merged_with_next});
  }
}

void PreTokenizer::split(Piece piece, const OnPiece& on_word) const {
  Tally tally{.limit = (steps_.size() + 1) * largest_from(piece.text.size())};
  run(0, piece, on_word, tally);
}

void PreTokenizer::run(size_t step, Piece piece, const OnPiece& on_word, Tally& tally) const {
  if (piece.text.empty()) return;
  check_growth(tally.bytes += piece.text.size(), tally.limit);
  if (step == steps_.size()) return on_word(piece);
  const auto next = [&](Piece part) { run(step + 1, part, on_word, tally); };
  steps_[step](piece, std::cref(next));  // By reference, so that a word allocates nothing.
}

}  // namespace lockstep::text
