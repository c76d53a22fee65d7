#include "runtime/grammar/schema/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <functional>
#include <map>

#include "runtime/grammar/regex/regex.h"

namespace lockstep::grammar {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr int max_listed_multiples = 100'000;

using Key = std::array<int64_t, 3>;

// The automaton whose states are the keys that `step` reaches.
Dfa explore(Key start, const std::function<std::optional<Key>(Key, char)>& step,
            const std::function<bool(Key)>& final, Budget& budget) {
  std::vector<Key> keys{start};
  std::map<Key, int> numbers{{start, 0}};
  Dfa dfa;
  while (dfa.states.size() < keys.size()) {
    budget.spend(4 * state_steps);
    const Key key = keys[dfa.states.size()];
    Dfa::State state{.final = final(key)};
    for (const char symbol : std::string_view("-.0123456789")) {
      const std::optional<Key> next = step(key, symbol);
      if (!next) continue;
      const auto [place, is_new] = numbers.try_emplace(*next, keys.size());
      if (is_new) keys.push_back(*next);
      state.add(symbol, symbol, place->second);
    }
    dfa.states.push_back(std::move(state));
  }
  return reduced(std::move(dfa), budget);
}

// Of a number's magnitude.
struct Digits {
  explicit Digits(Number value) : whole(decimal(std::abs(value))) {
    if (const size_t point = whole.find('.'); point != std::string::npos) {
      fraction = whole.substr(point + 1);
      whole.resize(point);
    }
  }

  std::string whole;
  std::string fraction;
};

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

// Whether dividing a multiple of it by it gives a whole number in floating point too.
bool divides_exactly(Number divisor) { return is_integer(divisor * 128); }

Dfa multiples_of(Number divisor, Budget& budget) {
  if (divisor > 1e15) budget.overrun();
  // The divisor is core * 10^zeros / 10^decimals.
  const int64_t decimals = std::ssize(Digits(divisor).fraction);
  if (divisor * std::pow(10.0L, decimals) > 1e17) budget.overrun();
  int64_t core = std::llround(divisor * std::pow(10.0L, decimals));
  int64_t zeros = 0;
  for (; core % 10 == 0; core /= 10) ++zeros;
  // A key: the remainder, trailing zeros that are not yet in it, and the decimals so far or -1.
  const auto push = [&](Key key, int digit) {
    if (digit == 0 && key[1] < zeros) return Key{key[0], key[1] + 1, key[2]};
    for (; digit != 0 && key[1] > 0; --key[1]) key[0] = key[0] * 10 % core;
    return Key{(key[0] * 10 + digit) % core, key[1], key[2]};
  };
  const auto step = [&](Key key, char symbol) -> std::optional<Key> {
    if (symbol == '-') return key;
    if (key[2] == decimals || (symbol == '.' && key[2] >= 0)) return std::nullopt;
    if (symbol == '.' || key[2] >= 0) ++key[2];
    return symbol == '.' ? key : push(key, symbol - '0');
  };
  const auto final = [&](Key key) {
    for (int64_t i = std::max<int64_t>(key[2], 0); i < decimals; ++i) key = push(key, 0);
    return key[0] == 0 && key[1] == zeros;
  };
  return explore({0, zeros, -1}, step, final, budget);
}

// Validators divide in floating point, where 0.3 is no multiple of 0.1. So each is tried.
Dfa listed_multiples(Number divisor, const NumberLimits& limits, NumberForms forms,
                     Budget& budget) {
  const Number scale = std::pow(10.0L, Digits(divisor).fraction.size());
  const Number first = limits.low ? std::floor(limits.low->value / divisor) : -infinity;
  const Number last = limits.high ? std::ceil(limits.high->value / divisor) : infinity;
  if (last - first > max_listed_multiples + 2 || scale > 1e15 ||
      std::max(-first, last) * divisor * scale > 1e15) {
    cannot_enforce(budget.subject,
                   "{} needs a minimum and a maximum with at most {} multiples between "
                   "them, each of at most 15 digits",
                   decimal(divisor), max_listed_multiples);
  }
  std::vector<std::string> texts;
  for (int64_t i = std::llround(first); i <= last; ++i) {
    budget.spend(64);
    const double value =
        static_cast<double>(i * std::llround(divisor * scale)) / static_cast<double>(scale);
    if ((is_integer(value) ? forms.integers : forms.fractions) && limits.admits(value)) {
      texts.push_back(decimal(value));
    }
  }
  return one_of(texts, budget);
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
  const auto inexact = std::ranges::find_if_not(limits.multiple_of, divides_exactly);
  if (inexact != limits.multiple_of.end()) return listed_multiples(*inexact, limits, forms, budget);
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
