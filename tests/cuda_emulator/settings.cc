#include "tests/cuda_emulator/settings.h"

#include <driver_types.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <numeric>
#include <string_view>

#include "tests/cuda_emulator/failure.h"

namespace lockstep::emulator {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::optional<int64_t> parse(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < 0) return std::nullopt;
  return value;
}

int64_t number(const char* name, int64_t fallback) {
  if (variable(name).empty()) return fallback;
  const auto value = parse(variable(name));
  require(value.has_value(), cudaErrorInvalidValue, "{}={} is not a count", name, variable(name));
  return *value;
}

std::pair<std::string_view, int64_t> name_and_number(const char* name) {
  const std::string_view text = variable(name);
  if (text.empty()) return {};
  const size_t colon = text.rfind(':');
  const auto value = parse(text.substr(colon + 1));
  require(colon != std::string_view::npos && value, cudaErrorInvalidValue,
          "{}={} does not end in a colon and a number", name, text);
  return {text.substr(0, colon), *value};
}

}  // namespace

Order launch_order(uint64_t launch) {
  const std::string_view order = variable("LOCKSTEP_EMULATOR_ORDER");
  if (order == "forward") return Order::forward;
  if (order == "reverse") return Order::reverse;
  require(order.empty(), cudaErrorInvalidValue,
          "LOCKSTEP_EMULATOR_ORDER={} is neither forward nor reverse", order);
  // Plain alternation would give each kernel of a step with an even count the same order for ever.
  return (launch * 0x9E3779B97F4A7C15ULL) >> 63 != 0 ? Order::reverse : Order::forward;
}

std::vector<int> visible_devices() {
  const int64_t count =
      std::min<int64_t>(number("LOCKSTEP_EMULATOR_DEVICES", kMaxDevices), kMaxDevices);
  std::vector<int> devices;
  if (std::getenv("CUDA_VISIBLE_DEVICES") == nullptr) {
    devices.resize(count);
    std::iota(devices.begin(), devices.end(), 0);
    return devices;
  }
  // As with the driver, the list ends at the first entry that names no device.
  for (std::string_view list = variable("CUDA_VISIBLE_DEVICES"); !list.empty();) {
    const size_t comma = std::min(list.find(','), list.size());
    const auto index = parse(list.substr(0, comma));
    if (!index || *index >= count || std::ranges::count(devices, *index) > 0) break;
    devices.push_back(static_cast<int>(*index));
    list.remove_prefix(std::min(comma + 1, list.size()));
  }
  return devices;
}

size_t device_memory_bytes() { return number("LOCKSTEP_EMULATOR_MEMORY", int64_t{1} << 30); }

int compute_capability(int physical_device) {
  std::string_view list = variable("LOCKSTEP_EMULATOR_ARCH");
  if (list.empty()) return 90;
  for (int i = 0; i < physical_device; ++i) list.remove_prefix(list.find(',') + 1);
  const auto value = parse(list.substr(0, list.find(',')));
  require(value.has_value(), cudaErrorInvalidValue, "LOCKSTEP_EMULATOR_ARCH is no list of numbers");
  return static_cast<int>(*value);
}

bool is_taken(int physical_device) {
  return number("LOCKSTEP_EMULATOR_TAKEN", -1) == physical_device;
}

std::optional<int64_t> captured_before_failure(int physical_device) {
  const auto [failing, count] = name_and_number("LOCKSTEP_EMULATOR_CAPTURE_FAILURE");
  return parse(failing) == physical_device ? std::optional(count) : std::nullopt;
}

bool has_algorithm(int64_t rows) {
  return rows < number("LOCKSTEP_EMULATOR_NO_ALGORITHM", INT64_MAX);
}

int multiprocessor_count() {
  return static_cast<int>(number("LOCKSTEP_EMULATOR_MULTIPROCESSORS", 8));
}

SourceLine dropped_wait() {
  const auto [file, line] = name_and_number("LOCKSTEP_EMULATOR_DROP");
  return {std::string(file), static_cast<uint32_t>(line)};
}

std::string_view planted_fault(std::string_view place, int physical_device) {
  for (std::string_view list = variable("LOCKSTEP_EMULATOR_PLANT"); !list.empty();) {
    const std::string_view entry = list.substr(0, list.find(','));
    list.remove_prefix(std::min(entry.size() + 1, list.size()));
    const size_t colon = entry.find(':');
    const size_t at = entry.find('@');
    const bool here = at == entry.npos || parse(entry.substr(at + 1)) == physical_device;
    if (here && place.ends_with(entry.substr(0, at).substr(colon + 1)))
      return entry.substr(0, colon);
  }
  return {};
}

size_t cudnn_version() { return number("LOCKSTEP_EMULATOR_CUDNN", 0); }

std::optional<int64_t> operations_before_failure(int rank) {
  const auto [failing, count] = name_and_number("LOCKSTEP_EMULATOR_NCCL_FAILURE");
  return parse(failing) == rank ? std::optional(count) : std::nullopt;
}

bool fails_to_join(int rank) { return number("LOCKSTEP_EMULATOR_NCCL_ABSENT", -1) == rank; }

std::optional<int64_t> nccl_version() { return parse(variable("LOCKSTEP_EMULATOR_NCCL_VERSION")); }

bool breaks_silently() { return variable("LOCKSTEP_EMULATOR_NCCL_SILENT") == "1"; }

}  // namespace lockstep::emulator
