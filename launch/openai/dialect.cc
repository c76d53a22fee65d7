#include "launch/openai/dialect.h"

#include <fmt/core.h>

#include <random>
#include <utility>

#include "launch/openai/reply_writer.h"

namespace lockstep::openai {
namespace {

class RouteReader final : public Reader {
 public:
  RouteReader(Route route, Fields body) : route_(route), body_(std::move(body)) {}

  ParsedRequest parse(const Model& model) override { return parse_request(model, route_, body_); }

  std::unique_ptr<Writer> writer(const Model& model, const ParsedRequest& request,
                                 const std::string& request_id) override {
    return std::make_unique<ReplyWriter>(model, request, request_id);
  }

  [[noreturn]] void blame(const Error& error) const override {
    throw_as_sent(error, route_, body_);
  }

 private:
  Route route_;
  Fields body_;
};

}  // namespace

std::string new_request_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

Dialect dialect_of(Route route) {
  return {
      .reader = [route](const Fields& body) { return std::make_unique<RouteReader>(route, body); }};
}

}  // namespace lockstep::openai
