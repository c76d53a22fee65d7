#include "runtime/grammar/schema/schema.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

namespace lockstep::grammar {
namespace {

// Of subschemas that apply to one value.
constexpr size_t max_nesting = 64;
// A wide reading leaves out a `not` that would add more shapes than this.
constexpr size_t max_ways_to_differ = 32;

// The keys of a JSON pointer in a URI's fragment.
std::vector<std::string> keys_of(std::string_view pointer) {
  std::string decoded;
  for (size_t i = 0; i < pointer.size(); ++i) {
    unsigned char byte = pointer[i];
    if (const char* digits = &pointer[i] + 1; byte == '%' && i + 2 < pointer.size()) {
      i += std::from_chars(digits, digits + 2, byte, 16).ptr - digits;
    }
    decoded += static_cast<char>(byte);
  }
  std::vector<std::string> keys;
  for (size_t i = 0; i < decoded.size(); ++i) {
    if (decoded[i] == '/') {
      keys.emplace_back();
    } else if (decoded[i] == '~' && (decoded[i + 1] == '0' || decoded[i + 1] == '1')) {
      keys.back() += decoded[++i] == '0' ? '~' : '/';
    } else {
      keys.back() += decoded[i];
    }
  }
  return keys;
}

}  // namespace

Schema::Schema(std::string_view text, Budget& budget) : budget_(budget) {
  try {
    document_ = std::make_unique<const Json>(parse_json(text, "the schema"));
  } catch (const Error& error) {
    refuse("{}", error.what());
  }
  note_parents(*document_);
  const auto named = document_->find("$schema");
  if (named == document_->end() || !named->is_string()) return;
  for (const int draft : {4, 6, 7}) {
    if (named->get<std::string>().find(fmt::format("/draft-0{}/", draft)) != std::string::npos) {
      draft_ = draft;
    }
  }
}

Schema::~Schema() = default;

void Schema::note_parents(const Json& node) {
  if (!node.is_structured()) return;
  size_t index = 0;
  for (auto child = node.begin(); child != node.end(); ++child, ++index) {
    if (!child->is_structured()) continue;
    parents_.emplace(&*child,
                     Parent{&node, node.is_object() ? child.key() : std::to_string(index)});
    note_parents(*child);
  }
}

std::string Schema::name(const Json& node, std::string_view keyword) const {
  std::string path;
  for (auto at = parents_.find(&node); at != parents_.end(); at = parents_.find(at->second.node)) {
    path.insert(0, "/" + at->second.key);
    budget_.spend(std::ssize(path));
  }
  return fmt::format(R"("{}" at #{})", keyword, path);
}

const Json& Schema::resolve(const Json& node, const std::string& reference) {
  if (reference != "#" && !reference.starts_with("#/")) {
    cannot_enforce(name(node, "$ref"), R"(it must point into this schema, as "#/$defs/Name" does)");
  }
  // A subschema with an `$id` is a document of its own.
  const Json* target = &node;
  for (; target != document_.get(); target = parents_.at(target).node) {
    budget_.spend(static_cast<int64_t>(target->size()));
    const auto id = target->find("$id");
    if (id == target->end() || !id->is_string()) continue;
    if (!id->get_ref<const std::string&>().starts_with('#')) break;
  }
  for (const std::string& key : keys_of(std::string_view(reference).substr(1))) {
    budget_.spend(static_cast<int64_t>(target->size()));
    size_t index = 0;
    const bool is_index =
        std::from_chars(key.data(), key.data() + key.size(), index).ec == std::errc();
    if (target->is_array() && is_index && index < target->size()) {
      target = &(*target)[index];
    } else if (const auto member = target->find(key); member != target->end()) {
      target = &*member;
    } else {
      refuse("{} points to {}, which is not there", name(node, "$ref"), reference);
    }
  }
  if (!target->is_object() && !target->is_boolean()) {
    refuse("{} points to {}, which is not a schema", name(node, "$ref"), reference);
  }
  return *target;
}

bool Schema::skips(const Json& node, std::string_view keyword) const {
  if (draft_ == 4 && (keyword == "const" || keyword == "propertyNames")) return true;
  return draft_ <= 7 && keyword != "$ref" && node.contains("$ref");
}

const Shapes& Schema::expand(Term term, Reading reading) {
  const std::pair key(term, reading);
  if (const auto known = expanded_.find(key); known != expanded_.end()) return known->second;
  const Json& node = *term.node;
  Shapes shapes;
  if (term.is_literal) {
    shapes = read(term, reading);
  } else if (node.is_boolean()) {
    shapes.resize(node.get<bool>());
  } else if (node.is_object()) {
    if (expanding_.size() >= max_nesting || !expanding_.insert(key).second) {
      cannot_enforce(name(node, "$ref"),
                     "it goes round in a circle, or more than {} subschemas deep, "
                     "without entering an object or an array",
                     max_nesting);
    }
    try {
      shapes = read(term, reading);
    } catch (const Unenforceable&) {
      expanding_.erase(key);  // A caller that was only looking ahead goes on.
      throw;
    }
    expanding_.erase(key);
  } else {
    refuse("the schema must be a JSON object");
  }
  return expanded_[key] = std::move(shapes);
}

Shapes Schema::shapes(const Terms& terms, Reading reading) {
  Shapes result(1);
  for (const Term& term : terms) {
    if (!term.is_negated) result = both(result, expand(term, reading), budget_);
  }
  for (const Term& term : terms) {
    if (!term.is_negated) continue;
    result = excluding(std::move(result), {term.node, term.is_literal}, whole_extent(reading));
  }
  return result;
}

Shapes Schema::excluding(Shapes shapes, Term other, Extent extent) {
  const Shapes* unwanted = nullptr;
  try {
    unwanted = &expand(other, extent == Extent::all ? Reading::narrow : Reading::wide);
  } catch (const Unenforceable&) {
    if (extent != Extent::all || budget_.left() < 0) throw;
    return shapes;
  }
  const Contradictory check = [&](const Terms& terms) { return contradictory(terms); };
  const size_t most = shapes.size() + max_ways_to_differ;
  for (const Shape& each : *unwanted) {
    Shapes rest;
    for (const Shape& shape : shapes) {
      std::ranges::move(without(shape, each, extent, check, budget_), std::back_inserter(rest));
    }
    if (rest.size() > most && extent == Extent::all) continue;
    shapes = std::move(rest);
  }
  return shapes;
}

bool Schema::contradictory(const Terms& terms) {
  budget_.spend(64 * std::ssize(terms));
  const auto [known, is_new] = contradictory_.try_emplace(terms);
  try {
    if (is_new) known->second = shapes(terms, Reading::wide).empty();
  } catch (const Unenforceable&) {
    if (budget_.left() < 0) throw;
  }
  return known->second;
}

void Schema::drop_impossible_objects(Shapes& shapes) {
  for (Shape& shape : shapes) {
    const auto has_no_value = [&](const std::string& key) {
      budget_.spend(16 * std::ssize(shape.members));
      return contradictory(shape.member(key, Reading::narrow));
    };
    if ((shape.types & Shape::object) && std::ranges::any_of(shape.required, has_no_value)) {
      shape.types &= ~Shape::object;
    }
  }
  std::erase_if(shapes, [](const Shape& shape) { return shape.types == 0; });
}

}  // namespace lockstep::grammar
