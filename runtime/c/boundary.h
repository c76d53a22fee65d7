#pragma once

// What every function of the C API does on its way in and out.

#include <lockstep/lockstep.h>

#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::c {

/// Keeps the exception being handled as this thread's latest error.
lockstep_status report_exception() noexcept;

template <typename Body>
lockstep_status guard(Body&& body) noexcept {
  try {
    body();
    return LOCKSTEP_OK;
  } catch (...) {
    return report_exception();
  }
}

/// Marks this thread as being inside one of the caller's functions.
class Callback {
 public:
  Callback() { ++depth_; }
  ~Callback() { --depth_; }
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;

  static bool running() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

[[noreturn]] void reject_null(const char* name);
void check_array(const void* items, size_t count, const char* name);

template <typename T>
T& need(T* pointer, const char* name) {
  if (pointer == nullptr) reject_null(name);
  return *pointer;
}

/// Where a result goes. Declare these first, so that a call that fails leaves null or 0 there.
template <typename T>
T& result(T* pointer, const char* name) {
  return need(pointer, name) = T{};
}

template <typename A, typename B>
std::pair<A&, B&> results(A* first, const char* first_name, B* second, const char* second_name) {
  if (second != nullptr) *second = B{};
  return {result(first, first_name), need(second, second_name)};
}

/// Null is allowed if there are none.
template <typename T>
std::span<const T> view(const T* items, size_t count, const char* name) {
  check_array(static_cast<const void*>(items), count, name);
  return {items, count};
}

template <typename T>
std::vector<T> copy(const T* items, size_t count, const char* name) {
  check_array(items, count, name);
  return {items, items + count};
}

inline std::string text_or(const char* text, const std::string& fallback = {}) {
  return text != nullptr ? text : fallback;
}

/// Copies item `index` of an array of structs that start with their size, whatever that size is.
void read_sized(const void* items, size_t index, const char* name, void* to, size_t known);

/// A caller's struct as this release knows it. The fields that the caller's lacks are 0.
template <typename T>
T read(const T* items, const char* name, size_t index = 0) {
  T item{};
  read_sized(items, index, name, &item, sizeof(T));
  return item;
}

/// Owns what the pointers in some C structs point to.
class Store {
 public:
  template <typename T>
  const T* keep(T value) {
    auto kept = std::make_shared<T>(std::move(value));
    kept_.push_back(kept);
    return kept.get();
  }

  /// Null if there are none.
  template <typename T>
  const T* array(std::vector<T> items) {
    return items.empty() ? nullptr : keep(std::move(items))->data();
  }

  const char* text(std::string text) { return keep(std::move(text))->c_str(); }
  const char* text_or_null(const std::string& value) {
    return value.empty() ? nullptr : text(value);
  }

  /// Links the items through `next`, and gives the first, or null.
  template <typename T>
  const T* list(std::vector<T> items) {
    for (size_t i = 1; i < items.size(); ++i) items[i - 1].next = &items[i];
    return array(std::move(items));
  }

 private:
  std::vector<std::shared_ptr<const void>> kept_;
};

/// A copy of some bytes and a NUL, for `lockstep_free`, which takes the store with it.
void* hand_over_bytes(const void* data, size_t bytes, Store store);

/// Gives the caller a struct, with the store that it points into. Null stays null.
template <typename T>
T* hand_over(const T* root, Store& store) {
  return root ? static_cast<T*>(hand_over_bytes(root, sizeof(T), std::move(store))) : nullptr;
}

/// Gives the caller the items of a vector or a string.
template <typename List, typename T = typename List::value_type>
T* hand_over(const List& items) {
  return static_cast<T*>(hand_over_bytes(items.data(), items.size() * sizeof(T), {}));
}

}  // namespace lockstep::c
