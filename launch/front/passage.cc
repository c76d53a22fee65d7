#include "launch/front/passage.h"

#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "launch/dialects/responses.h"
#include "launch/dialects/routes.h"
#include "launch/front/prefixes.h"
#include "launch/server/relay_wire.h"

namespace lockstep::front {
namespace {

constexpr std::string_view kResponses = "/v1/responses";

/// Null unless `object` is one, and has it.
const Json& member(const Json& object, const char* key) {
  static const Json nothing;
  const auto found = object.find(key);
  return found == object.end() ? nothing : *found;
}

std::string text_in(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

/// What becomes the prompt, in about the order that templates have it.
std::string prompt_text(const Json& body) {
  std::string text;
  for (const char* key : {"tools", "instructions", "system", "messages", "input", "prompt"}) {
    if (const Json& value = member(body, key); !value.is_null()) text += to_text(value);
  }
  return text;
}

uint64_t hash_of(const std::string& text) { return XXH3_64bits(text.data(), text.size()); }

std::vector<std::shared_ptr<const dialects::StoredResponse>> recall(const Json& body,
                                                                    const dialects::Shelf& shelf) {
  std::vector<std::string> ids = {text_in(member(body, "previous_response_id"))};
  for (const Json& item : member(body, "input")) {
    const Json& type = member(item, "type");
    if (type == "item_reference" || (type.is_null() && member(item, "role").is_null())) {
      ids.push_back(dialects::response_of_item(text_in(member(item, "id"))));
    }
  }
  std::vector<std::shared_ptr<const dialects::StoredResponse>> recalled;
  std::set<std::string> seen;
  size_t bytes = 0;
  for (const std::string& id : ids) {
    const auto response = seen.insert(id).second ? shelf.find(id) : nullptr;
    if (!response) continue;
    // Only the response that is continued needs its conversation.
    recalled.push_back(&id == &ids.front() ? response
                                           : std::make_shared<dialects::StoredResponse>(
                                                 dialects::StoredResponse{id, {}, response->body}));
    bytes += recalled.back()->history.size() + recalled.back()->body.size();
    if (bytes > relay::kMaxRecalledBytes) {
      reject_field("input", "input takes more than {} bytes from the store; send less",
                   relay::kMaxRecalledBytes);
    }
  }
  return recalled;
}

}  // namespace

void Outbox::put(HttpReply part) {
  const std::scoped_lock lock(mutex_);
  if (!wake_) return;
  if (unread_) {
    unread_->body += part.body;
    unread_->more = part.more;
  } else {
    unread_ = std::move(part);
    wake_();
  }
}

std::optional<HttpReply> Outbox::take() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(unread_, std::nullopt);
}

size_t Outbox::unread() const {
  const std::scoped_lock lock(mutex_);
  return unread_ ? unread_->body.size() : 0;
}

bool Outbox::ready() const {
  const std::scoped_lock lock(mutex_);
  return unread_.has_value();
}

void Outbox::close() {
  const std::scoped_lock lock(mutex_);
  wake_ = nullptr;
}

Passage::Passage(HttpRequest request, std::optional<size_t> key, Commons& commons,
                 std::function<void()> wake)
    : id_(std::move(request.id)),
      path_(std::move(request.path)),
      key_(key),
      commons_(commons),
      relayed_(dialects::dialect_at(path_).has_value()),
      claim_(&commons.replies),
      outbox_(std::move(wake)) {
  if (relayed_) {
    read_order(request.body);
  } else if (request.method == "POST") {
    message_ = request.body.empty() ? " " : std::move(request.body);  // None would make it a GET.
  }
}

void Passage::read_order(const std::string& body) {
  const Json fields = parse_request_body(body);
  streams_ = member(fields, "stream") == true;
  // The model may be an adapter, whose prefixes are its own.
  const std::string salt =
      fmt::format("{} {} {}", key_ ? *key_ + 1 : 0, text_in(member(fields, "model")),
                  text_in(member(fields, "cache_salt")));
  prefixes_ = hash_prefixes(prompt_text(fields), salt);

  relay::Order order{.path = path_, .seed = commons_.seed, .body = body};
  // Not the key's place in the list, which another front's key has too, and a client could guess.
  if (key_) order.key = hash_of(commons_.api_keys[*key_]) >> 1;
  if (member(fields, "seed").is_null()) {
    const Json& prompt = member(fields, "prompt");
    const bool several = prompt.is_array() && !prompt.empty() && !prompt.front().is_number();
    order.seeds_given = commons_.seeds_given.fetch_add(several ? prompt.size() : 1);
  }
  if (path_ == kResponses) {
    order.recalled = recall(fields, {&commons_.responses, key_});
    if (!order.recalled.empty()) prefixes_ = {hash_of(order.recalled.front()->id)};
  }
  message_ = order.pack();
  // The body itself counts among the bodies.
  claim_.raise_to(message_.size() - body.size());
}

std::string Passage::begin_attempt() {
  partial_ = {};
  return message_ + journal_;
}

void Passage::accept() {
  if (!streams_ || std::exchange(accepted_, true)) return;
  outbox_.put(event_stream_head());
}

void Passage::receive(std::string_view bytes) {
  partial_ += bytes;
  claim_.raise_to(journal_.size() + partial_.size());
  if (!relayed_) return;
  std::string events;
  std::optional<std::string_view> last;
  std::string_view rest = partial_;
  while (!last) {
    relay::Unpacker in{rest};
    const std::optional<uint64_t> size = in.number_if_whole();
    if (!size || *size > in.rest.size()) break;
    const std::string_view content = in.rest.substr(0, *size);
    rest = in.rest.substr(*size);
    relay::Unpacker frame{content};
    if (frame.number() != relay::kProgress) {
      last = content;
      continue;
    }
    const std::string_view piece = frame.text();
    events += frame.text();
    if (outputs_++ == 0) identity_ = relay::Unpacker{piece}.text();
    resumable_ = resumable_ && journal_.size() + piece.size() <= relay::kMaxJournalBytes;
    if (resumable_) journal_ += piece;
  }
  // The client gets all that the journal has, even if a failure follows.
  if (!events.empty()) send_events(events, true);
  if (last) end(*last);
  partial_.erase(0, partial_.size() - rest.size());
}

void Passage::send_events(std::string_view events, bool more) {
  if (path_ == kResponses) {
    if (events_ == 0) first_event_ = events.substr(0, events.find("\n\n"));
    for (size_t at = 0; (at = events.find("\n\n", at)) != events.npos; at += 2) ++events_;
  }
  outbox_.put({.body = std::string(events), .more = more});
}

void Passage::end(std::string_view frame) {
  relay::Unpacker in{frame};
  if (in.number(relay::kFailure) == relay::kFailure) {
    const auto status = static_cast<int>(in.number(599));
    throw refusal_in(status, in.text());
  }
  const std::string_view reply = in.text();
  usage_ = in.text();
  // It is stored before the client has it, so the next request is sure to find it.
  if (!in.rest.empty()) {
    dialects::StoredResponse response = in.response();
    prefixes_.push_back(hash_of(response.id));
    commons_.responses.put(key_, std::move(response));
  }
  answer(std::string(reply));
}

void Passage::answer(std::string body) {
  ended_ = true;
  outcome_ = "200";
  outbox_.put({.body = std::move(body)});
}

void Passage::fail(const openai::Refusal& error) {
  if (std::exchange(ended_, true)) return;
  HttpReply reply = http_error(error, path_);
  outcome_ = fmt::format("{} {}", reply.status, reply.reason);
  if (accepted_) return send_events(failure_events(error), false);
  // OpenAI's and Anthropic's clients would send it to two more replicas.
  if (error.kind() == "too_many_resumptions") reply.headers += "X-Should-Retry: false\r\n";
  outbox_.put(std::move(reply));
}

std::string Passage::failure_events(const openai::Refusal& error) const {
  const std::string body = dialects::error_reply(path_, error).body;
  if (dialects::is_anthropics(path_)) return fmt::format("event: error\ndata: {}\n\n", body);
  if (path_ != kResponses) return fmt::format("data: {}\n\ndata: [DONE]\n\n", body);

  Json details = parse_json(body, "an error reply")["error"];
  details["type"] = "error";
  details["sequence_number"] = events_;
  std::string event = fmt::format("event: error\ndata: {}\n\n", to_text(details));
  const size_t start = std::min(first_event_.find('{'), first_event_.size());
  Json failed = Json::parse(first_event_.substr(start), nullptr, /*allow_exceptions=*/false);
  if (!member(failed, "response").is_object()) return event;
  failed["type"] = "response.failed";
  failed["sequence_number"] = events_ + 1;
  failed["response"]["status"] = "failed";
  failed["response"]["error"] = {{"code", "server_error"}, {"message", error.what()}};
  return fmt::format("{}event: response.failed\ndata: {}\n\n", event, to_text(failed));
}

openai::Refusal refusal_in(int status, std::string_view body) {
  const Json reply = Json::parse(body, nullptr, /*allow_exceptions=*/false);
  const Json& error = member(reply, "error");
  std::string message = text_in(member(error, "message"));
  if (message.empty()) message = fmt::format("a replica answered with the status {}", status);
  std::string code = text_in(member(error, "code"));
  if (code.empty()) code = status < 500 ? "invalid_request" : "unavailable";
  return {status, std::move(code), message, text_in(member(error, "param"))};
}

}  // namespace lockstep::front
