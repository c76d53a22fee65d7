#include "launch/cli/arguments.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/fail.h"
#include "core/json.h"
#include "core/utf8_bytes.h"

namespace lockstep::cli {
namespace {

constexpr std::string_view kNames = "--served-model-name";
constexpr int kDeepestMember = 32;
/// vLLM's short ways to set members of `--speculative-config`.
constexpr auto kSpeculativeMembers = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"--spec-method", "method"},
     {"--spec-model", "model"},
     {"--spec-tokens", "num_speculative_tokens"}});

bool is_flag(const std::string& word) { return word.size() > 1 && word.starts_with('-'); }

/// `--x` for `--no-x`.
std::string positive(const std::string& name) {
  return name.starts_with("--no-") ? "--" + name.substr(5) : name;
}

/// Every flag that takes nothing can be turned off with `no-`.
OwnFlags with_negations(OwnFlags own) {
  return [own = std::move(own)](const std::string& name) {
    return own(positive(name)) == Takes::nothing ? Takes::nothing : own(name);
  };
}

const VllmFlag* find_with_negation(const std::string& name) {
  if (const VllmFlag* flag = find_vllm_flag(name)) return flag;
  const VllmFlag* flag = find_vllm_flag(positive(name));
  return flag && flag->takes == Takes::nothing ? flag : nullptr;
}

/// Text that is not JSON is a string.
Json json_or_text(const std::string& text) {
  try {
    return parse_json(text, "a value");
  } catch (const Error&) {
    return text;
  }
}

/// Sets `a.b` of an object. With `a.b+`, the value's parts between commas join a list there.
void set_member(Json& object, std::string path, const std::string& value) {
  const bool appends = path.ends_with('+');
  if (appends) path.pop_back();
  Json* place = &object;
  for (size_t start = 0; start <= path.size();) {
    const std::string key = path.substr(start, path.find('.', start) - start);
    if (!place->is_object()) *place = Json::object();
    place = &(*place)[key];
    start += key.size() + 1;
  }
  if (!appends) {
    *place = json_or_text(value);
    return;
  }
  if (!place->is_array()) *place = Json::array();
  for (size_t start = 0; start <= value.size();) {
    const std::string item = value.substr(start, value.find(',', start) - start);
    place->push_back(item);
    start += item.size() + 1;
  }
}

/// The name, and any value that is in the same word, as in `--port=1`, `-tp2` and `-O3`.
std::pair<std::string, std::optional<std::string>> split(const std::string& word) {
  for (const std::string_view name : {"-tp", "-pp", "-dp", "-O"}) {
    if (word.starts_with(name) && word.find_first_of("0123456789") == name.size()) {
      return {std::string(name), word.substr(name.size())};
    }
  }
  const size_t equals = word.find('=');
  if (equals == std::string::npos) return {word, std::nullopt};
  return {word.substr(0, equals), word.substr(equals + 1)};
}

}  // namespace

bool Arguments::Given::is_on() const {
  const std::string value = values.empty() ? "true" : utf8::lower_ascii(values.front());
  const bool yes = value == "true" || value == "yes" || value == "on" || value == "1";
  if (!yes && value != "false" && value != "no" && value != "off" && value != "0") {
    reject("{} is '{}', but must be true or false", name, values.front());
  }
  return yes == (name == positive(name));
}

Arguments::Arguments(std::span<const std::string> words, OwnFlags own)
    : own_(with_negations(std::move(own))) {
  for (auto next = words.begin(); next != words.end();) {
    const std::string& word = *next++;
    if (word == "--") {
      positionals_.insert(positionals_.end(), next, words.end());
      break;
    }
    if (!is_flag(word)) {
      positionals_.push_back(word);
      continue;
    }
    const auto [spelling, value] = split(word);
    // The command's own parser reads `-pTEXT`.
    const bool attached =
        word[1] != '-' && word.size() > 2 && own_(word.substr(0, 2)) && !find_vllm_flag(spelling);
    Given& flag = flags_.emplace_back(attached ? Given{.name = word} : identify(spelling));
    if (value && !attached) flag.values.push_back(*value);
    if (flag.takes.value_or(Takes::nothing) == Takes::nothing) continue;
    if (flag.values.empty()) {
      if (next == words.end()) reject("{} needs a value", flag.name);
      flag.values.push_back(*next++);
    }
    while (flag.takes == Takes::several && !value && next != words.end() && !is_flag(*next)) {
      flag.values.push_back(*next++);
    }
  }
  join_members(flags_);
}

Arguments::Given Arguments::identify(std::string spelling) const {
  Given flag;
  if (const size_t dot = spelling.find('.'); dot != std::string::npos) {
    flag.member = spelling.substr(dot + 1);
    spelling.resize(dot);
    if (std::ranges::count(flag.member, '.') >= kDeepestMember) {
      reject("{} names a member more than {} levels down", spelling, kDeepestMember);
    }
  }
  std::ranges::replace(spelling, '_', '-');
  if (!own_(spelling) && !find_with_negation(spelling)) {
    spelling = complete_vllm_flag(spelling).value_or(spelling);
  }
  for (const auto& [name, member] : kSpeculativeMembers) {
    if (spelling != name) continue;
    if (!flag.member.empty())
      reject("{} takes no JSON object, so it has no member {}", name, flag.member);
    spelling = "--speculative-config";
    flag.member = member;
  }
  const VllmFlag* theirs = own_(spelling) ? nullptr : find_with_negation(spelling);
  flag.name = theirs && theirs->short_name == spelling ? theirs->name : spelling;
  flag.takes = own_(flag.name);
  if (!flag.takes && theirs) flag.takes = theirs->takes;
  if (!flag.member.empty() && flag.takes.value_or(Takes::one) != Takes::one) {
    reject("{} takes no JSON object, so it has no member {}", flag.name, flag.member);
  }
  return flag;
}

