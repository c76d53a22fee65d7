// How a host watches its engines and its machines.

#include <lockstep/doctor.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include "runtime/c/models.h"

using namespace lockstep;
using namespace lockstep::c;

lockstep_status lockstep_registry_create(lockstep_registry** registry) {
  return guard([&] {
    auto& out = result(registry, "registry");
    out = new lockstep_registry{std::make_shared<prometheus::Registry>()};
  });
}

lockstep_status lockstep_registry_metrics(const lockstep_registry* registry, char** text) {
  return guard([&] {
    auto& out = result(text, "text");
    auto families = need(registry, "registry").registry->Collect();
    std::erase_if(families, [](const auto& family) { return family.metric.empty(); });
    out = hand_over(prometheus::TextSerializer().Serialize(families));
  });
}

void lockstep_registry_destroy(lockstep_registry* registry) { delete registry; }

lockstep_status lockstep_diagnose(const lockstep_options* options, lockstep_diagnosis** diagnosis) {
  return guard([&] {
    auto& out = result(diagnosis, "diagnosis");
    const Diagnosis found = diagnose(engine_options(read(options, "options")));
    Store store;
    std::vector<lockstep_label> facts;
    facts.reserve(found.facts.size());
    for (const auto& [name, value] : found.facts)
      facts.push_back({store.text(name), store.text(value)});
    std::vector<lockstep_check> checks;
    checks.reserve(found.checks.size());
    size_t failures = 0;
    for (const Diagnosis::Check& check : found.checks) {
      failures += check.failure.empty() ? 0 : 1;
      checks.push_back({.size = sizeof(lockstep_check),
                        .device = store.text(check.device),
                        .name = store.text(check.name),
                        .failure = store.text_or_null(check.failure)});
    }
    const lockstep_diagnosis whole{.size = sizeof(lockstep_diagnosis),
                                   .facts = store.array(std::move(facts)),
                                   .fact_count = found.facts.size(),
                                   .checks = store.list(std::move(checks)),
                                   .failure_count = failures};
    out = hand_over(&whole, store);
  });
}
