#include "core/text/control_tokens.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <random>

#include "core/fail.h"
#include "core/text/folder_tokenizer.h"
#include "core/text/jinja/string_ops.h"
#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

constexpr size_t npos = std::string_view::npos;
constexpr size_t mark_digits = 12;
constexpr size_t code_digits = 7;
constexpr size_t max_masks = size_t{1} << 20;
constexpr size_t longest_name = 256;

/// A model writes these within its own turn, so its earlier answers may hold them.
constexpr std::string_view answer_tags[] = {"<think>", "</think>", "<tool_call>", "</tool_call>",
                                            "<|python_tag|>"};
/// The roles and keys that a chat is made of.
constexpr std::string_view chat_words[] = {"system",
                                           "user",
                                           "assistant",
                                           "tool",
                                           "role",
                                           "content",
                                           "text",
                                           "type",
                                           "id",
                                           "name",
                                           "function",
                                           "arguments",
                                           "reasoning",
                                           "description",
                                           "parameters",
                                           "properties",
                                           "tool_call_id",
                                           "tool_calls",
                                           "thinking",
                                           "required",
                                           "object",
                                           "string",
                                           "reasoning_content"};

bool is_word_character(char32_t code) {
  const char category = jinja::category_of(code)[0];
  return category == 'L' || category == 'N';
}

bool is_bracket(char32_t code) { return !is_word_character(code); }

/// The size of the longest key that `text` starts with, or zero.
size_t longest_prefix(const PrefixTree& keys, std::string_view text) {
  size_t longest = 0;
  keys.for_each_prefix(text, [&](size_t size, int32_t) { longest = size; });
  return longest;
}

/// Its only 9 is its first digit, so no digits beside it can make it seem to start elsewhere.
std::string new_mark() {
  std::random_device random;
  std::string mark = "9";
  while (mark.size() < mark_digits) mark += static_cast<char>('0' + random() % 9);
  return mark;
}

std::set<std::string, std::less<>> quoted_in(std::string_view source) {
  std::set<std::string, std::less<>> texts;
  for (const char quote : {'"', '\''}) {
    for (size_t begin = source.find(quote), end = 0; begin != npos; begin = end) {
      end = source.find(quote, begin + 1);
      if (end - begin <= longest_name) texts.emplace(source.substr(begin + 1, end - begin - 1));
    }
  }
  return texts;
}

/// What the templates write around a conversation with no tools. Empty if they refuse one.
std::string plain_turns(const ChatTemplates& templates) {
  constexpr std::string_view turns = R"({"role": "user", "content": "a"},
      {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"})";
  for (const char* system : {R"({"role": "system", "content": "d"},)", ""}) {
    try {
      return templates.render({.messages_json = fmt::format("[{}{}]", system, turns)});
    } catch (const Error&) {
      continue;
    }
  }
  return {};
}

}  // namespace

ControlTokens::ControlTokens(const Pipeline& pipeline, const ChatTemplates& templates)
    : pipeline_(pipeline), quoted_(quoted_in(templates.source())), mark_(new_mark()) {
  const std::string turns = plain_turns(templates);
  // One pass over each, since a tokenizer may have thousands of added tokens.
  const auto added_in = [&](std::string_view text) {
    PrefixTree spellings;
    for (const auto& [spelling, id] : pipeline.added_ids()) spellings.add(spelling, id);
    std::unordered_set<TokenId> found;
    for (; !text.empty(); text.remove_prefix(1)) {
      spellings.for_each_prefix(text, [&](size_t, TokenId id) { found.insert(id); });
    }
    return found;
  };
  const std::unordered_set<TokenId> in_source = added_in(templates.source());
  const std::unordered_set<TokenId> in_turns = added_in(turns);

  for (const auto& [spelling, id] : pipeline.added_ids()) {
    const AddedToken& token = pipeline.added(id);
    const std::string_view visible = utf8::strip_left(spelling, utf8::is_space);
    const bool is_tag = !visible.empty() && is_bracket(utf8::first(visible).code) &&
                        !utf8::strip_left(visible, is_bracket).empty();
    const bool is_templates = in_source.contains(id) || in_turns.contains(id) ||
                              spelling.starts_with("<|") || spelling.starts_with("<｜");
    if (!visible.empty() && (token.special || (is_tag && is_templates))) {
      add(spelling, token, /*marks_turns=*/turns.empty() || in_turns.contains(id));
    } else {
      ordinary_.add(token);
    }
  }
  for (const std::string_view tag : answer_tags) {
    assistants_tags_.add(tag, 0);
    const auto token = pipeline.added_ids().find(std::string(tag));
    if (token == pipeline.added_ids().end() || !pipeline.added(token->second).special) {
      systems_tags_.add(tag, 0);
    }
  }
}

void ControlTokens::add(const std::string& spelling, const AddedToken& token, bool marks_turns) {
  ids_.insert(token.id);
  any_normalized_ = any_normalized_ || token.normalized;
  const char32_t first = utf8::first(spelling).code;
  if (is_bracket(first) && !utf8::is_space(first)) {
    openers_.insert(first);
  } else {
    worded_.add(spelling, 0);
  }
  names_.add(utf8::to_lower(utf8::strip_right(utf8::strip_left(spelling, is_bracket), is_bracket)),
             0);
  // An answer shows such a tag as text, and a system prompt may tell the model to write it.
  if (!token.special && !marks_turns) {
    assistants_tags_.add(spelling, 0);
    systems_tags_.add(spelling, 0);
  }
}

