#pragma once

#include <lockstep/job.h>
#include <nanobind/nanobind.h>

#include <memory>

namespace lockstep::python {

/// The job in one of `bind_job`'s objects; null for None.
std::shared_ptr<Job> to_job(nanobind::handle job);

void bind_job(nanobind::module_& module);

}  // namespace lockstep::python
