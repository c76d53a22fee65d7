#include "runtime/lora/lora_weights.h"

#include "core/dtype.h"

namespace lockstep {
namespace {

struct Header {
  int name_size = 0;
  int rank = 0;
  int inputs = 0;
  int outputs = 0;
  float scale = 0;
};

}  // namespace

void write_lora_module(std::string_view name, const LoraModule& module, std::string& message) {
  const Header header{static_cast<int>(name.size()), module.rank, module.inputs, module.outputs,
                      module.scale};
  message.append(reinterpret_cast<const char*>(&header), sizeof(header));
  message.append(name).append(module.a).append(module.b);
}

std::map<std::string_view, LoraModule> read_lora_modules(std::string_view message, DType type) {
  const auto take = [&](size_t bytes) {
    const std::string_view taken = message.substr(0, bytes);
    message.remove_prefix(bytes);
    return taken;
  };
  std::map<std::string_view, LoraModule> modules;
  while (!message.empty()) {
    Header header;
    take(sizeof(header)).copy(reinterpret_cast<char*>(&header), sizeof(header));
    const std::string_view name = take(header.name_size);
    const size_t column_bytes = size_of(type) * header.rank;
    modules[name] = {.rank = header.rank,
                     .inputs = header.inputs,
                     .outputs = header.outputs,
                     .scale = header.scale,
                     .a = take(column_bytes * header.inputs),
                     .b = take(column_bytes * header.outputs)};
  }
  return modules;
}

}  // namespace lockstep
