#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace lockstep::openai {

/// As in `ModelInfo`.
struct RouteShape {
  int layers = 0;
  int experts_per_token = 0;
  int num_experts = 0;
};

/// `Output::routed_experts` as vLLM sends them: a NumPy file, in base64.
std::string encode_routed_experts(std::span<const uint16_t> experts, const RouteShape& shape);

}  // namespace lockstep::openai