/// Each member joins the object that its flag was last given.
void Arguments::join_members(std::vector<Given>& flags) {
  std::vector<Given> joined;
  for (Given& flag : flags) {
    if (!flag.member.empty() && flag.takes) {
      const auto last = std::ranges::find(joined.rbegin(), joined.rend(), flag.name, &Given::name);
      Json object = last == joined.rend() ? Json() : json_or_text(last->values.front());
      set_member(object, std::exchange(flag.member, {}), flag.values.front());
      flag.values = {to_text(object)};
      if (last != joined.rend()) joined.erase(std::next(last).base());
    }
    joined.push_back(std::move(flag));
  }
  flags = std::move(joined);
}

std::optional<std::string> Arguments::config_file() const {
  std::optional<std::string> file;
  for (const Given& flag : flags_) {
    if (flag.name != "--config" || !own_(flag.name)) continue;
    if (file) reject("--config is given twice; put the flags in one file");
    file = flag.values.front();
  }
  return file;
}

void Arguments::add_defaults(const std::vector<ConfigEntry>& entries, const std::string& file) {
  std::set<std::string> given;
  for (const Given& flag : flags_) given.insert(positive(flag.name));
  if (!positionals_.empty()) given.insert("--model");

  std::vector<Given> defaults;
  for (const auto& [key, values] : entries) {
    Given flag = identify(key.starts_with('-') ? key : "--" + key);
    if (!flag.takes || flag.name == "--config") {
      reject("{} sets {}, which is no flag that this command can take from it", file, key);
    }
    if (values.empty() || given.contains(positive(flag.name))) continue;
    if (flag.takes == Takes::one_each_time) {
      for (const std::string& value : values) defaults.push_back({flag.name, flag.takes, {value}});
      continue;
    }
    flag.values = values;
    flag.from_file = true;
    if (values.size() > 1 && flag.takes != Takes::several) {
      if (own_(flag.name)) reject("{} gives {} a list, but it takes one value", file, key);
      flag.values = {to_text(values)};
    }
    defaults.push_back(std::move(flag));
  }
  join_members(defaults);
  flags_.insert(flags_.begin(), defaults.begin(), defaults.end());
}

bool Arguments::is_ignored(const Given& flag) const {
  const VllmFlag* theirs = find_with_negation(flag.name);
  const bool own = own_(flag.name).has_value();
  if (!theirs || (own && theirs->treatment != Treatment::works)) return false;
  if (!theirs->harmless.empty()) {
    const Json value = json_or_text(flag.values.front());
    const std::string text = value.is_string() ? flag.values.front() : to_text(value);
    if (std::ranges::count(theirs->harmless, text) > 0) return true;
  }
  if (own) return false;
  const bool off = flag.takes == Takes::nothing && !flag.is_on();
  if (theirs->treatment == Treatment::ignored || off) return true;
  if (theirs->treatment == Treatment::works) reject("{} is a flag of `lockstep serve`", flag.name);
  if (theirs->harmless.empty()) reject("{} is not supported: {}", flag.name, theirs->note);
  reject("{} {} is not supported (only {}): {}", flag.name, flag.values.front(),
         fmt::join(theirs->harmless, ", "), theirs->note);
}

std::vector<std::string> Arguments::screen() {
  std::vector<std::string> ignored;
  std::vector<Given> kept;
  for (const Given& flag : flags_) {
    const auto same = [&](const Given& other) { return other.name == flag.name; };
    const bool drops = is_ignored(flag);
    if (drops || flag.name == kNames) std::erase_if(kept, same);  // The last one wins.
    if (!drops) {
      kept.push_back(flag);
    } else if (std::ranges::count(ignored, flag.name) == 0) {
      ignored.push_back(flag.name);
    }
  }
  flags_ = std::move(kept);

  // In `--served-model-name NAME MODEL`, the last word is no name.
  const auto names = std::ranges::find(flags_, kNames, &Given::name);
  if (names != flags_.end() && !names->from_file && names->values.size() > 1 &&
      positionals_.empty() && std::ranges::count(flags_, "--model", &Given::name) == 0) {
    positionals_.push_back(std::move(names->values.back()));
    names->values.pop_back();
  }
  return ignored;
}

std::vector<std::string> Arguments::words() const {
  std::vector<std::string> words;
  for (const Given& flag : flags_) {
    if (flag.takes == Takes::nothing) {
      words.push_back(positive(flag.name) + (flag.is_on() ? "" : "=false"));
    } else if (!flag.takes) {
      words.push_back(flag.name);
    } else {
      for (const std::string& value : flag.values) words.insert(words.end(), {flag.name, value});
    }
  }
  // Ahead of the flags, where none can take them for its own.
  const bool plain = std::ranges::none_of(positionals_, is_flag);
  if (!plain) words.emplace_back("--");
  words.insert(plain ? words.begin() : words.end(), positionals_.begin(), positionals_.end());
  return words;
}

}  // namespace lockstep::cli
