#include "runtime/c/boundary.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "core/fail.h"
#include "core/utf8_bytes.h"

namespace lockstep::c {
namespace {

constexpr size_t kLargestStruct = 4096;
constexpr size_t kMostItems = INT32_MAX;

/// Fixed buffers, so that running out of memory can be reported too.
struct LastError {
  char message[2048];
  char field[128];
};
thread_local LastError last_error;

template <size_t kSize>
void write(char (&to)[kSize], const char* text) {
  size_t length = strnlen(text, kSize - 1);
  while (length > 0 && utf8::is_continuation(text[length])) --length;  // Never half a character.
  std::memcpy(to, text, length);
  to[length] = '\0';
}

lockstep_status report(lockstep_status status, const char* message, const char* field = "") {
  write(last_error.message, message);
  write(last_error.field, field);
  return status;
}

lockstep_status status_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument:
      return LOCKSTEP_INVALID_ARGUMENT;
    case ErrorCode::overloaded:
      return LOCKSTEP_OVERLOADED;
    case ErrorCode::unavailable:
      return LOCKSTEP_UNAVAILABLE;
    case ErrorCode::failed:
      break;
  }
  return LOCKSTEP_FAILED;
}

size_t size_at(const char* item) {
  size_t size = 0;
  std::memcpy(&size, item, sizeof size);
  return size;
}

/// Stands in front of every result.
struct alignas(std::max_align_t) Header {
  Store store;
};

}  // namespace

lockstep_status report_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(status_of(error.code()), error.what(), error.param().c_str());
  } catch (const std::bad_alloc&) {
    return report(LOCKSTEP_FAILED, "out of memory");
  } catch (const std::exception& error) {
    return report(LOCKSTEP_FAILED, error.what());
  } catch (...) {
    return report(LOCKSTEP_FAILED, "a callback threw an exception");
  }
}

void reject_null(const char* name) { reject_field(name, "{} is null, but is needed", name); }

void check_array(const void* items, size_t count, const char* name) {
  if (count > kMostItems) {
    reject_field(name, "{} has a count of {}, but it must be from 0 to {}", name, count,
                 kMostItems);
  }
  if (items == nullptr && count > 0) {
    reject_field(name, "{} is null, but its count is {}", name, count);
  }
}

void read_sized(const void* items, size_t index, const char* name, void* to, size_t known) {
  if (items == nullptr) reject_null(name);
  const char* first = static_cast<const char*>(items);
  const size_t size = size_at(first);
  if (size <= sizeof(size_t) || size > kLargestStruct || size % alignof(size_t) != 0) {
    reject_field(name, "{} has a size of {}; set its size field to its sizeof, which is {} here",
                 name, size, known);
  }
  const char* item = first + index * size;
  if (size_at(item) != size) {
    reject_field(name, "{}[{}] has a size of {}, but the first has {}; set the size of each", name,
                 index, size_at(item), size);
  }
  const size_t shared = std::min(size, known);
  if (std::any_of(item + shared, item + size, [](char byte) { return byte != 0; })) {
    reject_field(name, "{} sets a field that Lockstep {} does not have; upgrade the library", name,
                 LOCKSTEP_VERSION);
  }
  std::memcpy(to, item, shared);
}

void* hand_over_bytes(const void* data, size_t bytes, Store store) {
  auto* header = new (::operator new(sizeof(Header) + bytes + 1)) Header{std::move(store)};
  char* result = reinterpret_cast<char*>(header + 1);
  *std::copy_n(static_cast<const char*>(data), bytes, result) = '\0';
  return result;
}

}  // namespace lockstep::c

const char* lockstep_last_error() { return lockstep::c::last_error.message; }

const char* lockstep_last_error_field() { return lockstep::c::last_error.field; }

const char* lockstep_version() { return LOCKSTEP_VERSION; }

void lockstep_free(void* result) {
  if (result == nullptr) return;
  auto* header = static_cast<lockstep::c::Header*>(result) - 1;
  std::destroy_at(header);
  ::operator delete(header);
}
