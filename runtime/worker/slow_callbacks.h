#pragma once

#include <lockstep/options.h>

#include <functional>
#include <thread>
#include <utility>

#include "parallel/world/watch/vitals.h"

namespace lockstep {

/// For the thread that loads a rank: the time that it spends in the host's callbacks is no hang.
inline EngineOptions allow_slow_callbacks(EngineOptions options, Vitals& vitals) {
  const auto excuse = [&vitals]<typename... Args>(std::function<void(Args...)>& callback) {
    if (!callback) return;
    callback = [&vitals, inner = callback, loader = std::this_thread::get_id()](Args... args) {
      const bool loads =
          std::this_thread::get_id() == loader && vitals.activity() == Activity::loading;
      if (!loads) return inner(args...);
      const Vitals::Stage stage(vitals, Activity::idle);
      inner(args...);
    };
  };
  excuse(options.log);
  excuse(options.progress);
  return options;
}

}  // namespace lockstep
