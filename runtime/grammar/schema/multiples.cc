#include "runtime/grammar/schema/multiples.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>
#include <vector>

#include "runtime/grammar/schema/digits.h"

namespace lockstep::grammar {
namespace {

constexpr int max_listed_multiples = 100'000;
constexpr int max_unlisted_decimals = 4;
// Up to this many, a whole part and a fraction are one double that no other such text is.
constexpr int max_digits = 15;

// The error of a double x that has a certain fraction is the same from one power of two to the
// next. So is the error that x / divisor may have and still round to a whole number, between powers
// of two of its own. Between all those cuts, the quotient's error is linear in x. So if the
// division comes out at both ends of such a span of whole parts, it does so throughout.
class Spans {
 public:
  explicit Spans(Number divisor)
      : decimals(static_cast<int>(Digits(divisor).fraction.size())),
        divisor_(divisor),
        scale_(std::pow(10.0L, decimals)),
        excess_(divisor * scale_ / std::round(divisor * scale_) - 1) {
    const Number end = std::pow(10.0L, max_digits - decimals);
    std::set<int64_t> cuts{std::llround(end)};
    // Shorter spans lose fewer multiples, and one of a single whole part loses none. Each costs a
    // state for every fraction.
    const bool is_coarse = decimals <= 2;
    for (int64_t whole = 0; whole <= (is_coarse ? 1000 : 10); ++whole) cuts.insert(whole);
    std::vector<Number> firsts{1, divisor};
    if (is_coarse) firsts.insert(firsts.end(), {1.125, 1.25, 1.375, 1.5, 1.625, 1.75, 1.875});
    for (const Number first : firsts) {
      for (int twos = 0; std::ldexp(first, twos) < end; ++twos) {
        cuts.insert(std::llround(std::ceil(std::ldexp(first, twos))));
      }
    }
    starts_.assign(cuts.begin(), cuts.end());
    for (const int64_t cut : cuts) {
      for (int64_t head = cut; head > 0; head /= 10) heads_.insert({head, head + 1});
    }
  }

  // The least start of a whole part that falls in the same spans as this one, however both go on.
  std::optional<int64_t> alike(int64_t head) const {
    if (head >= starts_.back()) return std::nullopt;
    return head == 0 ? 0 : *std::prev(heads_.upper_bound(head));
  }

  int64_t start_of(int64_t whole) const {
    return *std::prev(std::ranges::upper_bound(starts_, whole));
  }

  // `fraction` has `digits` digits.
  bool divides(int64_t whole, int64_t fraction, int64_t digits) const {
    const auto next = std::ranges::upper_bound(starts_, whole);
    const Number part = fraction * scale_ / std::pow(10.0L, digits);
    const Number low = (start_of(whole) * scale_ + part) / scale_;
    const Number high = ((*next - 1) * scale_ + part) / scale_;
    const double read = static_cast<double>(std::round(low * scale_)) / static_cast<double>(scale_);
    if (low == high) return is_integer(read / static_cast<double>(divisor_));
    // Half the gap between doubles there, less a margin for the rounding of these sums.
    const Number allowed = 0.99L * divisor_ * std::ldexp(1.0L, std::ilogb(low / divisor_) - 53);
    const auto error = [&](Number x) { return std::abs(read - low - x * excess_); };
    return error(low) < allowed && error(high) < allowed;
  }

  const int decimals;

 private:
  Number divisor_;
  Number scale_;
  Number excess_;  // Of the divisor as a double, relative to its text.
  std::vector<int64_t> starts_;
  std::set<int64_t> heads_;
};

}  // namespace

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

std::optional<Dfa> listed_multiples(Number divisor, const NumberLimits& limits, NumberForms forms,
                                    Budget& budget) {
  const Number scale = std::pow(10.0L, Digits(divisor).fraction.size());
  const Number first = limits.low ? std::floor(limits.low->value / divisor) : -HUGE_VALL;
  const Number last = limits.high ? std::ceil(limits.high->value / divisor) : HUGE_VALL;
  if (last - first > max_listed_multiples + 2 || scale > 1e15 ||
      std::max(-first, last) * divisor * scale > 1e15) {
    return std::nullopt;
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

Dfa surely_divided(Number divisor, Budget& budget) {
  if (Digits(divisor).fraction.size() > max_unlisted_decimals) {
    cannot_enforce(
        budget.subject,
        "{} has more than {} decimals, and so needs a minimum and a maximum with at most {} "
        "multiples between them, each of at most {} digits",
        decimal(divisor), max_unlisted_decimals, max_listed_multiples, max_digits);
  }
  const Spans spans(divisor);
  // A key: the whole part or one like it, the fraction, and its digits or -1.
  const Key accepted{0, 0, spans.decimals};
  const auto final = [&](Key key) {
    budget.spend(64);
    return spans.divides(key[0], key[1], std::max<int64_t>(key[2], 0));
  };
  const auto step = [&](Key key, char symbol) -> std::optional<Key> {
    const auto [whole, fraction, digits] = key;
    if (symbol == '-') return key;
    if (digits == spans.decimals || (symbol == '.' && digits >= 0)) return std::nullopt;
    if (symbol == '.') return Key{spans.start_of(whole), 0, 0};
    if (digits < 0) {
      const std::optional<int64_t> head = spans.alike(10 * whole + symbol - '0');
      return head ? std::optional(Key{*head, 0, -1}) : std::nullopt;
    }
    const Key next{whole, 10 * fraction + symbol - '0', digits + 1};
    if (next[2] < spans.decimals) return next;
    return final(next) ? std::optional(accepted) : std::nullopt;
  };
  return explore({0, 0, -1}, step, final, budget);
}

}  // namespace lockstep::grammar
