#include "runtime/ranks.h"

#include <algorithm>
#include <exception>

#include "core/fail.h"
#include "parallel/agreement.h"
#include "parallel/shared_memory.h"
#include "runtime/job.h"

namespace lockstep {

Ranks::Ranks(const EngineOptions& options, const std::function<void(const Links&)>& run)
    : job_(options.job) {
  const int wanted = options.tensor_parallel_size;
  if (Processes* processes = processes_of(job_.get())) {
    links_.push_back({.control = processes->connect(), .data = processes->connect()});
    together(*own().control, [&] {
      processes->check_thread_level(options.own_thread);
      if (wanted > 0 && wanted != processes->size()) {
        reject("-tp is {}, but the job has {} processes, which are the ranks; leave it out", wanted,
               processes->size());
      }
    });
    return;
  }

  const int count = std::max(wanted, 1);
  auto control = make_thread_communicators(count);
  auto data = make_thread_communicators(count);
  for (int rank = 0; rank < count; ++rank) {
    links_.push_back({.control = std::move(control[rank]), .data = std::move(data[rank])});
  }
  try {
    for (int rank = 1; rank < count; ++rank) {
      threads_.emplace_back([run, &links = links_[rank]] {
        try {
          run(links);
        } catch (const std::exception& error) {
          links.abort(error.what());
        }
      });
    }
  } catch (const std::exception& error) {
    own().abort(error.what());
    fail("cannot start a thread for each of {} ranks: {}", count, error.what());
  }
}

Ranks::~Ranks() {
  if (std::uncaught_exceptions() > 0 && !threads_.empty()) own().abort("rank 0 has failed");
}

}  // namespace lockstep
