#include "launch/server/exchanges.h"

#include <chrono>
#include <nlohmann/json.hpp>

#include "launch/server/kv_transfer.h"
#include "launch/server/relay.h"
#include "launch/server/relay_wire.h"
#include "monitoring/dashboard.h"

namespace lockstep {
namespace {

class SimpleExchange final : public Exchange {
 public:
  SimpleExchange(Pace pace, std::function<HttpReply()> make)
      : pace_(pace), make_(std::move(make)) {}

  Pace pace() const override { return pace_; }

  std::optional<HttpReply> advance() override {
    try {
      return make_();
    } catch (const std::exception& error) {
      return http_error(error);
    }
  }

 private:
  Pace pace_;
  std::function<HttpReply()> make_;
};

class CallExchange final : public Exchange {
 public:
  CallExchange(Engine& engine, const openai::Model& model, HttpRequest request,
               openai::CallOptions options, const Logger& log, KvTransfer* transfer)
      : engine_(engine),
        model_(model),
        log_(log),
        transfer_(transfer),
        key_(options.key),
        request_(std::move(request)),
        options_(std::move(options)) {}

  ~CallExchange() override {
    const std::chrono::duration<double> elapsed = Clock::now() - arrival_;
    log_.info("request {}: {} {} in {:.3f} s{}", request_.id, request_.path, outcome_,
              elapsed.count(), describe_usage(call_ ? call_->usage() : openai::Usage()));
  }

  bool ready() const override { return !submitted_ || call_->ready(); }

  Pace pace() const override {
    if (!submitted_) return call_ ? Pace::waits : pace_for(request_.body.size());
    return call_->streams() && !call_->carries_prompt() ? Pace::quick
                                                        : pace_for(call_->reply_bytes());
  }

  std::optional<HttpReply> advance() override {
    if (!submitted_) return start();
    if (call_->streams()) {
      std::string events = call_->next_events();
      const std::optional<openai::Reply>& end = call_->stream_end();
      if (end) note_outcome(end->status, end->reason);
      return HttpReply{.body = std::move(events), .more = !end};
    }
    openai::Reply reply = call_->reply();
    if (transfer_params_.do_remote_decode && reply.status == 200) {
      transfer_->offer(call_->lookups(), request_, key_, reply.body);
    }
    note_outcome(reply.status, reply.reason);
    return http_reply(std::move(reply));
  }

 private:
  using Clock = std::chrono::steady_clock;

  void note_outcome(int status, const std::string& reason) {
    outcome_ = fmt::format("{}{}{}", status, reason.empty() ? "" : " ", reason);
  }

  std::optional<HttpReply> start() {
    try {
      if (!call_) {
        // Here, since an order may be far larger than the body in it.
        const bool relayed = request_.path == relay::kPath;
        if (relayed) relay::accept_order(request_, options_);
        options_.tells_abort = request_.path.ends_with("/completions");
        body_ = parse_request_body(std::exchange(request_.body, {}));
        if (!relayed) {
          transfer_params_ =
              take_kv_transfer_params(body_, transfer_ ? &transfer_->config() : nullptr);
        }
        call_.emplace(engine_, model_, body_, std::move(options_));
        if (call_->constrained() || transfer_params_.do_remote_prefill) return std::nullopt;
      }
      if (transfer_params_.do_remote_prefill) {
        transfer_->fetch(transfer_params_, call_->lookups(), request_, key_);
      }
      call_->submit();
    } catch (const std::exception& error) {
      call_.reset();
      body_ = nullptr;  // Here, since freeing a large one would hold up the sockets.
      HttpReply reply = http_error(error, request_.path);
      if (!request_.client_gone.stop_requested()) note_outcome(reply.status, reply.reason);
      return reply;
    }
    submitted_ = true;
    body_ = nullptr;
    if (!call_->streams()) return std::nullopt;
    return event_stream_head();
  }

  Engine& engine_;
  const openai::Model& model_;
  const Logger& log_;
  KvTransfer* const transfer_;
  const std::optional<size_t> key_;
  KvTransferParams transfer_params_;
  HttpRequest request_;
  openai::CallOptions options_;
  const Clock::time_point arrival_ = Clock::now();
  Json body_;
  std::optional<openai::Call> call_;
  bool submitted_ = false;
  std::string outcome_ = "cancelled";  ///< Until the reply is complete.
};

}  // namespace

std::unique_ptr<Exchange> simple_exchange(Pace pace, std::function<HttpReply()> make) {
  return std::make_unique<SimpleExchange>(pace, std::move(make));
}

std::unique_ptr<Exchange> call_exchange(Engine& engine, const openai::Model& model,
                                        HttpRequest request, openai::CallOptions options,
                                        const Logger& log, KvTransfer* transfer) {
  return std::make_unique<CallExchange>(engine, model, std::move(request), std::move(options), log,
                                        transfer);
}

HttpReply metrics_reply(const Engine& engine) {
  return {.content_type = kMetricsType, .body = engine.metrics()};
}

HttpReply dashboard_reply() {
  return {.content_type = "text/html; charset=utf-8", .body = std::string(dashboard_page())};
}

}  // namespace lockstep
