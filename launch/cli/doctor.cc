#include <lockstep/doctor.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/json.h"
#include "launch/cli/commands.h"

namespace lockstep::cli {
namespace {

bool failed(const Diagnosis::Check& check) { return !check.failure.empty(); }

std::string as_json(const Diagnosis& diagnosis) {
  Json facts = Json::array();
  for (const auto& fact : diagnosis.facts) {
    facts.push_back({{"name", fact.name}, {"value", fact.value}});
  }
  Json checks = Json::array();
  for (const auto& check : diagnosis.checks) {
    checks.push_back({{"device", check.device},
                      {"name", check.name},
                      {"failure", failed(check) ? Json(check.failure) : Json()}});
  }
  return to_text({{"facts", facts}, {"checks", checks}}) + "\n";
}

std::string as_table(const Diagnosis& diagnosis) {
  std::string table;
  for (const auto& fact : diagnosis.facts)
    table += fmt::format("{:<9} {}\n", fact.name, fact.value);
  table += "\n";
  for (const auto& check : diagnosis.checks) {
    table += fmt::format("{:<5} {:<36} {}\n", check.device, check.name,
                         failed(check) ? "FAILED: " + check.failure : "ok");
  }
  return table;
}

}  // namespace

void doctor(Session& session, const EngineOptions& engine, const DoctorOptions& options) {
  Diagnosis diagnosis;
  session.watch(session.attach(engine),
                [&](const EngineOptions& watched) { diagnosis = diagnose(watched); });
  if (!session.leads()) return;
  print(options.json ? as_json(diagnosis) : as_table(diagnosis));
  if (const auto failures = std::ranges::count_if(diagnosis.checks, failed); failures > 0) {
    fail("{} of {} checks failed", failures, diagnosis.checks.size());
  }
  session.log().info("all {} checks passed", diagnosis.checks.size());
}

}  // namespace lockstep::cli
