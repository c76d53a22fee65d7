#include "launch/batch/input.h"

#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/fields.h"
#include "launch/dialects/routes.h"

namespace lockstep::batch {
namespace {

constexpr size_t kMaxLineMebibytes = 64;

/// Spacing, escapes and the order of the body's own keys make no difference. The order of deeper
/// keys does, since a chat template can see it.
Digest digest_of(const std::string& custom_id, const std::string& url, const Json& body) {
  std::map<std::string, std::string> fields;
  for (const auto& [key, value] : body.items()) fields[to_text(key)] = to_text(value);
  std::string text = fmt::format("{}\n{}\n", custom_id, url);
  for (const auto& [key, value] : fields) text += fmt::format("{}:{}\n", key, value);
  return Digest::of(text);
}

/// Errors give the place by column alone, since a line number would always be 1.
Json parse_line(const std::string& text) {
  try {
    return parse_json(text, "the line");
  } catch (const Error& error) {
    constexpr std::string_view kFirstLine = "line 1, ";
    std::string message = error.what();
    const size_t at = message.find(kFirstLine);
    reject("{}", at == message.npos ? message : message.erase(at, kFirstLine.size()));
  }
}

std::string without_spaces(std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\t'; });
  return text;
}

/// Throws for a file whose lines would nearly all get an error that misses the point.
void check_is_json_lines(const Descriptor& file, const std::string& name, bool has_request) {
  LineReader lines(file, 64);
  const std::optional<Line> first = lines.next();
  if (!first) return;
  if (!has_request && first->text.find('\0') != std::string::npos) {
    reject("{} is not text: line {} has a zero byte; unpack it, or save it as UTF-8", name,
           first->number);
  }
  const std::string start = without_spaces(first->text);
  if (start != "[" && start != "{" && !start.starts_with("[{")) return;
  // In an array with an item on each line, the last has no comma and passes for a request.
  std::string end;
  while (const std::optional<Line> line = lines.next()) end = line->text;
  if (has_request && (start != "[" || without_spaces(end) != "]")) return;
  reject(
      "{} is not JSON Lines: it needs one whole request on each line; "
      "`jq -c '.[]'` converts an array, and `jq -c .` indented objects",
      name);
}

}  // namespace

BatchInput::BatchInput(std::filesystem::path path)
    : path_(std::move(path)), file_(open_as_utf8(path_)), lines_(*file_, kMaxLineMebibytes << 20) {}

Unfinished BatchInput::survey() {
  Unfinished requests;
  while (const std::optional<BatchRequest> request = next()) {
    requests.emplace(request->ticket.request, request->ticket.line);
  }
  check_is_json_lines(*file_, path_.string(), !first_lines_.empty());
  rewind();
  return requests;
}

void BatchInput::rewind() { lines_ = LineReader(*file_, kMaxLineMebibytes << 20); }

std::optional<BatchRequest> BatchInput::next() {
  const std::optional<Line> line = lines_.next();
  if (!line) return std::nullopt;
  BatchRequest request{.ticket = {.line = line->number}, .bytes = line->text.size()};
  try {
    parse(*line, request);
    has_requests_ = true;
  } catch (const Error& error) {
    if (first_fault_.empty()) first_fault_ = fmt::format("line {}: {}", line->number, error.what());
    request.refusal = openai::error_reply(error);
    request.ticket.request =
        Digest::of(fmt::format("line {}\n{}\n{}", line->number, error.what(), line->text));
  }
  return request;
}

void BatchInput::parse(const Line& line, BatchRequest& request) {
  if (line.too_long) reject("the line is longer than the limit of {} MiB", kMaxLineMebibytes);
  const auto json = std::make_shared<const Json>(parse_line(line.text));
  if (!json->is_object()) {
    reject("the line is {}, but must be an object with custom_id, method, url and body",
           describe(*json));
  }
  const Fields fields(*json);

  const Fields id = fields["custom_id"];
  if (!id.is_text() && !id.json().is_number_integer()) id.must_be("a string");
  const std::string& custom_id = request.ticket.custom_id = to_text(id.json());
  const uint64_t first = first_lines_.try_emplace(Digest::of(custom_id), line.number).first->second;
  if (first != line.number) {
    reject_field("custom_id", "custom_id {} is a duplicate of line {}'s; give each line its own",
                 custom_id, first);
  }

  const std::string method = fields.text("method", "POST");
  if (method != "POST" && method != "post") {
    reject_field("method", "method is {}, but must be POST", describe(method));
  }
  const std::string url = fields["url"].as_text();
  const std::optional<openai::Dialect> dialect = dialects::dialect_at(url);
  if (!dialect) {
    reject_field("url", "url is {}, but must be {}", describe(url), dialects::kAnswerRoutes);
  }
  const Fields body = fields["body"].as_object();

  request.dialect = *dialect;
  request.body = {json, &body.json()};
  request.ticket.request = digest_of(custom_id, url, body.json());
}

}  // namespace lockstep::batch
