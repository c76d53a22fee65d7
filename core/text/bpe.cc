#include "core/text/bpe.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <queue>

#include "core/fail.h"
#include "core/text/byte_level.h"
#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

constexpr TokenId none = -1;

uint64_t hash_pair(uint64_t left, uint64_t right) {
  return ((left << 32 | right) * 0x9E3779B97F4A7C15) >> 32;
}

struct Merge {
  static constexpr uint32_t never = std::numeric_limits<uint32_t>::max();

  uint32_t rank = never;  ///< Lowest first.
  TokenId result = none;
};

class MergeTable {
 public:
  explicit MergeTable(size_t count) : slots_(std::bit_ceil(count + count / 2 + 1)) {}

  void add(TokenId left, TokenId right, Merge merge) {
    slots_[place_of(left, right)] = {left, right, merge};
  }
  Merge find(TokenId left, TokenId right) const { return slots_[place_of(left, right)].merge; }

 private:
  struct Slot {
    TokenId left = none;
    TokenId right = none;
    Merge merge;
  };

  size_t place_of(TokenId left, TokenId right) const {
    for (size_t place = hash_pair(left, right);; ++place) {
      place &= slots_.size() - 1;
      const Slot& slot = slots_[place];
      if (slot.left == none || (slot.left == left && slot.right == right)) return place;
    }
  }

  std::vector<Slot> slots_;
};

/// Merges a few tokens in place by scanning for the best pair, and returns how many are left.
constexpr size_t short_run = 32;
size_t merge_short(const MergeTable& table, std::span<TokenId> tokens) {
  std::array<Merge, short_run> merges;  // Of each token with the next.
  size_t size = tokens.size();
  for (size_t i = 0; i + 1 < size; ++i) merges[i] = table.find(tokens[i], tokens[i + 1]);

  while (size > 1) {
    const Merge* best = std::ranges::min_element(&merges[0], &merges[size - 1], {}, &Merge::rank);
    if (best->rank == Merge::never) break;
    const size_t at = best - merges.data();
    tokens[at] = best->result;
    --size;
    for (size_t i = at + 1; i < size; ++i) {
      tokens[i] = tokens[i + 1];
      merges[i] = merges[i + 1];
    }
    if (at > 0) merges[at - 1] = table.find(tokens[at - 1], tokens[at]);
    if (at + 1 < size) merges[at] = table.find(tokens[at], tokens[at + 1]);
  }
  return size;
}

/// The same for any number of tokens, with a linked list and a queue of pairs.
size_t merge_long(const MergeTable& table, std::span<TokenId> tokens) {
  const auto size = static_cast<int32_t>(tokens.size());
  struct Link {
    int32_t previous;
    int32_t next;
    Merge merge;  ///< With the next.
  };
  std::vector<Link> links(size);
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> queue;  // Rank, then place.
  const auto propose = [&](int32_t at) {
    Link& link = links[at];
    link.merge = link.next < size ? table.find(tokens[at], tokens[link.next]) : Merge{};
    if (link.merge.rank != Merge::never) queue.push(uint64_t{link.merge.rank} << 32 | at);
  };
  for (int32_t at = 0; at < size; ++at) {
    links[at] = {.previous = at - 1, .next = at + 1};
    propose(at);
  }

  while (!queue.empty()) {
    const auto rank = static_cast<uint32_t>(queue.top() >> 32);
    const auto at = static_cast<int32_t>(queue.top());
    queue.pop();
    Link& link = links[at];
    if (tokens[at] == none || link.merge.rank != rank)
      continue;  // An earlier merge undid the pair.
    tokens[at] = link.merge.result;
    tokens[link.next] = none;
    link.next = links[link.next].next;
    if (link.next < size) links[link.next].previous = at;
    if (link.previous >= 0) propose(link.previous);
    propose(at);
  }
  return std::remove(tokens.begin(), tokens.end(), none) - tokens.begin();
}

/// The pairs of characters that meet in some merge. No token can span any other pair, so a long
/// word falls there into short runs. A false "yes" costs only time.
class Seams {
 public:
  void add(std::string_view left, std::string_view right) { bits_[place_of(left, right)] = true; }
  bool may_join(std::string_view left, std::string_view right) const {
    return bits_[place_of(left, right)];
  }

 private:
  static constexpr size_t size = 1 << 20;

  static size_t place_of(std::string_view left, std::string_view right) {
    return hash_pair(utf8::last(left).code, utf8::first(right).code) % size;
  }

  std::vector<bool> bits_ = std::vector<bool>(size);
};

class Bpe final : public Model {
 public:
  explicit Bpe(const TokenizerFile& file)
      : vocabulary_(file.vocabulary()), merges_(file.merges().size()) {
    const Config model = file.settings()["model"];
    read_options(model);
    read_merges(file, model["merges"]);

    for (char32_t code = 0; code < common_characters_.size(); ++code) {
      std::string spelling;
      utf8::append(spelling, code);
      common_characters_[code] = vocabulary_.find(spelling).value_or(none);
    }
    const bool has_fallback = model.flag("byte_fallback", false);
    for (size_t byte = 0; byte < bytes_.size(); ++byte) {
      bytes_[byte] = has_fallback ? vocabulary_.find(to_fallback_token(byte)).value_or(none) : none;
    }
  }

