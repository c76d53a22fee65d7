#pragma once

// What a front and its replicas say to each other. The front posts an `Order` to `kPath`, and the
// reply is a run of frames. Each has bytes for the client, and what the replica must be told to go
// on from there: a piece of the journal, which the front keeps. It reads only the text that
// starts a journal, which is the identity of the replica that wrote it.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launch/dialects/response_store.h"
#include "launch/openai/reply.h"

namespace lockstep::relay {

/// A change to the format takes a new number. A GET is `/health`, but a 200 has the replica's
/// identity: a request can move between replicas where that is equal. A second line has its
/// instance, which is new whenever it starts.
inline constexpr std::string_view kPath = "/relay/1";
/// With an instance, this ends the query of an order or an admin request that is only for that one.
/// The latter's reply then starts with a line for `admin::Outcome::version`.
inline constexpr std::string_view kInstance = "relay_instance=";
inline constexpr size_t kMaxJournalBytes = size_t{256} << 20;
inline constexpr size_t kMaxRecalledBytes = size_t{64} << 20;

[[noreturn]] inline void refuse_message() {
  throw openai::Refusal(400, "invalid_relay",
                        "the message is not one that a front and a replica exchange; send "
                        "requests to a route under /v1");
}

/// Numbers take 7 bits to a byte, and a text has its length before it.
struct Packer {
  std::string bytes;

  Packer& number(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
    return *this;
  }
  Packer& text(std::string_view value) {
    number(value.size()).bytes += value;
    return *this;
  }
  Packer& response(const dialects::StoredResponse& value) {
    return text(value.id).text(value.history).text(value.body);
  }
};

/// Throws a 400 for bytes that no `Packer` wrote.
struct Unpacker {
  std::string_view rest;

  /// Nothing if the bytes end first.
  std::optional<uint64_t> number_if_whole() {
    uint64_t value = 0;
    for (int shift = 0; !rest.empty(); shift += 7) {
      if (shift > 63) refuse_message();
      const auto byte = static_cast<unsigned char>(rest.front());
      rest.remove_prefix(1);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    return std::nullopt;
  }
  uint64_t number(uint64_t most = UINT64_MAX) {
    const std::optional<uint64_t> value = number_if_whole();
    if (!value || *value > most) refuse_message();
    return *value;
  }
  std::string_view text() {
    const uint64_t size = number();
    if (size > rest.size()) refuse_message();
    const std::string_view value = rest.substr(0, size);
    rest.remove_prefix(size);
    return value;
  }
  dialects::StoredResponse response() {
    return {std::string(text()), std::string(text()), std::string(text())};
  }
};

/// A client's request. The journal so far follows it.
struct Order {
  std::string_view path;
  std::optional<size_t> key;  ///< Stands for the API key that it came with.
  /// Without a seed of its own, its prompts get those of an engine with this `--seed`, from this
  /// place in their sequence.
  uint64_t seed = 0;
  uint64_t seeds_given = 0;
  /// What it refers to in the front's store.
  std::vector<std::shared_ptr<const dialects::StoredResponse>> recalled;
  std::string_view body;

  std::string pack() const {
    Packer out;
    out.text(path).number(key ? *key + 1 : 0).number(seed).number(seeds_given);
    out.number(recalled.size());
    for (const auto& response : recalled) out.response(*response);
    return std::move(out.text(body).bytes);
  }
};

/// Each frame is a text that starts with one of these.
enum Frame : uint8_t {
  kProgress,  ///< Two texts: more of the journal, and events.
  kEnd,       ///< The last events or the whole reply, words for the log, and any response to store.
  kFailure,   ///< A status, and an error's body.
};

}  // namespace lockstep::relay
