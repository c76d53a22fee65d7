#include "core/fields.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <nlohmann/json.hpp>

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::Pair;

/// The message and the field of what `read` throws.
template <typename Read>
std::pair<std::string, std::string> refusal(const Read& read) {
  try {
    read();
  } catch (const Error& error) {
    return {error.what(), error.param()};
  }
  return {};
}

Config model() {
  return Config::parse(R"({"width": 8, "window": 4, "bias": "no", "rope": {"base": "x"},
                           "text": {"width": 16, "depth": 2, "layer": {"window": null, "depth": 0}}})",
                       "config.json");
}

Config layer() {
  const Config text = model().section("text");
  return text.section("layer").over(text).over(model());
}

TEST(Fields, AnObjectOverOthersFallsBackToThemInOrder) {
  EXPECT_EQ(layer().size("width"), 16);
  EXPECT_EQ(layer().number("depth"), 0);
  EXPECT_EQ(layer().text("bias"), "no");
  EXPECT_EQ(layer().size("heads", 3), 3);
  EXPECT_EQ(model().section("absent").over(model()).size("width"), 8);
}

TEST(Fields, NullHidesTheValueBehindIt) {
  EXPECT_FALSE(layer().has("window"));
  EXPECT_TRUE(layer().is_null("window"));
  EXPECT_FALSE(layer().is_null("heads"));
}

TEST(Fields, KeysAreListedOnceAndInOrder) {
  EXPECT_THAT(layer().keys(),
              ElementsAre("window", "depth", "width", "layer", "bias", "rope", "text"));
  EXPECT_TRUE(model().section("absent").empty());
  EXPECT_FALSE(model().section("absent").over(model()).empty());
}

TEST(Fields, AnErrorNamesThePlaceWhereTheValueIs) {
  EXPECT_THAT(refusal([] { layer().positive("depth"); }),
              Pair("config.json: text.layer.depth is 0; it must be above 0", ""));
  EXPECT_EQ(refusal([] { layer().refuse("width", "halve it"); }).first,
            "config.json: text.width is 16; halve it");
  EXPECT_EQ(refusal([] { layer().flag("bias", false); }).first,
            R"(config.json: bias is "no"; it must be true or false)");
  EXPECT_EQ(refusal([] { layer().section("rope").number("base"); }).first,
            R"(config.json: rope.base is "x"; it must be a number)");
  EXPECT_EQ(refusal([] { layer().size("heads"); }).first,
            "config.json: text.layer.heads is missing; it must be a number");
}

Config unbounded() {
  return Config::parse(R"({"bare": Infinity, "wrapped": {"__float__": "Infinity"}, "none": NaN,
                           "range": [-Infinity,0.5,{"__float__": "Infinity"}], "odd": [1, NaN],
                           "note": "a \"NaN\" \\", "Infinity": "NaN"})",
                       "config.json");
}

TEST(Fields, AModelsFileMaySpellInfinityAsPythonDoes) {
  EXPECT_EQ(unbounded().number("bare"), HUGE_VAL);
  EXPECT_EQ(unbounded().number("wrapped", 1), HUGE_VAL);
  EXPECT_THAT(unbounded().numbers("bare"), ElementsAre(HUGE_VAL));
  EXPECT_THAT(unbounded().numbers("range"), ElementsAre(-HUGE_VAL, 0.5, HUGE_VAL));
  EXPECT_EQ(unbounded().text("note"), R"(a "NaN" \)");
  EXPECT_EQ(unbounded().text("Infinity"), "NaN");
}

TEST(Fields, ASettingThatMustBeFiniteIsRefusedByName) {
  EXPECT_EQ(refusal([] { unbounded().positive("bare"); }).first,
            "config.json: bare is Infinity; it must fit in a float32");
  EXPECT_EQ(refusal([] { unbounded().size("wrapped"); }).first,
            "config.json: wrapped is Infinity; it must be a whole number from 1 to 16777216");
  EXPECT_EQ(refusal([] { unbounded().get<double>("bare"); }).first,
            "config.json: bare is Infinity; it must be a finite number");
  EXPECT_EQ(refusal([] { unbounded().number("none"); }).first,
            "config.json: none is NaN; it must be a number");
  EXPECT_EQ(refusal([] { unbounded().numbers("odd"); }).first,
            "config.json: odd[1] is NaN; it must be a number");
}

TEST(Fields, ARequestHasNoInfinity) {
  EXPECT_THAT(refusal([] { parse_request_body(R"({"top_p": Infinity})"); }).first,
              testing::HasSubstr("no NaN or Infinity"));
  const Json json = parse_request_body(R"({"top_p": {"__float__": "Infinity"}})");
  EXPECT_EQ(refusal([&] { Fields(json).number("top_p"); }).second, "top_p");
  EXPECT_EQ(refusal([&] { Fields(json).numbers("top_p"); }).second, "top_p");
}

TEST(Fields, AnErrorInARequestCarriesItsField) {
  const Json json =
      parse_json(R"({"calls": [{"id": 1.5, "name": null}, null], "ids": [1, "a"]})", "");
  const Fields body(json);
  const std::vector<Fields> calls = body["calls"].items();
  EXPECT_THAT(refusal([&] { calls[0].get<int>("id"); }),
              Pair("calls[0].id must be a 32-bit integer, but is 1.5", "calls[0].id"));
  EXPECT_THAT(refusal([&] { calls[0]["name"].as_text(); }),
              Pair("calls[0].name is required", "calls[0].name"));
  EXPECT_THAT(refusal([&] { calls[1].has("id"); }),
              Pair("calls[1] must be an object, but is null", "calls[1]"));
  EXPECT_THAT(refusal([&] { body["ids"].as_token_ids(); }),
              Pair(R"(ids holds "a", which is not a token id)", "ids"));
}

}  // namespace
}  // namespace lockstep