size_t ControlTokens::find_bare_name(std::string_view text) const {
  const std::string_view rest = utf8::strip_left(text, is_bracket);
  if (rest.empty()) return npos;
  const std::string lower = utf8::to_lower(utf8::repaired(rest.substr(0, longest_name)));
  bool found = false;
  names_.for_each_prefix(lower, [&](size_t size, int32_t) {
    const std::string_view after = std::string_view(lower).substr(size);
    found = found || after.empty() || (after[0] != '_' && is_bracket(utf8::first(after).code));
  });
  return found && !quoted_.contains(text) ? text.size() - rest.size() : npos;
}

void ControlTokens::Masker::mask_messages(Json& messages) {
  static const PrefixTree no_tags;
  for (Json& message : messages) {
    const auto found = message.find("content");
    if (found == message.end()) {
      mask(message);
      continue;
    }
    const auto has_role = [&](const char* role) {
      return message.contains("role") && message["role"] == role;
    };
    Json content = std::exchange(*found, nullptr);
    mask(content, has_role("assistant")                         ? &tokens_.assistants_tags_
                  : has_role("system") || has_role("developer") ? &tokens_.systems_tags_
                                                                : &no_tags);
    mask(message);
    message["content"] = std::move(content);
  }
}

void ControlTokens::Masker::mask_variables(Json& variables) {
  for (Json& value : variables) mask(value);
}

void ControlTokens::Masker::mask(Json& value, const PrefixTree* kept) {
  if (value.is_string()) {
    mask(value.get_ref<std::string&>(), kept);
  } else if (value.is_array()) {
    for (Json& item : value) mask(item, kept);
  } else if (value.is_object()) {
    Json::object_t::Container& members = value.get_ref<Json::object_t&>();
    Json::object_t::Container masked;
    masked.reserve(members.size());
    for (auto& [key, member] : members) {
      std::string name = key;
      mask(name, kept);
      mask(member, kept);
      masked.emplace_back(std::move(name), std::move(member));
    }
    members.swap(masked);
  }
}

void ControlTokens::Masker::mask(std::string& text, const PrefixTree* kept) {
  if (!kept && std::ranges::count(chat_words, text) > 0) return;
  const size_t name = kept ? npos : tokens_.find_bare_name(text);
  std::string masked;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const std::string_view rest = std::string_view(text).substr(at);
    if (const size_t tag = kept ? longest_prefix(*kept, rest) : 0) {
      at += tag;
      continue;
    }
    const utf8::Character next = utf8::first(rest);
    if (at == name || is_opener(next.code, rest.substr(0, next.size)) ||
        longest_prefix(tokens_.worded_, rest) > 0) {
      if (++masks_ > max_masks) {
        reject_field("messages",
                     "the chat has more than {} characters that could begin a special token, such "
                     "as '<', which is the limit; shorten it",
                     max_masks);
      }
      masked.append(text, done, at - done);
      masked += fmt::format("{}{:0{}}", tokens_.mark_, uint32_t{next.code}, code_digits);
      done = at + next.size;
    }
    at += next.size;
  }
  if (done > 0) text = masked.append(text, done);
}

bool ControlTokens::Masker::is_opener(char32_t code, std::string_view bytes) {
  if (tokens_.openers_.contains(code)) return true;
  if (code < 0x80 || !tokens_.any_normalized_) return false;
  const auto [known, is_new] = normalizes_to_opener_.try_emplace(code, false);
  if (is_new) {
    utf8::for_each(tokens_.pipeline_.normalize(bytes), [&](char32_t normal, std::string_view) {
      if (tokens_.openers_.contains(normal)) known->second = true;
    });
  }
  return known->second;
}

void ControlTokens::unmask(Piece piece, const std::function<void(TokenId)>& on_token,
                           const OnPiece& on_text) const {
  std::string_view rest = piece.text;
  std::string text;
  for (size_t at = 0; (at = rest.find(mark_)) != npos;) {
    text += rest.substr(0, at);
    rest.remove_prefix(at + mark_digits);
    const std::string_view digits = rest.substr(0, code_digits);
    uint32_t code = 0;
    rest.remove_prefix(std::from_chars(digits.data(), digits.data() + digits.size(), code).ptr -
                       digits.data());
    utf8::append(text, code);
  }
  if (rest.size() == piece.text.size()) return on_text(piece);
  // A template that cuts a mask short leaves a code that may be no character's.
  ordinary_.split({utf8::repaired(text.append(rest)), piece.starts_input}, on_token, on_text);
}

std::vector<TokenId> ControlTokens::found_in(std::string_view prompt) const {
  std::vector<TokenId> found;
  pipeline_.split_at_added(
      prompt,
      [&](TokenId token) {
        if (contains(token)) found.push_back(token);
      },
      [](Piece) {});
  return found;
}

std::vector<TokenId> ControlTokens::encode(std::string_view prompt,
                                           const std::optional<std::string>& masked,
                                           bool add_special_tokens) const {
  const bool differs = masked && found_in(prompt) != found_in(*masked);
  return pipeline_.encode(differs ? *masked : prompt, add_special_tokens, this);
}

const ControlTokens* control_tokens_of(const Tokenizer& tokenizer) {
  const auto* loaded = dynamic_cast<const FolderTokenizer*>(&tokenizer);
  return loaded ? &loaded->control_tokens() : nullptr;
}

}  // namespace lockstep::text
