#pragma once

#include <lockstep/engine.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "core/logger.h"
#include "launch/openai/model.h"
#include "launch/server/http.h"

namespace lockstep {

struct ApiOptions {
  std::string model;  ///< The folder or hub name.
  ChatParsers parsers;
  std::vector<std::string> api_keys;
  Logger log;
};

/// The routes of `lockstep serve`, and who may use them when.
class Api final : public HttpService {
 public:
  explicit Api(ApiOptions options);

  /// Until this, the model counts as loading. The engine must outlive every exchange.
  void attach(Engine& engine);
  /// Fails `/health` and refuses new work. What has passed `screen` is still served.
  void drain() { draining_ = true; }

  std::optional<HttpReply> screen(const HttpRequest& request) override;
  std::unique_ptr<Exchange> open(HttpRequest request, std::function<void()> wake) override;

 private:
  void admit(const HttpRequest& request) const;
  void check_key(std::string_view authorization) const;
  void check_accepting() const;
  HttpReply health() const;
  HttpReply answer(const HttpRequest& request) const;
  /// These throw while the model is loading.
  Engine& engine() const;
  const openai::Model& model() const;

  const ApiOptions options_;
  const int64_t started_;
  openai::Model model_;  ///< Set before `engine_` is.
  std::atomic<Engine*> engine_ = nullptr;
  std::atomic<bool> draining_ = false;
};

}  // namespace lockstep
