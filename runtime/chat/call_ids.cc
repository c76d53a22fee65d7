#include "runtime/chat/call_ids.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

namespace lockstep::chat {
namespace {

using Ids = CallFormat::Ids;

std::string counted(std::string_view name, int index) {
  return fmt::format("functions.{}:{}", name, index);
}

std::string shortened(std::string id) {
  std::erase_if(id, [](unsigned char c) { return c >= 0x80 || std::isalnum(c) == 0; });
  return (std::string(kShortId, '0') + id).substr(id.size());
}

}  // namespace

std::string new_call_id(const CallFormat& format, std::string_view name, int index) {
  if (format.ids == Ids::counted) return counted(name, index);
  std::random_device random;
  const std::string id = fmt::format("call_{:08x}{:08x}{:08x}", random(), random(), random());
  return format.ids == Ids::nine ? shortened(id) : id;
}

void fit_ids(Json& messages, Ids ids) {
  if (ids == Ids::any) return;
  std::map<std::string, std::string> renamed;
  int index = 0;
  for (Json& message : messages) {
    if (message.contains("tool_call_id")) {
      const std::string id = message["tool_call_id"];
      const auto found = renamed.find(id);
      if (found != renamed.end()) message["tool_call_id"] = found->second;
      if (ids == Ids::nine) message["tool_call_id"] = shortened(id);
    }
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      const std::string id = call.value("id", "");
      const std::string name = call["function"]["name"];
      call["id"] = renamed[id] = ids == Ids::nine ? shortened(id) : counted(name, index++);
    }
  }
}

}  // namespace lockstep::chat
