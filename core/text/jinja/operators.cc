#include "core/text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "core/text/jinja/builtins.h"
#include "core/text/jinja/print.h"
#include "core/text/jinja/string_ops.h"
#include "core/text/utf8.h"

namespace lockstep::jinja {
namespace {

using Kind = Value::Kind;

[[noreturn]] void mismatch(std::string_view op, const Value& left, const Value& right) {
  left.require_defined();
  right.require_defined();
  problem("{} does not apply to {} and {}", op, left.type_name(), right.type_name());
}

[[noreturn]] void overflow() { problem("an integer does not fit in 64 bits"); }

bool are_alike_lists(const Value& left, const Value& right) {
  return left.is_list() && right.is_list() && left.is(Kind::tuple) == right.is(Kind::tuple);
}

bool contains(const Value& container, const Value& item, Budget& budget) {
  if (container.is(Kind::dict)) {
    budget.spend(item.cost());
    return container.dict().find(item) != nullptr;
  }
  if (container.is_text()) {
    budget.spend(container.cost());
    return find(container.text(), item.text()) != std::string_view::npos;
  }
  return std::ranges::any_of(items_of(container, budget).list(),
                             [&](const Value& member) { return is_equal(member, item, budget); });
}

int64_t product(int64_t left, int64_t right) {
  int64_t result = 0;
  if (__builtin_mul_overflow(left, right, &result)) overflow();
  return result;
}

int64_t power(int64_t base, int64_t exponent) {
  if (exponent == 0) return 1;
  const int64_t root = power(base, exponent / 2);
  return product(product(root, root), exponent % 2 == 1 ? base : 1);
}

int64_t combine_integers(std::string_view op, int64_t left, int64_t right) {
  if (op == "*") return product(left, right);
  if (op == "**") return power(left, right);
  if (op == "+" || op == "-") {
    int64_t sum = 0;
    if (__builtin_add_overflow(left, op == "+" ? right : product(right, -1), &sum)) overflow();
    return sum;
  }
  if (right == -1) return op == "%" ? 0 : product(left, -1);
  // Python rounds a quotient down, and C++ towards zero.
  const bool adjusts = left % right != 0 && (left < 0) != (right < 0);
  return op == "%" ? left % right + (adjusts ? right : 0) : left / right - adjusts;
}

double combine_reals(std::string_view op, double left, double right) {
  if (op == "+") return left + right;
  if (op == "-") return left - right;
  if (op == "*") return left * right;
  if (op == "/") return left / right;
  if (op == "**") return std::pow(left, right);
  double rest = std::fmod(left, right);
  if (rest != 0 && (rest < 0) != (right < 0)) rest += right;
  return op == "%" ? std::copysign(rest, right) : std::round((left - rest) / right);
}

Value combine_numbers(std::string_view op, const Value& left, const Value& right) {
  if ((op[0] == '/' || op == "%") && right.number() == 0) problem("it divides by zero");
  if (left.is_integer() && right.is_integer() && op != "/" &&
      (op != "**" || right.integer() >= 0)) {
    return combine_integers(op, left.integer(), right.integer());
  }
  return combine_reals(op, left.number(), right.number());
}

Value concatenate(std::string left, std::string_view right, Kind kind) {
  append(left, right);
  return {std::move(left), kind};
}

Value add_sequences(const Value& left, const Value& right) {
  if (left.is(Kind::string) && right.is(Kind::string)) {
    return concatenate(left.text(), right.text(), Kind::string);
  }
  if (left.is_text() && right.is_text()) {
    return concatenate(to_html(left), to_html(right), Kind::markup);
  }
  if (!are_alike_lists(left, right)) mismatch("+", left, right);
  List items = left.list();
  items.insert(items.end(), right.list().begin(), right.list().end());
  return {std::move(items), left.kind()};
}

Value repeat(const Value& sequence, int64_t count, Budget& budget) {
  if (sequence.is_text()) return {repeated(sequence.text(), count), sequence.kind()};
  const List& once = sequence.list();
  const int64_t size = product(std::ssize(once), std::max<int64_t>(count, 0));
  budget.spend(size);
  List items;
  while (std::ssize(items) < size) items.insert(items.end(), once.begin(), once.end());
  return {std::move(items), sequence.kind()};
}

Value combine_others(std::string_view op, const Value& left, const Value& right, Budget& budget) {
  if (op == "~") return concatenate(to_str(left), to_str(right), Kind::string);
  if (op == "+") return add_sequences(left, right);
  if (op == "*" && right.is_integer()) return repeat(left, right.integer(), budget);
  if (op == "*" && left.is_integer()) return repeat(right, left.integer(), budget);
  if (op == "%" && left.is_text()) return percent_format(left.text(), right);
  mismatch(op, left, right);
}

/// The indices that a slice picks from a sequence.
struct Stride {
  Stride(const Slice& slice, int64_t size)
      : step(slice.step.is_given() ? slice.step.integer() : 1) {
    if (step == 0) problem("the step of a slice cannot be zero");
    step = std::clamp(step, -size - 1, size + 1);
    const int64_t low = step > 0 ? 0 : -1;
    const auto bound = [&](const Value& given, bool is_low) {
      if (!given.is_given()) return is_low ? low : low + size;
      return std::clamp(given.integer() + (given.integer() < 0 ? size : 0), low, low + size);
    };
    start = bound(slice.start, step > 0);
    const int64_t stop = bound(slice.stop, step < 0);
    count = std::max<int64_t>(0, (stop - start + step - (step > 0 ? 1 : -1)) / step);
  }

