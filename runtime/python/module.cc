#include <lockstep/error.h>
#include <nanobind/nanobind.h>

#include "runtime/python/engine.h"
#include "runtime/python/job.h"
#include "runtime/python/operators.h"
#include "runtime/python/stream.h"

namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const lockstep::Error& error) {
    const bool bad_call = error.code() == lockstep::ErrorCode::invalid_argument;
    PyErr_SetString(bad_call ? PyExc_ValueError : PyExc_RuntimeError, error.what());
  }
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's macro declares the parameter.
NB_MODULE(_core, module) {
  // A forked child keeps its parent's contexts for ever, on purpose.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(translate);
  module.attr("__version__") = LOCKSTEP_VERSION;
  lockstep::python::bind_streams(module);
  lockstep::python::bind_job(module);
  lockstep::python::bind_engine(module);
  lockstep::python::bind_operators(module);
}