  const Vocabulary& vocabulary() const override { return vocabulary_; }
  TokenId first_added_id() const override { return vocabulary_.size(); }

  void encode(std::string_view word, std::vector<TokenId>& tokens) const override {
    if (ignore_merges_) {
      if (const auto whole = vocabulary_.find(word)) return tokens.push_back(*whole);
    }
    const size_t start = tokens.size();
    spell_out(word, tokens);
    tokens.resize(start + merge(std::span(tokens).subspan(start)));
  }

 private:
  void read_options(const Config& model) {
    if (vocabulary_.size() == 0) model["vocab"].complain("must map tokens to their ids");
    if (model.number("dropout", 0) != 0) model["dropout"].unsupported("null");
    for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      if (!model.text(affix).empty()) model[affix].unsupported("null");
    }
    ignore_merges_ = model.flag("ignore_merges", false);
    fuse_unknown_ = model.flag("fuse_unk", false);
    unknown_name_ = model.text("unk_token");
    if (!unknown_name_.empty()) unknown_ = vocabulary_.find(unknown_name_).value_or(none);
  }

  void read_merges(const TokenizerFile& file, const Config& setting) {
    if (!setting.is_list()) setting.complain("must be a list");
    uint32_t rank = 0;
    std::string joined;
    for (const TokenizerFile::Merge& merge : file.merges()) {
      // The first line of merges.txt.
      if (merge.left == "#version:" && !file.ranks_are_ids()) continue;
      const auto id_of = [&](std::string_view token) {
        if (const auto id = vocabulary_.find(token); id && !token.empty()) return *id;
        setting.complain(fmt::format(R"(joins "{}" and "{}", but the vocabulary has no "{}")",
                                     merge.left, merge.right, token));
      };
      joined.assign(merge.left).append(merge.right);
      const TokenId left = id_of(merge.left);
      const TokenId right = id_of(merge.right);
      const TokenId result = id_of(joined);
      merges_.add(left, right,
                  {file.ranks_are_ids() ? static_cast<uint32_t>(result) : rank++, result});
      seams_.add(merge.left, merge.right);
    }
  }

  /// One token a character. One that the vocabulary lacks becomes its bytes, or else the unknown
  /// token, or else nothing.
  void spell_out(std::string_view word, std::vector<TokenId>& tokens) const {
    const auto byte_token = [&](char byte) { return bytes_[static_cast<unsigned char>(byte)]; };
    bool owes_unknown = false;
    utf8::for_each(word, [&](char32_t code, std::string_view bytes) {
      const TokenId id = code < common_characters_.size() ? common_characters_[code]
                                                          : vocabulary_.find(bytes).value_or(none);
      if (id != none) {
        if (std::exchange(owes_unknown, false)) tokens.push_back(unknown_);
        tokens.push_back(id);
      } else if (std::ranges::count(bytes, none, byte_token) == 0) {
        for (const char byte : bytes) tokens.push_back(byte_token(byte));
      } else if (unknown_ != none) {
        if (std::exchange(owes_unknown, true) && !fuse_unknown_) tokens.push_back(unknown_);
      } else if (!unknown_name_.empty()) {
        reject(R"(the tokenizer has no token for "{}", and lacks its unknown token "{}" too)",
               bytes, unknown_name_);
      }
    });
    if (owes_unknown) tokens.push_back(unknown_);
  }

  /// Merges in place, and returns how many tokens are left.
  size_t merge(std::span<TokenId> tokens) const {
    if (tokens.size() <= short_run) return merge_short(merges_, tokens);
    size_t size = 0;
    for (size_t begin = 0, end = 1; begin < tokens.size(); begin = end++) {
      while (end < tokens.size() && may_join(tokens[end - 1], tokens[end])) ++end;
      const std::span run = tokens.subspan(begin, end - begin);
      const auto merge_run = run.size() <= short_run ? merge_short : merge_long;
      for (const TokenId token : run.first(merge_run(merges_, run))) tokens[size++] = token;
    }
    return size;
  }

  bool may_join(TokenId left, TokenId right) const {
    const std::string_view before = *vocabulary_.spelling(left);
    const std::string_view after = *vocabulary_.spelling(right);
    return before.empty() || after.empty() || seams_.may_join(before, after);
  }

  Vocabulary vocabulary_;
  MergeTable merges_;
  Seams seams_;
  std::array<TokenId, 0x180> common_characters_{};  ///< Enough for every byte-level character.
  std::array<TokenId, 256> bytes_{};
  std::string unknown_name_;
  TokenId unknown_ = none;
  bool fuse_unknown_ = false;
  bool ignore_merges_ = false;
};

}  // namespace

std::unique_ptr<const Model> make_bpe(const TokenizerFile& file) {
  return std::make_unique<Bpe>(file);
}

}  // namespace lockstep::text
