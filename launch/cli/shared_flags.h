#pragma once

// The groups of flags that several commands take. CLI11 is slow to compile, so only flags.cc and
// shared_flags.cc include this.

#include <CLI/App.hpp>
#include <climits>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "launch/cli/commands.h"
#include "launch/cli/quantity.h"

namespace lockstep::cli {

/// Adds flags to a command, under one heading of its help.
class Flags {
 public:
  explicit Flags(CLI::App& command, std::string heading = "Options")
      : command_(command), heading_(std::move(heading)) {}

  /// A flag such as "--port N", whose value goes to `set`.
  template <typename T>
  CLI::Option* call(const std::string& usage, const std::function<void(const T&)>& set,
                    const std::string& help) const {
    const size_t space = usage.find(' ');
    return command_.add_option_function<T>(usage.substr(0, space), set, help)
        ->type_name(usage.substr(space + 1))
        ->group(heading_);
  }

  template <typename T>
  CLI::Option* value(const std::string& usage, T& field, const std::string& help) const {
    return call<T>(usage, [&field](const T& given) { field = given; }, help);
  }

  template <typename T>
  CLI::Option* value(const std::string& usage, std::optional<T>& field,
                     const std::string& help) const {
    return call<T>(usage, [&field](const T& given) { field = given; }, help);
  }

  /// A positive whole number, perhaps with a suffix such as K or G.
  template <typename T>
  CLI::Option* count(const std::string& usage, T& field, const std::string& help) const {
    const auto set = [&field,
                      name = usage.substr(0, usage.find_first_of(", "))](const std::string& given) {
      field = static_cast<T>(parse_quantity(name, given, sizeof(T) == 4 ? INT_MAX : INT64_MAX));
    };
    return call<std::string>(usage, set, help);
  }

  CLI::Option* toggle(const std::string& names, bool& field, const std::string& help) const {
    return command_.add_flag(names, field, help)->group(heading_);
  }

 private:
  CLI::App& command_;
  std::string heading_;
};

void add_rank_flags(CLI::App& command, EngineOptions& engine);
/// Those of the model, the ranks and the cache.
void add_engine_flags(CLI::App& command, EngineOptions& engine);
/// For a command whose requests may each have a seed of their own.
void add_seed_flag(CLI::App& command, EngineOptions& engine);
void add_parser_flags(CLI::App& command, ChatParsers& parsers);

void add_sampling_flags(CLI::App& command, SamplingFlags& sampling,
                        const std::string& default_length);
/// For a command that can print several answers, and log-probabilities.
void add_choice_flags(CLI::App& command, SamplingFlags& sampling);

}  // namespace lockstep::cli
