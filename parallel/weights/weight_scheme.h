#pragma once

// What a checkpoint's settings say of its quantised modules. codecs/ fills these in.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "parallel/weights/module_names.h"
#include "parallel/weights/module_reader.h"
#include "parallel/weights/module_tensors.h"

namespace lockstep {

/// What a matrix is for, as far as its form depends on that.
enum class Role {
  linear,
  head,
  embedding,
  plain,  ///< Held as floats, however it is stored.
};

/// Reads one stored format into a form that kernels know.
struct WeightCodec {
  /// Checks the module's tensors. The form that it gives has the type of their scales.
  ModuleReader (*open)(const WeightCodec& codec, const ModuleTensors& tensors) = nullptr;
  const char* name = "";  ///< Such as "int4" or "nvfp4".
  WeightForm form;        ///< As far as the settings tell.
  int block_rows = 1;     ///< The outputs that share their scales, up to `WeightForm::kWholeRow`.
  bool fp8_activations = false;

  bool operator==(const WeightCodec&) const = default;
};

/// Which codec each module has.
struct WeightScheme {
  struct Rule {
    ModuleNames modules;
    std::vector<Role> roles;           ///< It also covers every module that has one of these.
    std::optional<WeightCodec> codec;  ///< None leaves them float.
  };

  /// The names for `--quantization` that agree with it. The first is its own.
  std::vector<std::string> methods;
  std::vector<Rule> rules;  ///< The first that covers a module decides.
  uint64_t hash = 0;        ///< Of the settings.

  void leave_float(ModuleNames modules) { rules.push_back({std::move(modules)}); }
  void add(std::vector<Role> roles, const WeightCodec& codec) {
    rules.push_back({{}, std::move(roles), codec});
  }

  /// False if it has only scales for the cache, or nothing.
  bool has_codecs() const;
  /// The method, and its codecs' names where that adds something: "modelopt fp8+nvfp4".
  std::string name() const;
  /// By the settings alone. Null for a module that they leave float.
  const WeightCodec* expected(const std::string& module, Role role) const;
  /// By the module's tensors, since the lists of float modules are seldom complete. Nothing if they
  /// are floats.
  std::optional<ModuleReader> open(const ModuleTensors& tensors, Role role) const;
};

}  // namespace lockstep
