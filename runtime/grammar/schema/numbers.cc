#include "runtime/grammar/schema/numbers.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "runtime/grammar/regex/regex.h"
#include "runtime/grammar/schema/digits.h"
#include "runtime/grammar/schema/multiples.h"

namespace lockstep::grammar {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

// The nearest value that a bound admits, going in `direction`, 1 or -1. Rounding keeps order, so a
// text that is not beyond this value is not read as beyond it either.
Number innermost(Bound bound, int direction) {
  const Number size = std::abs(bound.value);
  // From 2^63 up the schema's own number may have been rounded.
  if (size < 0x1p63L && !bound.exclusive) return bound.value;
  if (size < 0x1p63L && size >= 0x1p53L) return bound.value + direction;
  const double next = std::nextafter(static_cast<double>(bound.value), direction * infinity);
  return std::isfinite(next) ? next : bound.value;
}

// The texts whose magnitude is that of `bound`, or beyond it in `direction`.
Dfa magnitudes_from(Number bound, int direction, int64_t max_decimals, Budget& budget) {
  const Digits digits(bound);
  // A key: whether the point has passed, the digits since the start or the point, and the order.
  const auto order_of_whole = [&](Key key) {
    return key[0] == 0 && key[1] < std::ssize(digits.whole) ? -1 : key[2];
  };
  const auto step = [&](Key key, char symbol) -> std::optional<Key> {
    const auto [past_point, place, order] = key;
    if (symbol == '-') return key;
    if (symbol == '.')
      return past_point ? std::nullopt : std::optional(Key{1, 0, order_of_whole(key)});
    const std::string& part = past_point ? digits.fraction : digits.whole;
    if (past_point && order != 0) return Key{1, 0, order};
    if (past_point && place >= max_decimals) return std::nullopt;
    if (place == std::ssize(part)) return Key{past_point, place, !past_point || symbol != '0'};
    return Key{past_point, place + 1,
               order != 0 ? order : (symbol > part[place]) - (symbol < part[place])};
  };
  const auto final = [&](Key key) {
    int64_t order = order_of_whole(key);
    if (order == 0 && (key[0] ? key[1] : 0) < std::ssize(digits.fraction)) order = -1;
    return order != -direction;
  };
  return explore({}, step, final, budget);
}

// The texts at `bound`, or beyond it in `direction`.
Dfa numbers_from(Number bound, int direction, int64_t max_decimals, Budget& budget) {
  const Dfa positive = matching(R"(\d.*)", budget);
  const Dfa negative = matching("-.*", budget);
  const int sign = bound < 0 ? -1 : 1;
  Dfa near = both(sign < 0 ? negative : positive,
                  magnitudes_from(bound, sign * direction, max_decimals, budget), budget);
  if (sign == direction) return near;
  return either(near, sign < 0 ? positive : negative, budget);
}

// Scientific notation, for each power of ten whose whole decade is within the bounds.
Dfa with_exponents(Number low, Number high, Budget& budget) {
  const auto power = [](int exponent) {
    const std::string text = fmt::format("1e{}", exponent);
    double value = 0;
    std::from_chars(text.data(), text.data() + text.size(), value);
    return value;
  };
  std::string regex;
  for (const int sign : {1, -1}) {
    std::string exponents;
    for (int exponent = -99; exponent <= 99; ++exponent) {
      const double near = sign * power(exponent);
      const double far = sign * power(exponent + 1);
      if (std::min(near, far) < low || std::max(near, far) > high) continue;
      exponents += fmt::format("|{}{}{}", exponent < 0 ? "-" : R"(\+?)",
                               std::abs(exponent) < 10 ? "0?" : "", std::abs(exponent));
    }
    if (exponents.empty()) continue;
    regex +=
        fmt::format(R"(|{}[1-9](\.\d{{1,17}})?[eE]({}))", sign < 0 ? "-" : "", exponents.substr(1));
  }
  return regex.empty() ? Dfa() : matching(regex.substr(1), budget);
}

}  // namespace

bool is_integer(Number value) { return value == std::floor(value); }

