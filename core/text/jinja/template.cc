#include "core/text/jinja/template.h"

#include <algorithm>

#include "core/fail.h"
#include "core/text/jinja/evaluator.h"
#include "core/text/jinja/loop.h"
#include "core/text/jinja/parser.h"
#include "core/text/jinja/print.h"

namespace lockstep::jinja {
namespace {

using Kind = Statement::Kind;
using ScopePointer = std::shared_ptr<Scope>;

ScopePointer inside(const ScopePointer& outer) {
  auto scope = std::make_shared<Scope>();
  scope->outer = outer;
  return scope;
}

/// Runs statements.
class Renderer {
 public:
  explicit Renderer(size_t steps) : context_{.budget = Budget(steps)} {}

  int line() const { return line_; }

  std::string capture(const Block& block, const ScopePointer& scope) {
    const int line = line_;
    std::string outer = std::exchange(out_, {});
    run(block, scope);
    line_ = line;
    return std::exchange(out_, std::move(outer));
  }

 private:
  enum class Flow { onward, break_loop, continue_loop };

  Evaluator in(const ScopePointer& scope) { return {context_, *scope}; }

  Flow run(const Block& block, const ScopePointer& scope) {
    const Level level(context_.depth, max_recursion);
    for (const Statement& statement : block) {
      line_ = statement.line;
      context_.budget.spend(1);
      if (const Flow flow = run(statement, scope); flow != Flow::onward) return flow;
    }
    return Flow::onward;
  }

  Flow run(const Statement& statement, const ScopePointer& scope) {
    switch (statement.kind) {
      case Kind::print:
      case Kind::filter:
        print(value_of(statement, scope));
        break;
      case Kind::assign:
        in(scope).assign(statement.expressions[0], value_of(statement, scope));
        break;
      case Kind::macro:
        scope->variables[statement.name] = make_macro(statement, scope);
        break;
      case Kind::call:
        run_call(statement, scope);
        break;
      case Kind::branch:
        return run_branch(statement, scope);
      case Kind::loop:
        return run_loop(statement, scope);
      case Kind::scope:
        return run_scope(statement, scope);
      case Kind::break_loop:
        return Flow::break_loop;
      case Kind::continue_loop:
        return Flow::continue_loop;
    }
    return Flow::onward;
  }

  void print(const Value& value) { append(out_, text_of(value, context_.budget).text()); }

  /// The statement's last expression, which may use the text of its block.
  Value value_of(const Statement& statement, const ScopePointer& scope) {
    if (statement.blocks.empty()) return in(scope)(statement.expressions.back());
    const ScopePointer inner = inside(scope);
    inner->body = capture(statement.blocks[0], inner);
    return in(inner)(statement.expressions.back());
  }

  Flow run_branch(const Statement& statement, const ScopePointer& scope) {
    const std::vector<Expression>& conditions = statement.expressions;
    size_t chosen = 0;
    while (chosen < conditions.size() && !in(scope)(conditions[chosen]).is_true()) ++chosen;
    return chosen < statement.blocks.size() ? run(statement.blocks[chosen], scope) : Flow::onward;
  }

  Flow run_loop(const Statement& statement, const ScopePointer& scope) {
    const auto scope_for = [&](const Value& item) {
      context_.budget.spend(4);
      ScopePointer inner = inside(scope);
      in(inner).assign(statement.expressions[0], item);
      return inner;
    };
    Loop::Condition condition;
    if (statement.expressions.size() > 2) {
      condition = [&](const Value& item) {
        return in(scope_for(item))(statement.expressions[2]).is_true();
      };
    }
    const Value items = items_of(in(scope)(statement.expressions[1]), context_.budget);
    const auto loop = std::make_shared<Loop>(items, std::move(condition));

    bool finished_a_pass = false;  // Jinja runs `else` unless some pass reached the body's end.
    for (Flow flow = Flow::onward; flow != Flow::break_loop && loop->advance();) {
      const ScopePointer inner = scope_for(loop->item());
      inner->variables["loop"] = Value(loop);
      flow = run(statement.blocks[0], inner);
      finished_a_pass = finished_a_pass || flow == Flow::onward;
    }
    loop->close();
    return finished_a_pass ? Flow::onward : run(statement.blocks[1], inside(scope));
  }

