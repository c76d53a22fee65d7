#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// What Lockstep does with each flag of `vllm serve`. docs/from-vllm.md is written from this table.
namespace lockstep::cli {

/// What follows a flag.
enum class Takes {
  nothing,
  one,
  one_each_time,  ///< The flag may be repeated for more.
  several,        ///< All the words up to the next flag.
};

enum class Treatment {
  works,    ///< The command has a flag of that name.
  ignored,  ///< It changes no answer here.
  refused,
};

struct VllmFlag {
  std::string_view name;
  std::string_view short_name;  ///< Or empty.
  Takes takes = Takes::nothing;
  Treatment treatment = Treatment::works;
  /// Values with which it is ignored, whatever its treatment.
  std::vector<std::string_view> harmless;
  /// Follows "FLAG is not supported: " in a refusal. Flags with one note are next to each other.
  std::string_view note;
};

std::span<const VllmFlag> vllm_flags();

/// By its name or its short name. Null if vLLM has no such flag.
const VllmFlag* find_vllm_flag(std::string_view name);

/// The one name that starts so, as vLLM's parser would complete it.
std::optional<std::string> complete_vllm_flag(std::string_view start);

}  // namespace lockstep::cli
