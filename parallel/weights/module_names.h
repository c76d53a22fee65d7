#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/fields.h"

namespace lockstep {

/// Some modules, named in any of the ways that quantisation tools name them. A list may have a
/// name for each of 70,000 experts' matrices, so only patterns are tried one by one.
class ModuleNames {
 public:
  void add_exact(std::string name) { exact_.insert(std::move(name)); }
  /// Whole parts that follow each other anywhere in a name, so that `gate` is not `gate_proj`. With
  /// a `*`, it is a glob for a name or for a module above it.
  void add_parts(const std::string& name);
  void add_substring(const std::string& text);
  /// Anchored at the start only. Errors name `place`.
  void add_regex(const std::string& source, const Config& place);

  bool has(const std::string& module) const;

 private:
  using Names = std::set<std::string, std::less<>>;

  Names exact_;
  Names parts_;
  Names prefixes_;
  std::set<size_t> prefix_sizes_;
  std::vector<std::function<bool(const std::string&)>> patterns_;
};

}  // namespace lockstep
