#pragma once

// How ranks compare notes while they start. All ranks make each call, on their host communicator.

#include <lockstep/error.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/transport/communicator.h"

namespace lockstep {

/// An error that every rank throws, so that none is left waiting.
class AgreedError : public Error {
 public:
  using Error::Error;
};

/// Replaces `text` with rank 0's.
void broadcast_text(Communicator& host, std::string& text);

/// Every rank's value, on every rank.
std::vector<uint64_t> all_gather(Communicator& host, uint64_t value);
std::vector<std::string> all_gather(Communicator& host, std::string_view text);

/// Runs `work`, which makes no collective call. If it throws on any rank, all throw the same error,
/// which names the rank unless all failed alike. So no rank waits for one that has given up.
void together(Communicator& host, const std::function<void()>& work);

/// Throws, naming the rank and both values, unless all ranks pass the same value.
void require_same(Communicator& host, std::string_view what, std::string_view value);

}  // namespace lockstep
