#pragma once

#include <functional>
#include <string_view>

namespace lockstep {

/// Picks tensors by their stored names. An empty one picks none.
using TensorFilter = std::function<bool(std::string_view)>;

}  // namespace lockstep
