#include "core/json.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/fail.h"
#include "core/model_file.h"
#include "core/text_file.h"
#include "core/utf8_bytes.h"

namespace lockstep {
namespace {

/// Copying, comparing and printing a value all recurse, so its depth bounds their stack.
constexpr size_t max_depth = 128;
constexpr size_t max_file_mebibytes = 256;
/// Token ids take less memory than other values, and are many.
constexpr size_t max_body_token_ids = size_t{1} << 22;

/// nlohmann's message, less its prefixes and its quotation of the input, which may be huge.
std::string cause_of(const Json::exception& error) {
  std::string cause = error.what();
  if (const size_t quotation = cause.find("; last read: "); quotation != std::string::npos) {
    cause.resize(quotation);
  }
  if (cause.find("number overflow") != std::string::npos) return "a number is too large";
  if (cause.ends_with("ill-formed UTF-8 byte")) return "a byte is not UTF-8; save it as UTF-8";
  const size_t prefix = cause.find(" - ");
  return prefix == std::string::npos ? cause : cause.substr(prefix + 3);
}

/// Names what people write that JSON lacks, given the text on each side of where parsing stopped.
std::optional<std::string> usual_slip(std::string_view before, std::string_view rest) {
  const auto starts = [&](auto... words) { return (rest.starts_with(words) || ...); };
  if (starts("//", "/*", "#")) return "JSON has no comments";
  if (starts("```")) return "remove the Markdown fence";
  if (starts("NaN", "Infinity")) return "JSON has no NaN or Infinity; write a number or null";
  if (starts("True", "False", "None")) return "JSON writes true, false and null";
  if (starts("'", "“")) return "a string needs straight double quotes";
  before = before.substr(0, before.find_last_not_of(" \t\r\n") + 1);
  if (starts("}", "]") && before.ends_with(',')) return "remove the comma after the last item";
  return std::nullopt;
}

/// Builds a document from the parser's events. `Json`'s own builder searches all of an object's
/// keys for each new one, and copies every value whenever the object grows.
class Builder {
 public:
  Builder(std::string_view text, std::string_view what, bool is_body)
      : text_(text), what_(what), is_body_(is_body) {}

  Json take() { return std::move(values_.back()); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(const std::string& value) { return add(value); }
  bool binary(const Json::binary_t& /*value*/) { return false; }
  bool start_array(size_t /*size*/) { return open(); }
  bool start_object(size_t /*size*/) { return open(); }

  bool key(const std::string& name) {
    if (starts_.size() == 1) field_ = name;
    keys_.push_back(name);
    return true;
  }

  bool end_array() {
    const auto first = values_.begin() + starts_.back();
    return close(
        Json::array_t(std::make_move_iterator(first), std::make_move_iterator(values_.end())));
  }

  bool end_object() {
    const size_t count = values_.size() - starts_.back();
    const size_t first_key = keys_.size() - count;
    Json::object_t object;
    Json::object_t::Container& members = object;
    members.reserve(count);
    std::unordered_map<std::string_view, size_t> places(count);
    for (size_t i = 0; i < count; ++i) {
      // As in Python, a repeated key keeps its first place and its last value.
      const auto [place, is_new] = places.try_emplace(keys_[first_key + i], members.size());
      if (is_new) members.emplace_back(place->first, nullptr);
      members[place->second].second = std::move(values_[starts_.back() + i]);
    }
    keys_.resize(first_key);
    return close(std::move(object));
  }

  bool parse_error(size_t bytes_read, const std::string& /*token*/, const Json::exception& error) {
    const std::string_view before = text_.substr(0, std::max<size_t>(bytes_read, 1) - 1);
    const std::string_view line = before.substr(before.rfind('\n') + 1);
    const std::string cause = cause_of(error);
    const bool in_string = cause.starts_with("invalid string");
    reject("{} is not valid JSON at line {}, column {}: {}", what_,
           std::ranges::count(before, '\n') + 1, utf8::length(line) + 1,
           in_string ? cause : usual_slip(before, text_.substr(before.size())).value_or(cause));
  }

 private:
  bool add(Json value) {
    if (is_body_) count(value);
    values_.push_back(std::move(value));
    return true;
  }

  void count(const Json& value) {
    const std::string_view field = field_;
    if (value.is_number_integer() &&
        (field == "prompt" || field == "tokens" || field == "resume_token_ids")) {
      if (++token_ids_ <= max_body_token_ids) return;
      reject_field(std::string(field), "{} has more than the limit of {} token ids; split it",
                   what_, max_body_token_ids);
    }
    if (++counted_ <= kMaxRequestValues) return;
    // The server logs the field at fault, so it cannot be any text that a client chooses.
    constexpr std::array may_be_large = {"messages",
                                         "tools",
                                         "chat_template_kwargs",
                                         "prompt",
                                         "stop",
                                         "stop_token_ids",
                                         "logit_bias",
                                         "response_format",
                                         "structured_outputs",
                                         "input",
                                         "allowed_token_ids"};
    const bool known = std::ranges::count(may_be_large, field) > 0;
    reject_field(known ? std::string(field) : "",
                 "{} has more than the limit of {} JSON values; send fewer", what_,
                 kMaxRequestValues);
  }

  bool open() {
    if (starts_.size() == max_depth) {
      reject("{} is nested too deeply: JSON may have a depth of {} at most", what_, max_depth);
    }
    starts_.push_back(values_.size());
    return true;
  }

  bool close(Json container) {
    values_.resize(starts_.back());
    starts_.pop_back();
    return add(std::move(container));
  }

  std::string_view text_;
  std::string_view what_;
  bool is_body_;
  std::string field_;  ///< The outermost object's latest key.
  size_t counted_ = 0;
  size_t token_ids_ = 0;
  std::vector<Json> values_;  ///< The members so far of every open container, outermost first.
  std::vector<std::string> keys_;
  std::vector<size_t> starts_;  ///< Where each open container starts in `values_`.
};

Json parse(std::string_view text, std::string_view what, bool is_body) {
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) {
    reject("{} is not valid JSON: it is empty", what);
  }
  Builder builder(text, what, is_body);
  Json::sax_parse(text.data(), text.data() + text.size(), &builder);
  // The parser takes a zero byte for the end, and would ignore whatever follows.
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos) {
    reject("{} is not valid JSON: byte {} is zero", what, zero);
  }
  return builder.take();
}

}  // namespace

std::string read_text_file(const std::filesystem::path& path) {
  return read_text({path, O_RDONLY}, max_file_mebibytes);
}

Json parse_json(std::string_view text, std::string_view what) { return parse(text, what, false); }

Json parse_request_body(std::string_view text) { return parse(text, "the request body", true); }

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(read_model_text(path.parent_path(), path.filename()), path.string());
}

std::string to_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lockstep
