#pragma once

#include <nanobind/nanobind.h>

namespace lockstep::python {

/// Adds the class `Engine`, on which `LLM` is built.
void bind_engine(nanobind::module_& module);

}  // namespace lockstep::python
