#pragma once

#include <lockstep/attention.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::python {

enum class Access { read, write };

/// The keyword arguments of one call. An argument of the wrong kind is an error that names it, and
/// one that is absent counts as None. Tensors stay alive as long as this does.
class Arguments {
 public:
  explicit Arguments(nanobind::dict values) : values_(std::move(values)) {}

  bool has(const char* name) const { return !get(name).is_none(); }
  bool is_integer(const char* name) const;
  TensorView tensor(const char* name, Access access = Access::read);
  std::optional<TensorView> optional_tensor(const char* name, Access access = Access::read);
  std::vector<TensorView> tensors(const char* name, Access access);
  /// A cache in the type that `kv_cache_dtype` says, which may come as bytes if that is FP8.
  TensorView cache(const char* name, Access access);

  int integer(const char* name) const;
  uint64_t unsigned64(const char* name) const;
  float real(const char* name) const { return static_cast<float>(real64(name)); }
  double real64(const char* name) const;
  bool flag(const char* name) const;
  Window window(const char* name) const;

  /// For these, None is empty.
  std::string text(const char* name) const;
  std::vector<std::string> texts(const char* name) const;
  std::vector<int> integers(const char* name) const;
  std::map<int, float> reals_by_integer(const char* name) const;

 private:
  nanobind::handle get(const char* name) const;
  nanobind::list list(const char* name) const;
  TensorView view_of(const char* name, nanobind::handle value, Access access);

  nanobind::dict values_;
  std::vector<nanobind::ndarray<nanobind::ro>> held_;
};

}  // namespace lockstep::python
