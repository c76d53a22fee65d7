#include "runtime/python/arguments.h"

#include <array>
#include <string_view>

#include "core/dtype.h"
#include "core/fail.h"

namespace lockstep::python {
namespace {

namespace nb = nanobind;

/// DLPack's type codes.
enum Code : uint8_t { kInt, kUInt, kFloat, kBfloat = 4, kBool = 6, kE4m3 = 10, kE5m2 = 12 };

struct KnownType {
  Code code;
  DType dtype;
};

constexpr std::array<KnownType, 10> kKnownTypes = {{{kFloat, DType::float32},
                                                    {kFloat, DType::float16},
                                                    {kFloat, DType::float64},
                                                    {kBfloat, DType::bfloat16},
                                                    {kE4m3, DType::fp8_e4m3},
                                                    {kE5m2, DType::fp8_e5m2},
                                                    {kInt, DType::int32},
                                                    {kInt, DType::int64},
                                                    {kUInt, DType::uint8},
                                                    {kBool, DType::uint8}}};

DType dtype_of(const char* name, nb::dlpack::dtype type) {
  for (const auto& [code, dtype] : kKnownTypes) {
    if (type.code == code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  reject_field(name, "{} has a type that no operator takes (DLPack code {}, {} bits); convert it",
               name, type.code, type.bits);
}

int device_of(const char* name, const nb::ndarray<nb::ro>& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return kHostDevice;
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return array.device_id();
    default:
      reject_field(name, "{} is on a device of DLPack type {}; move it to the CPU or a CUDA device",
                   name, array.device_type());
  }
}

[[noreturn]] void wrong_kind(const char* name, nb::handle value, std::string_view wanted) {
  const nb::str kind = nb::inst_name(value);
  throw nb::type_error(
      fmt::format("{} must be {}, but is of type {}", name, wanted, kind.c_str()).c_str());
}

template <typename Integer = int>
Integer integer_of(const char* name, nb::handle value) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid()) {
    PyErr_Clear();
    wrong_kind(name, value, "an integer");
  }
  Integer number = 0;
  if (!nb::try_cast(index, number)) {
    reject_field(name, "{} is {}, but must {}fit in {} bits", name, nb::str(index).c_str(),
                 std::is_signed_v<Integer> ? "" : "be 0 or more and ", 8 * sizeof(Integer));
  }
  return number;
}

double real_of(const char* name, nb::handle value) {
  double number = 0;
  if (!nb::try_cast(value, number)) wrong_kind(name, value, "a number");
  return number;
}

std::string text_of(const char* name, nb::handle value) {
  if (!nb::isinstance<nb::str>(value)) wrong_kind(name, value, "a string");
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<size_t>(size)};
}

}  // namespace

nb::handle Arguments::get(const char* name) const {
  PyObject* value = PyDict_GetItemString(values_.ptr(), name);
  return value == nullptr ? Py_None : value;
}

TensorView Arguments::view_of(const char* name, nb::handle value, Access access) {
  nb::ndarray<nb::ro> array;
  if (nb::ndarray<> writable; !value.is_none() && nb::try_cast(value, writable, false)) {
    array = nb::ndarray<nb::ro>(writable);
  } else if (value.is_none() || !nb::try_cast(value, array, false)) {
    wrong_kind(name, value, "a tensor that DLPack can pass");
  } else if (access == Access::write) {
    reject_field(name, "{} is written, but is read-only; copy it", name);
  }
  held_.push_back(array);
  TensorView view{.data = const_cast<void*>(array.data()),
                  .dtype = dtype_of(name, array.dtype()),
                  .device = device_of(name, array)};
  for (size_t dim = 0; dim < array.ndim(); ++dim) {
    view.shape.push_back(static_cast<int64_t>(array.shape(dim)));
    view.strides.push_back(array.stride(dim));
  }
  return view;
}

TensorView Arguments::tensor(const char* name, Access access) {
  return view_of(name, get(name), access);
}

std::optional<TensorView> Arguments::optional_tensor(const char* name, Access access) {
  return has(name) ? std::optional(tensor(name, access)) : std::nullopt;
}

std::vector<TensorView> Arguments::tensors(const char* name, Access access) {
  const nb::handle list = get(name);
  if (!nb::isinstance<nb::list>(list)) wrong_kind(name, list, "a list of tensors");
  std::vector<TensorView> views;
  for (const nb::handle item : list) views.push_back(view_of(name, item, access));
  return views;
}

TensorView Arguments::cache(const char* name, Access access) {
  constexpr const char* kOption = "kv_cache_dtype";
  TensorView view = tensor(name, access);
  if (!nb::isinstance<nb::str>(get(kOption))) wrong_kind(kOption, get(kOption), "a string");
  const std::string_view kind = nb::borrow<nb::str>(get(kOption)).c_str();
  if (kind == "auto") {
    if (view.dtype != DType::uint8) return view;
    reject_field(name, "{} holds bytes; say which FP8 type they are with kv_cache_dtype", name);
  }
  if (kind != "fp8" && kind != "fp8_e4m3" && kind != "fp8_e5m2") {
    reject_field(kOption, "kv_cache_dtype is '{}', but must be auto, fp8, fp8_e4m3 or fp8_e5m2",
                 kind);
  }
  const DType wanted = kind == "fp8_e5m2" ? DType::fp8_e5m2 : DType::fp8_e4m3;
  if (view.dtype != wanted && view.dtype != DType::uint8) {
    reject_field(name, "{} is {}, but kv_cache_dtype '{}' needs {} or uint8", name,
                 name_of(view.dtype), kind, name_of(wanted));
  }
  view.dtype = wanted;
  return view;
}

bool Arguments::is_integer(const char* name) const { return nb::isinstance<nb::int_>(get(name)); }

int Arguments::integer(const char* name) const { return integer_of(name, get(name)); }

uint64_t Arguments::unsigned64(const char* name) const {
  return integer_of<uint64_t>(name, get(name));
}

double Arguments::real64(const char* name) const { return real_of(name, get(name)); }

bool Arguments::flag(const char* name) const { return static_cast<bool>(nb::bool_(get(name))); }

Window Arguments::window(const char* name) const {
  const nb::handle pair = get(name);
  if (!nb::isinstance<nb::list>(pair) || nb::len(pair) != 2) {
    wrong_kind(name, pair, "a pair (left, right)");
  }
  return {integer_of(name, pair[0]), integer_of(name, pair[1])};
}

std::string Arguments::text(const char* name) const {
  return has(name) ? text_of(name, get(name)) : "";
}

nb::list Arguments::list(const char* name) const {
  if (!has(name)) return {};
  const nb::handle items = get(name);
  if (nb::isinstance<nb::str>(items) || !PySequence_Check(items.ptr())) {
    wrong_kind(name, items, "a list");
  }
  return nb::list(items);
}

std::vector<std::string> Arguments::texts(const char* name) const {
  std::vector<std::string> all;
  for (const nb::handle item : list(name)) all.push_back(text_of(name, item));
  return all;
}

std::vector<int> Arguments::integers(const char* name) const {
  std::vector<int> all;
  for (const nb::handle item : list(name)) all.push_back(integer_of(name, item));
  return all;
}

std::map<int, float> Arguments::reals_by_integer(const char* name) const {
  std::map<int, float> all;
  if (!has(name)) return all;
  if (!nb::isinstance<nb::dict>(get(name))) wrong_kind(name, get(name), "a dict");
  for (const auto [key, value] : nb::borrow<nb::dict>(get(name))) {
    all[integer_of(name, key)] = static_cast<float>(real_of(name, value));
  }
  return all;
}

}  // namespace lockstep::python
