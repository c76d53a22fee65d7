#include "kvcache/event_publisher.h"

#include <endian.h>
#include <fmt/ranges.h>
#include <zmq.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>
#include <vector>

#include "core/fields.h"

namespace lockstep {
namespace {

constexpr const char* kFlag = "--kv-events-config";
constexpr std::array kKeys = {"enable_kv_cache_events", "publisher",    "endpoint",
                              "replay_endpoint",        "buffer_steps", "hwm",
                              "max_queue_size",         "topic",        "data_parallel_rank"};
/// vLLM's name for the device's own pool, on any device.
constexpr const char* kMedium = "GPU";
constexpr uint64_t kEndOfReplay = UINT64_MAX;
/// A peer only ever sends a topic, or a batch's number.
constexpr int64_t kLongestRequest = 4096;
constexpr int kLingerMilliseconds = 500;

/// Each replica has an endpoint of its own.
std::string endpoint_of(const Fields& config, const char* key, const char* fallback, int replica) {
  std::string endpoint = config.text(key, fallback);
  if (endpoint.starts_with("ipc://"))
    return replica > 0 ? fmt::format("{}_dp{}", endpoint, replica) : endpoint;
  const size_t start = endpoint.rfind(':') + 1;
  const char* end = endpoint.data() + endpoint.size();
  int port = 0;
  const bool whole = std::from_chars(endpoint.data() + start, end, port).ptr == end;
  if (!endpoint.starts_with("tcp://") || !whole || port < 1 || port > UINT16_MAX - replica) {
    reject("{}: {} is {}; give tcp://HOST:PORT or ipc://PATH", kFlag, key, config.show(key));
  }
  return fmt::format("{}{}", endpoint.substr(0, start), port + replica);
}

/// vLLM's `KVEventBatch` in MessagePack. A run of blocks that follow each other is one event.
std::string encode(std::span<const CacheEvent> events, int replica) {
  Json list = Json::array();
  const CacheEvent* last = nullptr;
  for (const CacheEvent& event : events) {
    const bool stored = event.kind == CacheEvent::Kind::stored;
    if (!last || last->kind != event.kind || (stored && event.parent_hash != last->hash)) {
      list.push_back({{"type", stored ? "BlockStored" : "BlockRemoved"}, {"medium", kMedium}});
      if (stored) {
        list.back().update(
            {{"parent_block_hash", event.parent_hash != 0 ? Json(event.parent_hash) : Json()},
             {"block_size", event.tokens.size()},
             {"lora_id", nullptr},
             {"lora_name", event.lora_name.empty() ? Json() : Json(event.lora_name)}});
      }
    }
    list.back()["block_hashes"].push_back(event.hash);
    for (const TokenId token : event.tokens) list.back()["token_ids"].push_back(token);
    last = &event;
  }
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::string payload;
  Json::to_msgpack(Json::array({now.count(), std::move(list), replica}), payload);
  return payload;
}

std::string big_endian(uint64_t number) {
  const uint64_t swapped = htobe64(number);
  return {reinterpret_cast<const char*>(&swapped), sizeof(swapped)};
}

class Socket {
 public:
  Socket(void* context, int type, int queued, const std::string& endpoint, bool binds)
      : socket_(zmq_socket(context, type), zmq_close) {
    const auto set = [&](int option, auto value) {
      zmq_setsockopt(socket_.get(), option, &value, sizeof(value));
    };
    set(ZMQ_SNDHWM, queued);
    set(ZMQ_MAXMSGSIZE, kLongestRequest);
    set(ZMQ_LINGER, kLingerMilliseconds);
    set(ZMQ_IPV6, endpoint.starts_with("tcp://[") ? 1 : 0);
    if ((binds ? zmq_bind : zmq_connect)(socket_.get(), endpoint.c_str()) != 0) {
      reject("{}: cannot {} {}: {}; give another endpoint", kFlag,
             binds ? "listen on" : "connect to", endpoint, zmq_strerror(zmq_errno()));
    }
  }

  /// A peer whose queue is full misses the message.
  void send(std::initializer_list<std::string_view> frames) const {
    for (const std::string_view& frame : frames) {
      const int more = &frame + 1 == frames.end() ? 0 : ZMQ_SNDMORE;
      zmq_send(socket_.get(), frame.data(), frame.size(), ZMQ_DONTWAIT | more);
    }
  }

  /// Waits for a message, and gives at most `most` of its frames. Nothing once the context ends.
  std::optional<std::vector<std::string>> receive(size_t most) const {
    std::vector<std::string> frames;
    for (int more = 1; more != 0;) {
      std::array<char, 256> frame{};
      const int size = zmq_recv(socket_.get(), frame.data(), frame.size(), 0);
      if (size < 0 && zmq_errno() == EINTR) continue;
      if (size < 0) return std::nullopt;
      if (frames.size() < most)
        frames.emplace_back(frame.data(), std::min<size_t>(size, frame.size()));
      size_t bytes = sizeof(more);
      zmq_getsockopt(socket_.get(), ZMQ_RCVMORE, &more, &bytes);
    }
    return frames;
  }