  Flow run_scope(const Statement& statement, const ScopePointer& scope) {
    const ScopePointer inner = inside(scope);
    for (size_t i = 0; i < statement.expressions.size(); i += 2) {
      in(inner).assign(statement.expressions[i], in(scope)(statement.expressions[i + 1]));
    }
    return run(statement.blocks[0], inner);
  }

  void run_call(const Statement& statement, const ScopePointer& scope) {
    const Expression& expression = statement.expressions.back();
    const Value function = in(scope)(expression.operands[0]);
    Call call = in(scope).arguments(expression);
    call.named.set("caller", make_macro(statement, scope));
    print(function.object().call(call));
  }

  Value make_macro(const Statement& definition, const ScopePointer& scope);

  Context context_;
  std::string out_;
  int line_ = 1;
};

class Macro final : public Object {
 public:
  Macro(Renderer& renderer, const Statement& definition, const ScopePointer& scope)
      : renderer_(renderer),
        definition_(definition),
        parameters_(definition.expressions.data(),
                    definition.expressions.size() - (definition.kind == Kind::call ? 1 : 0)),
        home_(scope) {}

  Value call(const Call& call) override {
    const ScopePointer home = home_.lock();
    if (!home) problem("the macro '{}' is called after its block has ended", definition_.name);
    const ScopePointer scope = inside(home);
    call.budget().spend(4 + parameters_.size() * (1 + call.named.entries().size()));
    bind_parameters(call, *scope);
    bind_extras(call, *scope);
    return renderer_.capture(definition_.blocks[0], scope);
  }

 private:
  void bind_parameters(const Call& call, Scope& scope) const {
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const Expression& parameter = parameters_[i];
      const Value* given =
          i < call.positional.size() ? &call.positional[i] : call.named.find_name(parameter.name);
      Value value = given ? *given : Evaluator(call.context, scope)(parameter);
      scope.variables[parameter.name] = std::move(value);
    }
  }

  void bind_extras(const Call& call, Scope& scope) const {
    const size_t used = std::min(call.positional.size(), parameters_.size());
    const std::span nameable = parameters_.subspan(used);
    List varargs(call.positional.begin() + used, call.positional.end());
    Dict kwargs;
    for (const auto& [name, value] : call.named.entries()) {
      if (name.text() == "caller") {
        scope.variables["caller"] = value;
      } else if (std::ranges::count(nameable, name.text(), &Expression::name) == 0) {
        kwargs.set(name, value);
      }
    }
    if (definition_.takes_extra_arguments) {
      scope.variables["varargs"] = Value(std::move(varargs), Value::Kind::tuple);
      scope.variables["kwargs"] = Value(std::move(kwargs));
    } else if (!varargs.empty() || !kwargs.entries().empty()) {
      problem("the macro '{}' is given arguments that it does not take", definition_.name);
    }
  }

  Renderer& renderer_;
  const Statement& definition_;
  std::span<const Expression> parameters_;
  std::weak_ptr<Scope> home_;  ///< It holds the macro, so the macro must not hold it.
};

Value Renderer::make_macro(const Statement& definition, const ScopePointer& scope) {
  return {std::make_shared<Macro>(*this, definition, scope)};
}

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > max_source_bytes) {
    reject(
        "the chat template has {} bytes, but may have at most {}; give another with "
        "--chat-template",
        source.size(), max_source_bytes);
  }
  int line = 1;
  try {
    body_ = parse(source, line);
  } catch (const Problem& problem) {
    reject("the chat template cannot be parsed at line {}: {}; give another with --chat-template",
           line, problem.what());
  }
}

std::string Template::render(const Dict& variables, size_t steps) const {
  Renderer renderer(steps);
  const auto scope = std::make_shared<Scope>();
  for (const auto& [name, value] : variables.entries()) scope->variables[name.text()] = value;
  try {
    return renderer.capture(body_, scope);
  } catch (const Problem& problem) {
    reject("the chat template failed at line {}: {}", renderer.line(), problem.what());
  }
}

}  // namespace lockstep::jinja