  int64_t start = 0;
  int64_t step = 1;
  int64_t count = 0;
};

size_t skip_characters(std::string_view text, size_t at, int64_t count) {
  for (; count > 0; --count) at += utf8::first(text.substr(at)).size;
  return at;
}

}  // namespace

bool is_equal(const Value& left, const Value& right, Budget& budget) {
  budget.spend(std::min(left.cost(), right.cost()));
  if (left.is_integer() && right.is_integer()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (left.is_text() && right.is_text()) return left.text() == right.text();
  if (are_alike_lists(left, right)) {
    return std::ranges::equal(left.list(), right.list(), [&](const Value& a, const Value& b) {
      return is_equal(a, b, budget);
    });
  }
  if (left.kind() != right.kind()) return false;
  if (left.is(Kind::name_space)) return &left.members() == &right.members();
  if (left.is(Kind::object)) return &left.object() == &right.object();
  if (!left.is(Kind::dict)) return true;
  return left.dict().entries().size() == right.dict().entries().size() &&
         std::ranges::all_of(left.dict().entries(), [&](const Dict::Entry& entry) {
           budget.spend(entry.first.cost());
           const Value* other = right.dict().find(entry.first);
           return other && is_equal(entry.second, *other, budget);
         });
}

bool is_less(const Value& left, const Value& right, Budget& budget) {
  budget.spend(std::min(left.cost(), right.cost()));
  if (left.is_integer() && right.is_integer()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.number() < right.number();
  if (left.is_text() && right.is_text()) return left.text() < right.text();
  if (!are_alike_lists(left, right)) mismatch("ordering", left, right);
  const List& first = left.list();
  const List& second = right.list();
  for (size_t i = 0; i < std::min(first.size(), second.size()); ++i) {
    if (!is_equal(first[i], second[i], budget)) return is_less(first[i], second[i], budget);
  }
  return first.size() < second.size();
}

bool compare(std::string_view op, const Value& left, const Value& right, Budget& budget) {
  if (op == "==" || op == "!=") return is_equal(left, right, budget) == (op == "==");
  if (op == "in" || op == "not in") return contains(right, left, budget) == (op == "in");
  const Value& lower = op[0] == '<' ? left : right;
  const Value& upper = op[0] == '<' ? right : left;
  return is_less(lower, upper, budget) || (op.ends_with('=') && is_equal(left, right, budget));
}

Value combine(std::string_view op, const Value& left, const Value& right, Budget& budget) {
  if (left.is_number() && right.is_number() && op != "~") return combine_numbers(op, left, right);
  Value result = combine_others(op, left, right, budget);
  budget.spend(result.cost());
  return result;
}

int64_t to_integer(const Value& number) {
  if (number.is_integer()) return number.integer();
  if (!(std::abs(number.number()) < 0x1p63)) overflow();
  return static_cast<int64_t>(number.number());
}

Value attribute_of(const Value& value, std::string_view name) {
  value.require_defined();
  if (value.is(Kind::object)) return value.object().attribute(name);
  if (Value method = bind_method(value, name); method.is_defined()) return method;
  const Value* found = nullptr;
  if (value.is(Kind::dict)) found = value.dict().find_name(name);
  if (value.is(Kind::name_space)) found = value.members().find_name(name);
  return found ? *found : Value::undefined(name);
}

Value item_of(const Value& value, const Value& key, Budget& budget) {
  value.require_defined();
  budget.spend(key.cost());
  if (value.is(Kind::dict)) {
    // Under what cannot be a key, such as a list, Jinja finds nothing.
    const bool may_be_key = key.is_text() || key.kind() <= Kind::real;
    if (const Value* found = may_be_key ? value.dict().find(key) : nullptr) return *found;
  } else if (key.is_integer() && (value.is_list() || value.is_text())) {
    const auto size = static_cast<int64_t>(length_of(value, budget));
    const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
    if (index >= 0 && index < size) {
      return value.is_list() ? value.list()[index] : slice_of(value, {index, index + 1}, budget);
    }
  }
  if (key.is_text()) return attribute_of(value, key.text());
  return key.is_integer() ? Value::undefined(fmt::format("item {}", key.integer())) : Value();
}

Value slice_of(const Value& value, const Slice& slice, Budget& budget) {
  value.require_defined();
  if (!value.is_text() && !value.is_list()) problem("{} cannot be sliced", value.type_name());
  const Stride stride(slice, static_cast<int64_t>(length_of(value, budget)));
  if (value.is_text() && stride.step == 1) {
    const size_t begin = skip_characters(value.text(), 0, stride.start);
    const size_t end = skip_characters(value.text(), begin, stride.count);
    return {value.text().substr(begin, end - begin), value.kind()};
  }

  budget.spend(stride.count);
  const Value all = items_of(value, budget);
  List picked;
  for (int64_t i = 0; i < stride.count; ++i) {
    picked.push_back(all.list()[stride.start + i * stride.step]);
  }
  return value.is_text() ? Value(join(picked, "")) : Value(std::move(picked), value.kind());
}

}  // namespace lockstep::jinja