std::string decimal(Number value) {
  if (value == 0) return "0";
  char text[400];
  constexpr auto fixed = std::chars_format::fixed;
  return {text, is_integer(value)
                    ? std::to_chars(text, std::end(text), value, fixed, 0).ptr
                    : std::to_chars(text, std::end(text), static_cast<double>(value), fixed).ptr};
}

void NumberLimits::narrow(const NumberLimits& other) {
  const auto tighten = [](std::optional<Bound>& bound, const std::optional<Bound>& by, int sign) {
    if (by && (!bound || Bound{sign * by->value, by->exclusive} >
                             Bound{sign * bound->value, bound->exclusive})) {
      bound = by;
    }
  };
  tighten(low, other.low, 1);
  tighten(high, other.high, -1);
  for (const auto list : {&NumberLimits::multiple_of, &NumberLimits::not_multiple_of}) {
    (this->*list).insert((this->*list).end(), (other.*list).begin(), (other.*list).end());
  }
}

bool NumberLimits::bounds_cross() const {
  if (!low || !high) return false;
  return low->exclusive || high->exclusive ? low->value >= high->value : low->value > high->value;
}

bool NumberLimits::admits(Number value) const {
  if (low && (low->exclusive ? value <= low->value : value < low->value)) return false;
  if (high && (high->exclusive ? value >= high->value : value > high->value)) return false;
  const auto divides = [&](Number divisor) {
    if (is_integer(divisor)) return std::fmod(value, divisor) == 0;
    return is_integer(static_cast<double>(value) / static_cast<double>(divisor));
  };
  return std::ranges::all_of(multiple_of, divides) &&
         std::ranges::none_of(not_multiple_of, divides);
}

Dfa numbers(const NumberLimits& limits, NumberForms forms, Budget& budget) {
  if (limits.bounds_cross()) return {};
  for (const Number divisor : limits.multiple_of) {
    if (divides_exactly(divisor)) continue;
    if (auto listed = listed_multiples(divisor, limits, forms, budget)) return *std::move(listed);
  }
  if (!limits.not_multiple_of.empty()) forms.fractions = false;
  if (!limits.multiple_of.empty() || !forms.integers) forms.one_spelling = true;

  const Number low = limits.low ? innermost(*limits.low, 1) : -infinity;
  const Number high = limits.high ? innermost(*limits.high, -1) : infinity;
  // As many digits as 64 bits have, or more if the bounds call for them.
  int64_t digits = std::max<int64_t>(19, Digits(std::max({low, -high, 0.0L})).whole.size() + 1);
  if (!std::ranges::all_of(limits.multiple_of, is_integer)) digits = 15;
  int64_t decimals = 20;
  for (const auto& bound : {limits.low, limits.high}) {
    if (bound) decimals = std::max<int64_t>(decimals, Digits(bound->value).fraction.size() + 2);
  }
  std::string syntax;
  if (forms.integers) syntax += fmt::format(R"(|0|[1-9]\d{{0,{}}})", digits - 1);
  if (forms.fractions && forms.one_spelling) {
    // Texts of at most 15 digits are all different doubles.
    syntax += R"(|(0\.\d{0,14}|[1-9]\d{0,7}\.\d{0,6})[1-9])";
  } else if (forms.fractions) {
    syntax += fmt::format(R"(|(0|[1-9]\d{{0,14}})\.\d{{1,{}}})", decimals);
  }
  if (syntax.empty()) return {};
  Dfa dfa = matching("(?!-[0.]*$)-?(" + syntax.substr(1) + ")", budget);

  if (limits.low) dfa = both(dfa, numbers_from(low, 1, decimals, budget), budget);
  if (limits.high) dfa = both(dfa, numbers_from(high, -1, decimals, budget), budget);
  for (const Number divisor : limits.multiple_of) {
    if (!divides_exactly(divisor)) dfa = both(dfa, surely_divided(divisor, budget), budget);
    dfa = both(dfa, multiples_of(divisor, budget), budget);
  }
  for (const Number divisor : limits.not_multiple_of) {
    dfa = without(dfa, multiples_of(divisor, budget), budget);
  }
  if (forms.fractions && !forms.one_spelling) {
    dfa = either(dfa, with_exponents(low, high, budget), budget);
  }
  return dfa;
}

}  // namespace lockstep::grammar
