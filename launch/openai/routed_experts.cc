#include "launch/openai/routed_experts.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include "core/arithmetic.h"

namespace lockstep::openai {

std::string encode_routed_experts(std::span<const uint16_t> experts, const RouteShape& shape) {
  const bool wide = shape.num_experts > 256;
  std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}, {}, {}), }}",
                  wide ? "<u2" : "|u1", experts.size() / shape.layers / shape.experts_per_token,
                  shape.layers, shape.experts_per_token);
  // Version 1.0: a signature and the header's length, then the header, so that the data is aligned.
  constexpr size_t kLead = 10;
  header.resize(round_up(kLead + header.size() + 1, 64) - kLead - 1, ' ');
  header += '\n';
  std::string file = "\x93NUMPY";
  file += {1, 0, static_cast<char>(header.size()), 0};
  file += header;
  for (const uint16_t expert : experts) {
    file += static_cast<char>(expert);
    if (wide) file += static_cast<char>(expert >> 8);
  }
  std::string text(4 * ceil_div(file.size(), 3), '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(file.data()),
                  static_cast<int>(file.size()));
  return text;
}

}  // namespace lockstep::openai
