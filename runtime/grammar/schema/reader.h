#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/grammar/schema/schema.h"

namespace lockstep::grammar {

// Reads one subschema that is an object.
class Schema::Reader {
 public:
  Reader(Schema& schema, const Json& node, Reading reading)
      : schema_(schema), budget_(schema.budget_), node_(node), reading_(reading) {}

  // The shape whose only value this is.
  static Shape literal(const Json& value, Budget& budget);

  Shapes read();

 private:
  static const Json::object_t& entries(const Json& object) {
    return object.get_ref<const Json::object_t&>();
  }
  static const std::string& text_of(const Json& text) { return text.get_ref<const std::string&>(); }
  static bool is_schema(const Json& value) { return value.is_object() || value.is_boolean(); }

  bool is_wide() const { return reading_ == Reading::wide; }

  [[noreturn]] void cannot(std::string_view keyword, std::string_view why) const {
    cannot_enforce(schema_.name(node_, keyword), "{}", why);
  }
  [[noreturn]] void malformed(std::string_view keyword, std::string_view expected) const {
    refuse("{} must be {}", schema_.name(node_, keyword), expected);
  }

  // In schema_keywords.cc: the keywords that limit the value itself.
  const Json* find(std::string_view keyword) const;
  const Json* find(std::string_view keyword, bool (Json::*test)() const,
                   std::string_view expected) const;
  const Json* subschema(std::string_view keyword) const;
  const Json* subschemas(std::string_view keyword, bool by_name = false) const;
  std::vector<std::string> keys_in(const Json& list, std::string_view keyword) const;
  Count read_count(std::string_view min_keyword, std::string_view max_keyword) const;
  void read_type();
  void read_bound(std::optional<Bound> NumberLimits::* side, std::string_view keyword,
                  std::string_view exclusive_keyword);
  void read_numbers();
  void read_strings();
  void read_arrays();
  void read_objects();
  Shapes enumerated(const Json& values);

  // In combinators.cc: those that apply other subschemas to it. Each narrows `result_`.
  const Shapes& shapes_of(const Json& part) { return schema_.expand({&part}, reading_); }
  void require(const Shapes& shapes);
  void add_to(Shapes& shapes, const Shapes& more);
  void read_combinators();
  void any_of(const Json& parts);
  void exactly_one(const Json& parts);
  void conditional(const Json& condition);
  void dependencies(std::string_view keyword);

  Schema& schema_;
  Budget& budget_;
  const Json& node_;
  Reading reading_;
  Shape own_;
  Shapes result_{1};
};

}  // namespace lockstep::grammar
