#include "runtime/trials/problem.h"

#include <algorithm>
#include <locale>
#include <sstream>
#include <type_traits>

#include "core/fail.h"

namespace lockstep::trials {
namespace {

template <typename Visitor>
void visit_fields(Problem& p, Visitor visit) {
  const auto each = [&](auto&... fields) { (visit(fields), ...); };
  each(p.operation, p.most_rows, p.inputs, p.outputs, p.unit, p.first_input, p.fp8_activations,
       p.bias, p.out_type, p.softcap, p.experts, p.per_token, p.gated, p.activation,
       p.swiglu_limit);
  for (WeightForm* form : {&p.form, &p.down_form})
    each(form->codes, form->scales, form->group, form->zeros);
  HeadLayout& heads = p.heads;
  each(heads.query_heads, heads.kv_heads, heads.group, heads.first_head, heads.head_dim,
       p.cache_type, p.block_size, p.keys_are_values, p.most_keys, p.window_left, p.window_right,
       p.bias_radius, p.alibi, p.sinks);
  Rotation& turn = p.rotation;
  each(turn.happens, turn.pairs, turn.caches, turn.norms, turn.norms_span_heads, turn.value_norm,
       turn.query_growth);
  for (Ranking& ranking : p.candidates) std::ranges::for_each(ranking, visit);
}

template <typename Visitor>
void visit_fields(Finding& finding, Visitor visit) {
  visit(finding.which);
  visit(finding.faulty);
  std::ranges::for_each(finding.seconds, visit);
}

template <typename T>
using Number = std::conditional_t<std::is_floating_point_v<T>, T, int>;

template <typename Record>
std::string write_fields(Record record) {
  std::string line;
  visit_fields(record, [&]<typename T>(T& field) {
    line += fmt::format("{} ", static_cast<Number<T>>(field));
  });
  return line;
}

/// Returns the rest of the line.
template <typename Record>
std::string read_fields(const std::string& line, Record& record) {
  std::istringstream text(line);
  text.imbue(std::locale::classic());
  visit_fields(record, [&]<typename T>(T& field) {
    Number<T> number = 0;
    if (!(text >> number)) fail("the check of the GPU cannot read \"{}\"", line);
    field = static_cast<T>(number);
  });
  std::string rest;
  std::getline(text >> std::ws, rest);
  return rest;
}

}  // namespace

std::vector<Implementation> Problem::contenders() const {
  std::vector<Implementation> found;
  for (const Ranking& ranking : candidates) {
    for (const Implementation which : ranking) {
      if (which > Implementation::plain && std::ranges::count(found, which) == 0)
        found.push_back(which);
    }
  }
  return found;
}

void Problem::drop(Implementation which) {
  for (Ranking& ranking : candidates)
    std::ranges::fill(std::ranges::remove(ranking, which), Implementation::none);
}

std::string to_line(const Problem& problem) { return write_fields(problem); }

Problem parse_problem(const std::string& line) {
  Problem problem;
  read_fields(line, problem);
  return problem;
}

std::string to_line(const Finding& finding) {
  std::string line = write_fields(finding) + finding.reason;
  std::ranges::replace(line, '\n', ' ');
  return line;
}

Finding parse_finding(const std::string& line) {
  Finding finding;
  finding.reason = read_fields(line, finding);
  return finding;
}

}  // namespace lockstep::trials
