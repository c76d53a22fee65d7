#pragma once

#include <lockstep/dtype.h>

#include <map>
#include <string>
#include <string_view>

namespace lockstep {

/// What an adapter adds to one of the model's modules. The matrices need not be aligned.
struct LoraModule {
  int rank = 0;
  int inputs = 0;
  int outputs = 0;
  float scale = 0;
  std::string_view a;  ///< [rank, inputs], in the weight type.
  std::string_view b;  ///< Transposed: [rank, outputs].
};

/// A whole adapter travels from rank 0 to the others as one message of such modules.
void write_lora_module(std::string_view name, const LoraModule& module, std::string& message);
/// By name. It all points into the message.
std::map<std::string_view, LoraModule> read_lora_modules(std::string_view message, DType type);

}  // namespace lockstep
