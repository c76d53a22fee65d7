// Kimi's tokenizer. tiktoken.model has a line for each token: its bytes in base64, and its rank.
// tokenizer_config.json names the ids after those. The rest is fixed by the maker's Python class.

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "core/fail.h"
#include "core/model_file.h"
#include "core/text/byte_level.h"
#include "core/text/tokenizer_file.h"

namespace lockstep::text {
namespace {

constexpr TokenId reserved_ids = 256;
constexpr size_t max_token_bytes = 4096;
constexpr size_t max_merges = size_t{1} << 23;

/// The pattern for words, as a JSON string holds it.
std::string kimi_words() {
  constexpr std::string_view upper = R"([\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]])";
  constexpr std::string_view lower = R"([\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]])";
  constexpr std::string_view lead = R"([^\\r\\n\\p{L}\\p{N}]?)";
  constexpr std::string_view ending = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
  constexpr std::string_view han = R"([\\p{Han}]+)";
  constexpr std::string_view rest =
      R"(\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)";
  return fmt::format("{0}|{1}{2}*{3}+{4}|{1}{2}+{3}*{4}|{5}", han, lead, upper, lower, ending,
                     rest);
}

std::optional<TokenId> read_id(std::string_view text) {
  TokenId id = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), id);
  const bool whole = error == std::errc() && end == text.data() + text.size();
  return whole && id >= 0 && id <= Vocabulary::max_id ? std::optional(id) : std::nullopt;
}

[[noreturn]] void damaged(const std::filesystem::path& path, const std::string& cause) {
  reject("{} is damaged: {}; download it again", path.string(), cause);
}

/// Removes the text's first word, and returns it.
std::string_view take_word(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  const std::string_view word = text.substr(0, text.find_first_of(" \t"));
  text.remove_prefix(word.size());
  return word;
}

/// The tokens by rank, as byte-level vocabularies spell them.
std::deque<std::string> read_tokens(const std::filesystem::path& path) {
  const std::string text = read_model_text(path.parent_path(), path.filename());
  std::deque<std::string> tokens;
  std::string_view rest = text;
  for (size_t number = 1; !rest.empty(); ++number) {
    std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<size_t>(rest.size(), 1));
    const std::string_view word = take_word(line);
    if (word.empty()) continue;
    const std::string bytes = from_base64(word).value_or("");
    const std::optional<TokenId> rank = read_id(take_word(line));
    if (bytes.empty() || !rank || !take_word(line).empty()) {
      damaged(path, fmt::format("line {} is not a token in base64, a space, and a rank up to {}",
                                number, Vocabulary::max_id));
    }
    if (bytes.size() > max_token_bytes) {
      reject("{}: the token in line {} has {} bytes, but one may have at most {}", path.string(),
             number, bytes.size(), max_token_bytes);
    }
    if (*rank >= std::ssize(tokens)) tokens.resize(*rank + 1);
    if (!tokens[*rank].empty()) {
      damaged(path, fmt::format("line {} repeats the rank {}", number, *rank));
    }
    tokens[*rank] = to_byte_level(bytes);
  }
  if (const auto gap = std::ranges::find(tokens, std::string()); gap != tokens.end()) {
    damaged(path, fmt::format("no token has the rank {}", gap - tokens.begin()));
  }
  return tokens;
}

/// The ids after the vocabulary's, in order, as tokenizer.json would list them.
std::string added_tokens(const Config& listed, const Vocabulary& vocabulary) {
  const TokenId first = vocabulary.size();
  std::map<TokenId, std::string> tokens;
  for (TokenId id = first; id < first + reserved_ids; ++id) {
    tokens[id] = fmt::format(R"("<|reserved_token_{}|>")", id);
  }
  for (const auto& [number, token] : listed.members()) {
    const auto place = tokens.find(read_id(number).value_or(-1));
    if (place == tokens.end()) {
      token.complain(fmt::format(
          "is not one of the {} ids after the {} tokens of tiktoken.model; download both again",
          reserved_ids, first));
    }
    const Config content = token["content"];
    if (content.as_text().empty() || vocabulary.find(content.as_text())) {
      content.must_be("a text that is no token of tiktoken.model");
    }
    place->second = to_text(content.json());
  }
  std::set<std::string_view> seen;
  std::vector<std::string> list;
  for (const auto& [id, content] : tokens) {
    if (!seen.insert(content).second) listed.complain(fmt::format("has two ids for {}", content));
    list.push_back(fmt::format(R"({{"content": {}, "normalized": false}})", content));
  }
  return fmt::format("[{}]", fmt::join(list, ","));
}

}  // namespace

void TokenizerFile::read_tiktoken(const std::filesystem::path& path) {
  const Config config(path.parent_path() / "tokenizer_config.json");
  if (config.text("tokenizer_class") != "TikTokenTokenizer") {
    config.refuse(
        "tokenizer_class",
        "Lockstep reads a tiktoken.model only for Kimi's TikTokenTokenizer, since the file "
        "does not say how words are split; convert it to a tokenizer.json");
  }
  unescaped_ = read_tokens(path);
  for (const std::string& token : unescaped_) {
    vocabulary_.push_back({token, static_cast<TokenId>(vocabulary_.size())});
  }
  const Vocabulary vocabulary(vocabulary_);
  for (int byte = 0; byte < 256; ++byte) {
    if (vocabulary.find(to_byte_level(std::string(1, static_cast<char>(byte))))) continue;
    damaged(path, fmt::format("it has no token for the byte 0x{:02X}", byte));
  }

  // Any two tokens that spell a third may merge.
  ranks_are_ids_ = true;
  for (const auto& [token, id] : vocabulary_) {
    if (const TokenId last = vocabulary.find(token).value_or(id); last != id) {
      damaged(path, fmt::format("the ranks {} and {} have the same token", id, last));
    }
    for (size_t cut = 1; cut < token.size(); ++cut) {
      const Merge merge{token.substr(0, cut), token.substr(cut)};
      if (vocabulary.find(merge.left) && vocabulary.find(merge.right)) merges_.push_back(merge);
    }
    if (merges_.size() > max_merges) {
      reject("{} allows more than the limit of {} merges; check that it is the right file",
             path.string(), max_merges);
    }
  }

  constexpr std::string_view stages = R"({{
      "model": {{"type": "BPE", "vocab": {{}}, "merges": [], "ignore_merges": true}},
      "added_tokens": {},
      "pre_tokenizer": {{"type": "Sequence", "pretokenizers": [
        {{"type": "Split", "pattern": {{"Regex": "{}"}}}},
        {{"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}}]}},
      "decoder": {{"type": "ByteLevel"}}}})";
  const std::string added = added_tokens(config.required("added_tokens_decoder"), vocabulary);
  settings_ = Config::parse(fmt::format(stages, added, kimi_words()), path.string());
}

}  // namespace lockstep::text
