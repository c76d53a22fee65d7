#include "runtime/python/controls.h"

#include <string>

#include "core/fail.h"

namespace lockstep::python {

namespace nb = nanobind;

PauseMode read_pause_mode(const Arguments& given) {
  const std::string mode = given.text("mode");
  if (mode == "abort") return PauseMode::abort;
  if (mode == "wait") return PauseMode::wait;
  if (mode == "keep") return PauseMode::keep;
  reject_field("mode", "mode is '{}', but must be abort, wait or keep", mode);
}

GivenWeights::GivenWeights(const nb::list& pairs) {
  for (const nb::handle pair : pairs) {
    const std::string name = nb::str(nb::object(pair[0])).c_str();
    nb::ndarray<nb::ro>& array = held_.emplace_back();
    if (!nb::try_cast(nb::object(pair[1]), array, false)) {
      throw nb::type_error(fmt::format("{} must be a tensor that DLPack can pass", name).c_str());
    }
    described_.push_back({.data = const_cast<void*>(array.data()),
                          .device = {array.device_type(), array.device_id()},
                          .ndim = static_cast<int32_t>(array.ndim()),
                          .dtype = array.dtype(),
                          .shape = const_cast<int64_t*>(array.shape_ptr()),
                          .strides = const_cast<int64_t*>(array.stride_ptr())});
    tensors_.push_back({name, &described_.back()});
  }
}

}  // namespace lockstep::python
