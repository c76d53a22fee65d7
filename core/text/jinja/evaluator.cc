#include "core/text/jinja/evaluator.h"

#include "core/text/jinja/operators.h"

namespace lockstep::jinja {

using Kind = Expression::Kind;

namespace {

/// Whether it is `NAME.member.append` or `NAME.member.pop`.
bool changes_member(const Expression& function) {
  if (function.kind != Kind::attribute || (function.name != "append" && function.name != "pop")) {
    return false;
  }
  const Expression& list = function.operands[0];
  return list.kind == Kind::attribute && list.operands[0].kind == Kind::variable;
}

/// Lists are shared, so the namespace gets a new one.
Value change_list(Dict& members, const Expression& function, const Call& call) {
  const std::string& name = function.operands[0].name;
  const Value* member = members.find_name(name);
  const Value old = member ? *member : Value::undefined(name);
  call.budget().spend(old.cost());
  List items = old.list();
  Value result = nullptr;
  if (function.name == "append") {
    items.push_back(call.bind("object")[0]);
  } else {
    const Value given = call.bind("index")[0];
    int64_t index = given.is_given() ? given.integer() : -1;
    if (index < 0) index += std::ssize(items);
    if (index < 0 || index >= std::ssize(items)) problem("pop found no item at its index");
    result = items[index];
    items.erase(items.begin() + index);
  }
  members.set(name, std::move(items));
  return result;
}

}  // namespace

Value Scope::find(std::string_view name) const {
  for (const Scope* scope = this; scope; scope = scope->outer.get()) {
    const auto found = scope->variables.find(name);
    if (found != scope->variables.end()) return found->second;
  }
  return find_global(name);
}

Value Evaluator::operator()(const Expression& expression) {
  const Level level(context_.depth, max_recursion);
  Budget& budget = context_.budget;
  budget.spend(1 + expression.name.size() / bytes_per_step);
  const auto operand = [&](size_t index) { return (*this)(expression.operands[index]); };

  switch (expression.kind) {
    case Kind::constant:
      return expression.value;
    case Kind::variable:
      return scope_.find(expression.name);
    case Kind::body:
      return scope_.body;
    case Kind::argument:
      return operand(0);
    case Kind::list:
    case Kind::tuple:
    case Kind::dict:
      return collection(expression);
    case Kind::attribute:
      return attribute_of(operand(0), expression.name);
    case Kind::item: {
      const Value subject = operand(0);
      return item_of(subject, operand(1), budget);
    }
    case Kind::slice: {
      const Value subject = operand(0);
      return slice_of(subject, {operand(1), operand(2), operand(3)}, budget);
    }
    case Kind::call:
    case Kind::filter:
    case Kind::test:
      return invoke(expression);
    case Kind::unary:
      return unary(expression);
    case Kind::binary:
      return binary(expression);
    case Kind::comparison:
      return comparison(expression);
    case Kind::conditional:
      return operand(operand(0).is_true() ? 1 : 2);
  }
  return {};
}

Call Evaluator::arguments(const Expression& expression) {
  Call call{context_};
  for (const Expression& argument : std::span(expression.operands).subspan(1)) {
    Value value = (*this)(argument);
    if (argument.kind != Kind::argument) {
      call.positional.push_back(std::move(value));
    } else if (argument.name == "*") {
      const Value items = items_of(value, context_.budget);
      context_.budget.spend(items.cost());
      call.positional.insert(call.positional.end(), items.list().begin(), items.list().end());
    } else if (argument.name == "**") {
      for (const auto& [name, item] : value.dict().entries()) {
        context_.budget.spend(name.cost());
        call.named.set(name.text(), item);
      }
    } else {
      call.named.set(argument.name, std::move(value));
    }
  }
  return call;
}

void Evaluator::assign(const Expression& target, const Value& value) {
  if (target.kind == Kind::variable) {
    scope_.variables[target.name] = value;
  } else if (target.kind == Kind::attribute) {
    (*this)(target.operands[0]).members().set(target.name, value);
  } else {
    const Value items = items_of(value, context_.budget);
    const size_t count = items.list().size();
    if (count != target.operands.size()) {
      problem("{} values cannot be unpacked into {} names", count, target.operands.size());
    }
    context_.budget.spend(count);
    for (size_t i = 0; i < count; ++i) assign(target.operands[i], items.list()[i]);
  }
}

Value Evaluator::collection(const Expression& expression) {
  List items;
  for (const Expression& operand : expression.operands) items.push_back((*this)(operand));
  if (expression.kind == Kind::list) return items;
  if (expression.kind == Kind::tuple) return {std::move(items), Value::Kind::tuple};
  Dict dict;
  for (size_t i = 0; i < items.size(); i += 2) {
    context_.budget.spend(items[i].cost());
    dict.set(items[i], items[i + 1]);
  }
  return dict;
}

Value Evaluator::invoke(const Expression& expression) {
  if (const Expression& function = expression.operands[0];
      expression.kind == Kind::call && changes_member(function)) {
    const Value owner = (*this)(function.operands[0].operands[0]);
    if (owner.is(Value::Kind::name_space)) {
      return change_list(owner.members(), function, arguments(expression));
    }
  }
  const Value subject = (*this)(expression.operands[0]);
  const Call call = arguments(expression);
  if (expression.kind == Kind::filter) return apply_filter(expression.name, subject, call);
  if (expression.kind == Kind::test) return apply_test(expression.name, subject, call);
  return subject.object().call(call);
}

Value Evaluator::unary(const Expression& expression) {
  const Value value = (*this)(expression.operands[0]);
  if (expression.name == "not") return !value.is_true();
  const Value number = value.is_integer() ? value : value.number();
  return combine("*", number, expression.name == "-" ? -1 : 1, context_.budget);
}

Value Evaluator::binary(const Expression& expression) {
  const std::string_view op = expression.name;
  Value left = (*this)(expression.operands[0]);
  const bool is_logical = op == "and" || op == "or";
  if (is_logical && left.is_true() == (op == "or")) return left;
  Value right = (*this)(expression.operands[1]);
  if (is_logical) return right;
  return combine(op, left, right, context_.budget);
}

bool Evaluator::comparison(const Expression& expression) {
  Value left = (*this)(expression.operands[0]);
  for (const Expression& link : std::span(expression.operands).subspan(1)) {
    Value right = (*this)(link.operands[0]);
    if (!compare(link.name, left, right, context_.budget)) return false;
    left = std::move(right);
  }
  return true;
}

}  // namespace lockstep::jinja