 private:
  std::unique_ptr<void, int (*)(void*)> socket_;
};

class EventPublisher {
 public:
  EventPublisher(KvEventsConfig config, Logger log)
      : config_(std::move(config)),
        log_(std::move(log)),
        events_(context_.get(), ZMQ_PUB, config_.hwm, config_.endpoint, config_.binds) {
    if (config_.replay_endpoint.empty()) return;
    // A peer's queue has room for a whole replay and its end, beside the rest of the one before.
    replay_.emplace(context_.get(), ZMQ_ROUTER, 2 * (config_.buffer_steps + 1),
                    config_.replay_endpoint, true);
    thread_ = std::jthread([this] { serve_replays(); });
  }
  ~EventPublisher() { zmq_ctx_shutdown(context_.get()); }
  EventPublisher(const EventPublisher&) = delete;
  EventPublisher& operator=(const EventPublisher&) = delete;

  void publish(std::span<const CacheEvent> events) {
    // If memory runs out, subscribers see a gap in the numbers.
    const uint64_t number = published_++;
    const Batch batch{number,
                      std::make_shared<std::string>(encode(events, config_.data_parallel_rank))};
    if (replay_) {
      const std::scoped_lock lock(mutex_);
      kept_.push_back(batch);
      if (std::ssize(kept_) > config_.buffer_steps) kept_.pop_front();
    }
    events_.send({config_.topic, big_endian(number), *batch.payload});
  }

 private:
  struct Batch {
    uint64_t number = 0;
    std::shared_ptr<const std::string> payload;
  };

  /// A request is the peer's name, an empty frame, and the number of the first batch it wants.
  void serve_replays() {
    try {
      while (const auto request = replay_->receive(4)) {
        uint64_t first = 0;
        if (request->size() != 3 || request->back().size() != sizeof(first)) continue;
        std::memcpy(&first, request->back().data(), sizeof(first));
        const std::string& peer = request->front();
        for (const auto& [number, payload] : kept_from(be64toh(first)))
          replay_->send({peer, "", config_.topic, big_endian(number), *payload});
        replay_->send({peer, "", "", big_endian(kEndOfReplay), ""});
      }
    } catch (const std::exception& error) {
      log_.warn("cache events can no longer be replayed: {}", error.what());
    }
  }

  std::vector<Batch> kept_from(uint64_t first) {
    const std::scoped_lock lock(mutex_);
    return {std::ranges::lower_bound(kept_, first, {}, &Batch::number), kept_.end()};
  }

  static void terminate(void* context) {
    while (zmq_ctx_term(context) != 0 && zmq_errno() == EINTR) {
    }
  }

  const KvEventsConfig config_;
  const Logger log_;
  const std::unique_ptr<void, void (*)(void*)> context_{zmq_ctx_new(), terminate};
  const Socket events_;
  std::optional<Socket> replay_;
  uint64_t published_ = 0;
  std::mutex mutex_;
  std::deque<Batch> kept_;
  std::jthread thread_;
};

}  // namespace

KvEventsConfig KvEventsConfig::parse(std::string_view json) {
  if (json.empty()) return {};
  const Fields given = Fields::parse(json, kFlag);
  for (const std::string& key : given.keys()) {
    if (std::ranges::count(kKeys, key) == 0)
      reject("{} has no key {}; it has {}", kFlag, describe(key), fmt::join(kKeys, ", "));
  }
  const std::string publisher = given.text("publisher", "zmq");
  if (publisher != "zmq" && publisher != "null") given["publisher"].unsupported("zmq and null");
  if (!given.has("enable_kv_cache_events"))
    reject("{} would publish nothing; add \"enable_kv_cache_events\": true", kFlag);
  const int replica = given.has("data_parallel_rank") ? given["data_parallel_rank"].as_count() : 0;
  // Events hold the prompts, so other machines get them only if that is asked for.
  const std::string endpoint = endpoint_of(given, "endpoint", "tcp://127.0.0.1:5557", replica);
  return {.enabled = given.flag("enable_kv_cache_events", false) && publisher == "zmq",
          .endpoint = endpoint,
          .binds = !given.has("endpoint") || endpoint.starts_with("ipc://") ||
                   endpoint.find('*') != endpoint.npos || endpoint.find("::") != endpoint.npos,
          .replay_endpoint = given.text("replay_endpoint").empty()
                                 ? ""
                                 : endpoint_of(given, "replay_endpoint", "", replica),
          .buffer_steps = given.size("buffer_steps", 10'000),
          .hwm = given.has("hwm") ? given["hwm"].as_count() : 100'000,
          .topic = given.text("topic"),
          .data_parallel_rank = replica};
}

CacheEventSink publish_cache_events(const KvEventsConfig& config, const Logger& log) {
  auto publisher = std::make_shared<EventPublisher>(config, log);
  log.info("publishing cache events {} {}", config.binds ? "on" : "to", config.endpoint);
  return std::bind_front(&EventPublisher::publish, std::move(publisher));
}

}  // namespace lockstep
