// What a scheduler or a trainer does to an engine: pause, sleep, and new weights.

#include <algorithm>
#include <exception>
#include <filesystem>
#include <memory>
#include <utility>

#include "core/fail.h"
#include "parallel/transport/agreement.h"
#include "runtime/engine/engine_impl.h"
#include "runtime/worker/tensor_file.h"

namespace lockstep {
namespace {

constexpr const char* kWeightsLost =
    "an update of the weights failed; requests are refused until one with all weights succeeds";

}  // namespace

std::unique_lock<std::mutex> Engine::Impl::take_control(const char* call) {
  executor.require_leader();
  require_no_callback(call);
  std::unique_lock control(control_mutex);
  const std::scoped_lock lock(mutex);
  require_running();
  if (draining) throw Error(ErrorCode::unavailable, "the engine is draining; use another one");
  return control;
}

void Engine::Impl::require_weights() const {
  if (!holds.lacks_weights || holds.sleeping) return;
  throw Error(ErrorCode::unavailable,
              "the engine has no weights, after a sleep at level 2, an update that failed, or a "
              "change to its files while it slept; update all of them");
}

void Engine::Impl::hold(Holds next) {
  const Worker& worker = executor.worker();
  next.lacks_weights = worker.weights().source() == nullptr;
  {
    const std::scoped_lock lock(mutex);
    holds = next;
  }
  const bool has_memory = worker.awake_parts().weights;
  metrics->record_sleep(has_memory && worker.awake_parts().cache ? 0 : next.lacks_weights ? 2 : 1);
  const bool runs = !next.paused && !next.sleeping && !next.lacks_weights;
  core->set_gate(runs ? EngineCore::Gate::open : EngineCore::Gate::shut);
}

void Engine::Impl::halt(const char* call, PauseMode mode) {
  if (mode != PauseMode::abort && mode != PauseMode::wait && mode != PauseMode::keep)
    reject_field("mode", "mode is {}, but must be abort, wait or keep", static_cast<int>(mode));
  if (mode == PauseMode::wait) {
    between_steps(call, [this](auto&) {
      if (executor.worker().is_awake()) core->set_gate(EngineCore::Gate::finishing);
      return true;
    });
    std::unique_lock lock(mutex);
    const auto done = [&] { return closed || (!has_work && !turn_start); };
    while (!own_thread && !done()) unlocked(lock, [&] { take_turn(true); });
    idle.wait(lock, done);
  }
  between_steps(call, [this, mode](auto& core_lock) {
    core->set_gate(EngineCore::Gate::shut);
    core->finish_steps(core_lock);
    if (mode == PauseMode::abort) core->end_all(FinishReason::cancelled, {});
    return true;
  });
}

void Engine::Impl::control(const char* call, Control work) {
  const std::exception_ptr error =
      between_steps(call, [this, work = std::move(work)](auto& core_lock) {
        core->finish_steps(core_lock);
        std::exception_ptr agreed;
        Holds next = holds;
        try {
          work(core_lock, next);
        } catch (const AgreedError&) {
          agreed = std::current_exception();
        }
        executor.check();
        hold(next);
        return agreed;
      });
  if (error) std::rethrow_exception(error);
}

void Engine::Impl::call_workers(std::unique_lock<std::mutex>& core_lock, const CallWorkers& call) {
  unlocked(core_lock, [&] {
    executor.call_workers(call, [&](Worker& worker) { call_worker_method(worker, call); });
  });
}

void Engine::Impl::update_weights(const char* call, const char* param, Control stage) {
  try {
    control(call, std::move(stage));
  } catch (const AgreedError& error) {
    throw Error(error.code(), error.what(), param);
  }
  if (!holds.paused && !holds.sleeping) halt(call, PauseMode::wait);
  try {
    control(call, [this](auto& core_lock, Holds&) {
      core->clear_cache(true);
      try {
        call_workers(core_lock, {"commit_update"});
      } catch (const AgreedError&) {
        core->refuse_all(kWeightsLost);
        throw;
      }
      executor.describe_new_weights();
      core->refuse_all({});
    });
  } catch (const AgreedError& error) {
    log.write(LogLevel::error, "{}: {}", kWeightsLost, error.what());
    fail(
        "{}. The earlier weights are gone, so requests are refused until an update with all "
        "weights succeeds",
        error.what());
  }
  log.info("the weights are updated, and the fingerprint is {}", executor.info().fingerprint);
}

void Engine::Impl::release_for_drain() {
  if (executor.worker().is_awake()) {
    core->set_gate(EngineCore::Gate::open);
    core->resume_all();
  } else {
    core->end_all(FinishReason::cancelled, {});
  }
}

void Engine::pause(PauseMode mode, bool clear_cache) {
  Impl& self = *impl_;
  const auto control = self.take_control("pause");
  self.halt("pause", mode);
  self.control("pause", [&self, clear_cache](auto&, Impl::Holds& holds) {
    holds.paused = true;
    if (clear_cache) self.core->clear_cache(true);
  });
}

void Engine::resume() {
  const auto control = impl_->take_control("resume");
  impl_->control("resume", [](auto&, Impl::Holds& holds) { holds.paused = false; });
}

void Engine::reset_prefix_cache(bool reset_running_requests) {
  Impl& self = *impl_;
  self.between_steps("reset_prefix_cache", [&self, reset_running_requests](auto& core_lock) {
    self.core->finish_steps(core_lock);
    self.core->clear_cache(reset_running_requests);
    return true;
  });
}

void Engine::sleep(int level, PauseMode mode) {
  if (level < 0 || level > 2) reject_field("level", "level is {}, but must be 0, 1 or 2", level);
  Impl& self = *impl_;
  const auto control = self.take_control("sleep");
  if (level == 1) {
    // Before any request is ended.
    self.control("sleep", [&self](auto& core_lock, Impl::Holds&) {
      self.call_workers(core_lock, {"require_intact_weights"});
    });
  }
  self.halt("sleep", mode);
  self.control("sleep", [&self, level](auto& core_lock, Impl::Holds& holds) {
    holds.sleeping = true;
    if (level == 0) return;
    self.core->clear_cache(true);
    self.call_workers(core_lock, {"sleep", level == 1 ? "keep" : ""});
  });
}

void Engine::wake_up(const std::vector<std::string>& tags) {
  std::string parts = tags.empty() ? "weights kv_cache" : "";
  for (const std::string& tag : tags) {
    if (tag != "weights" && tag != "kv_cache" && tag != "scheduling") {
      reject_field("tags", "tags has '{}', but each must be weights, kv_cache or scheduling", tag);
    }
    parts += tag + " ";
  }
  Impl& self = *impl_;
  const auto control = self.take_control("wake_up");
  const bool lacked_weights = self.holds.lacks_weights;
  self.control("wake_up", [&self, parts](auto& core_lock, Impl::Holds& holds) {
    if (!holds.sleeping) return;
    self.call_workers(core_lock, {"wake_up", parts});
    const Worker::AwakeParts awake = self.executor.worker().awake_parts();
    holds.sleeping = !awake.weights || !awake.cache;
  });
  if (self.holds.lacks_weights && !lacked_weights) {
    self.log.warn("the weights' files were written to while the engine slept; update the weights");
  }
}

void Engine::update_weights_from_disk(const std::string& model_path) {
  if (model_path.empty()) reject_field("model_path", "model_path is empty; name a folder");
  Impl& self = *impl_;
  const auto control = self.take_control("update_weights_from_disk");
  const std::string folder = std::filesystem::absolute(model_path);
  self.update_weights("update_weights_from_disk", "model_path",
                      [&self, folder](auto& core_lock, Impl::Holds&) {
                        self.call_workers(core_lock, {"stage_folder", folder});
                      });
}

void Engine::update_weights(std::span<const NamedTensor> tensors) {
  Impl& self = *impl_;
  const auto control = self.take_control("update_weights");
  std::shared_ptr<const TensorFile> file;
  try {
    file = std::make_shared<TensorFile>(tensors);
  } catch (const Error& error) {
    throw Error(error.code(), error.what(), "tensors");
  }
  self.update_weights("update_weights", "tensors", [&self, file](auto& core_lock, Impl::Holds&) {
    unlocked(core_lock, [&] {
      self.executor.call_workers({"stage_tensors"},
                                 [&](Worker& worker) { worker.stage_tensors(file.get()); });
    });
  });
}

}  // namespace lockstep
