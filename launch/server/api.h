#pragma once

#include <lockstep/engine.h>

#include <atomic>
#include <cstdint>
#include <string>

#include "core/logger.h"
#include "launch/dialects/response_store.h"
#include "launch/openai/model.h"
#include "launch/openai/reply_budget.h"
#include "launch/server/access.h"
#include "launch/server/http.h"

namespace lockstep {

class KvTransfer;
struct KvTransferConfig;

struct ApiOptions {
  std::string model;  ///< The folder or hub name.
  ChatParsers parsers;
  Access access;
  uint64_t max_total_reply_bytes = 0;
  uint64_t max_stored_response_bytes = 0;
  Logger log;
  std::shared_ptr<const KvTransferConfig> kv_transfer;
};

/// A model's name follows it.
inline constexpr std::string_view kOneModel = "/v1/models/";
/// And a response's id this.
inline constexpr std::string_view kOneResponse = "/v1/responses/";

/// The routes that a server and a front both have, and who may use them when.
class GuardedService : public HttpService {
 public:
  std::optional<HttpReply> screen(const HttpRequest& request) override;
  std::string common_headers(const HttpRequest& request) const final;

 protected:
  GuardedService(Access access, Logger log) : access_(std::move(access)), log_(std::move(log)) {}

  /// Throws a 503 if no new work is wanted.
  virtual void check_accepting() const = 0;
  /// Of a request that has passed `screen`. Nothing for a probe.
  std::optional<size_t> key_of(const HttpRequest& request) const;
  void log_reply(const HttpRequest& request, const HttpReply& reply) const;

 private:
  void admit(const HttpRequest& request) const;

  const Access access_;
  const Logger log_;
};

/// What `lockstep serve` answers.
class Api final : public GuardedService {
 public:
  explicit Api(ApiOptions options);

  /// Until this, the model counts as loading. The engine must outlive every exchange.
  void attach(Engine& engine);
  /// Fails `/health` and refuses new work. What has passed `screen` is still served.
  void drain() { draining_ = true; }

  std::unique_ptr<Exchange> open(HttpRequest request, std::function<void()> wake) override;

 private:
  void check_accepting() const override;
  dialects::Shelf shelf_of(const HttpRequest& request) const;
  /// Whether the query names an instance, which is then cut off. Throws if that is another.
  bool take_instance(HttpRequest& request) const;
  HttpReply administer(HttpRequest request) const;
  HttpReply health() const;
  HttpReply answer(const HttpRequest& request) const;
  /// These throw while the model is loading.
  Engine& engine() const;
  const openai::Model& model() const;

  const ApiOptions options_;
  openai::ByteBudget replies_;
  mutable dialects::ResponseStore responses_;
  const int64_t started_;
  const std::string instance_;            ///< Tells this process from one that takes its address.
  openai::Model model_;                   ///< Set before `engine_` is.
  std::shared_ptr<KvTransfer> transfer_;  ///< Likewise, if the options have one.
  std::atomic<Engine*> engine_ = nullptr;
  std::atomic<bool> draining_ = false;
  std::atomic<int> load_ = 0;  ///< The open requests for an answer.
};

}  // namespace lockstep
