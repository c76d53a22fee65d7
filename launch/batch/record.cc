#include "launch/batch/record.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/arithmetic.h"

namespace lockstep::batch {
namespace {

// An id is lockstep-VERSION-REQUEST-STAMP. It comes first, so even a torn line shows whose it is.
constexpr std::string_view kLineStart = R"({"id":"lockstep-)";
constexpr std::string_view kIdStart = "lockstep-";
constexpr std::string_view kVersion = "1-";
constexpr size_t kRequestDigits = 32;
constexpr size_t kStampDigits = 16;

Record read_result(const Json& json) {
  std::string_view id = json.at("id").get_ref<const std::string&>();
  const int status = json.at("response").at("status_code").get<int>();
  if (!id.starts_with(kIdStart)) return {};
  id.remove_prefix(kIdStart.size());
  if (!id.starts_with(kVersion)) return {.kind = Record::Kind::newer};
  id.remove_prefix(kVersion.size());

  const std::optional<Digest> request = Digest::from_hex(id.substr(0, kRequestDigits));
  if (!request || id.size() != kRequestDigits + 1 + kStampDigits) return {};
  return {Record::Kind::result, *request, std::string(id.substr(kRequestDigits + 1)), status};
}

/// The line's own `error`, beside the one in the reply's body.
std::string error_field(const Ticket& ticket, const openai::Reply& reply) {
  if (reply.status == 200) return "null";
  Json error = parse_json(reply.body, "an error reply").at("error");
  error["message"] = fmt::format("line {}: {}", ticket.line, error.value("message", ""));
  error["line"] = ticket.line;
  return to_text(error);
}

/// What a refusal may depend on. A pool counts only up to the most that one request can use.
std::string limits_of(const ModelInfo& model) {
  const int blocks =
      (model.encoder_decoder ? 2 : 1) * ceil_div(model.max_model_len, model.block_size);
  const int slots = model.num_blocks < blocks ? model.num_blocks * model.block_size : 0;
  std::string limits = fmt::format("{}\n{}\n{}", model.name, model.max_model_len, slots);
  for (const std::string& alias : model.aliases) limits += "\n" + alias;
  return limits;
}

}  // namespace

Record Record::parse(std::string_view line) {
  try {
    return read_result(parse_json(line, "a result"));
  } catch (const Error&) {
    return {.kind = line.starts_with(kLineStart) || kLineStart.starts_with(line) ? Kind::torn
                                                                                 : Kind::garbage};
  } catch (const Json::exception&) {
    return {};
  }
}

Recorder::Recorder(const ModelInfo& model, const ChatParsers& parsers)
    : models_(model.stamps), limits_(limits_of(model)) {
  for (std::string& each : models_) {
    if (!parsers.tool_call_parser.empty() || !parsers.reasoning_parser.empty()) {
      each += fmt::format("\n{}\n{}", parsers.tool_call_parser, parsers.reasoning_parser);
    }
    if (parsers.trust_special_tokens) each += "\ntrusted";
    if (const std::string& defaults = parsers.default_chat_template_kwargs; !defaults.empty()) {
      each += "\n" + to_text(parse_json(defaults, "--default-chat-template-kwargs"));
    }
  }
}

void Recorder::note_lora(const Digest& request, const LoraInfo& lora) {
  loras_[request] = Digest::of(lora.fingerprint);
}

std::string Recorder::line(const Ticket& ticket, const openai::Reply& reply) const {
  return fmt::format(
      R"({0}{1}{2}-{3}","custom_id":{4},)"
      R"("response":{{"status_code":{5},"request_id":"{2}","body":{6}}},"error":{7}}})"
      "\n",
      kLineStart, kVersion, ticket.request.hex(),
      stamp(models_.front(), ticket.request, reply.status, ticket.line), ticket.custom_id,
      reply.status, reply.body, error_field(ticket, reply));
}

bool Recorder::stands(const Record& record, uint64_t line) const {
  return record.status < 500 &&
         std::ranges::any_of(
             models_,
             [&](const std::string& model) {
               return record.stamp == stamp(model, record.request, record.status, line);
             });
}

std::string Recorder::stamp(const std::string& model, const Digest& request, int status,
                            uint64_t line) const {
  // A refusal names its line, and may be lifted by another name or a longer context.
  std::string conditions = status == 200 ? model : fmt::format("{}\n{}\n{}", model, limits_, line);
  if (const auto lora = loras_.find(request); lora != loras_.end())
    conditions += "\nlora " + lora->second.hex();
  return Digest::of(conditions).hex().substr(0, kStampDigits);
}

}  // namespace lockstep::batch
