#include "runtime/python/job.h"

#include <lockstep/rendezvous.h>
#include <unistd.h>

#include <string>
#include <tuple>
#include <utility>

#include "runtime/python/arguments.h"

namespace lockstep::python {
namespace {

namespace nb = nanobind;

class PythonJob {
 public:
  explicit PythonJob(const nb::dict& fields) {
    const Arguments given(fields);
    Rendezvous rendezvous{.rank = given.integer("rank"),
                          .world_size = given.integer("world_size"),
                          .master_addr = given.text("master_addr"),
                          .master_port = given.integer("master_port"),
                          .token = given.text("token"),
                          .timeout = given.real64("timeout")};
    // Both are called on this thread only.
    rendezvous.log = [](LogLevel level, std::string_view message) {
      const nb::gil_scoped_acquire acquire;
      const nb::object logger = nb::module_::import_("logging").attr("getLogger")("lockstep");
      logger.attr("log")(10 * (static_cast<int>(level) + 1), "%s",
                         nb::str(message.data(), message.size()));
    };
    rendezvous.poll = [] {
      const nb::gil_scoped_acquire acquire;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    };
    const nb::gil_scoped_release release;
    *job_ = join_job(rendezvous);
  }

  ~PythonJob() {
    // A forked child must not say goodbye for its parent.
    if (getpid() != owner_) std::ignore = job_.release();
  }
  PythonJob(const PythonJob&) = delete;
  PythonJob& operator=(const PythonJob&) = delete;

  const std::shared_ptr<Job>& job() const { return *job_; }

 private:
  pid_t owner_ = getpid();
  std::unique_ptr<std::shared_ptr<Job>> job_ = std::make_unique<std::shared_ptr<Job>>();
};

}  // namespace

std::shared_ptr<Job> to_job(nb::handle job) {
  return job.is_none() ? nullptr : nb::cast<const PythonJob&>(job).job();
}

void bind_job(nb::module_& module) {
  nb::class_<PythonJob>(module, "Job").def(nb::init<const nb::dict&>());
}

}  // namespace lockstep::python
