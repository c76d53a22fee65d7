#include "runtime/worker/device_name.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "core/fail.h"

namespace lockstep {

DeviceName parse_device(std::string_view text) {
  if (text == "auto") return {};
  if (text == "cpu") return {.kind = DeviceName::Kind::cpu};
  DeviceName name{.kind = DeviceName::Kind::cuda};
  constexpr std::string_view kCuda = "cuda";
  const char* const end = text.data() + text.size();
  const char* at = text.starts_with(kCuda) ? text.data() + kCuda.size() : nullptr;
  while (at && at != end && *at == (name.gpus.empty() ? ':' : ',')) {
    int gpu = -1;
    at = std::from_chars(at + 1, end, gpu).ptr;
    if (gpu < 0) at = nullptr;
    if (std::ranges::count(name.gpus, gpu) > 0) {
      reject("--device is {:?}, which names GPU {} twice; each rank needs its own", text, gpu);
    }
    name.gpus.push_back(gpu);
  }
  if (!at || at != end) {
    reject("--device is {:?}; use auto, cpu, cuda, or cuda and GPU numbers, as in cuda:2,3", text);
  }
  return name;
}

}  // namespace lockstep
