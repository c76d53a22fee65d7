#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launch/cli/config_file.h"
#include "launch/cli/vllm_flags.h"

namespace lockstep::cli {

/// What follows one of a command's own flags. Nothing if it has no flag of that name.
using OwnFlags = std::function<std::optional<Takes>(const std::string& name)>;

/// The words after a command's name, read as vLLM reads them: with `_` for `-`, short and
/// shortened names, `--flag.key VALUE` for a member of a JSON object, and flags from a file.
class Arguments {
 public:
  Arguments(std::span<const std::string> words, OwnFlags own);

  std::optional<std::string> config_file() const;
  /// Adds the entries whose flags the command line lacks.
  void add_defaults(const std::vector<ConfigEntry>& entries, const std::string& file);
  /// Takes out the flags of vLLM's that change nothing here, and gives their names. Throws for one
  /// that is refused.
  std::vector<std::string> screen();
  /// What is left, spelt as the command's own parser takes it.
  std::vector<std::string> words() const;

 private:
  struct Given {
    std::string name;
    std::optional<Takes> takes;  ///< Nothing for a flag that nobody knows.
    std::vector<std::string> values;
    std::string member;  ///< What followed the name's first dot.
    bool from_file = false;

    /// For one that takes nothing, and so may have `no-` in front or a truth value.
    bool is_on() const;
  };

  Given identify(std::string spelling) const;
  static void join_members(std::vector<Given>& flags);
  bool is_ignored(const Given& flag) const;

  OwnFlags own_;
  std::vector<Given> flags_;
  std::vector<std::string> positionals_;
};

}  // namespace lockstep::cli
