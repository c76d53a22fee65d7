#pragma once

#include <exception>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/backend.h"
#include "kernels/check/check_result.h"

namespace lockstep {

/// Gathers the results of named checks. One that throws fails, and the others still run.
struct SelfCheck {
  template <typename Case>
  void operator()(const std::string& name, CheckResult (*check)(Backend&, const Case&),
                  const std::type_identity_t<Case>& shape) {
    try {
      results.push_back(check(backend, shape));
    } catch (const std::exception& error) {
      results.push_back({.failure = error.what()});
    }
    results.back().name = name;
  }

  Backend& backend;
  std::vector<CheckResult> results;
};

void check_stored_forms(SelfCheck& run);
void check_expert_kernels(SelfCheck& run);
void check_state_kernels(SelfCheck& run);
void check_latent_kernels(SelfCheck& run);

/// Runs each of a back end's operations on a small problem, against the float64 reference.
std::vector<CheckResult> check_kernels(Backend& backend);

}  // namespace lockstep
