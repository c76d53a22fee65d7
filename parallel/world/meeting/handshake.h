#pragma once

// Both ends of a connection prove that they know the job's token, which is never sent.
//
//   listener: a greeting, and its challenge
//   caller:   its challenge, its claim, and HMAC(token, "call" + all of that)
//   listener: HMAC(token, "admit" + the same), or zeros if the caller's was wrong

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "parallel/transport/socket.h"
#include "parallel/world/meeting/deadline.h"

namespace lockstep {

struct Key {
  std::string token;
  std::string
      listener;  ///< Tells listeners apart, so that a proof for one is of no use at another.
};

/// Who a caller says that it is.
struct Claim {
  int32_t rank = 0;
  int32_t size = 0;
  int32_t port = 0;  ///< Where it listens itself.
};

struct Guest {
  Socket socket;
  Claim claim;
};

/// Bytes that nobody can foresee.
std::string make_nonce();

/// A listener that lets in only those who have the key. No other can hold it up.
class Door {
 public:
  Door(Socket listener, Key key) : listener_(std::move(listener)), key_(std::move(key)) {}

  /// After one of these, `admit` has work to do.
  std::vector<pollfd> events() const;
  /// Those who have proved the key since the last call. It does not wait.
  std::vector<Guest> admit();
  /// The address of the last caller with another key, if there was one.
  const std::string& refused() const { return refused_; }

 private:
  struct Caller {
    Socket socket;
    std::string challenge;
    std::string answer;
  };

  void greet_callers();
  void judge(Caller& caller, std::vector<Guest>& admitted);

  Socket listener_;
  Key key_;
  std::deque<Caller> callers_;
  std::string refused_;
};

/// One try at a door. If it may be worth another, the socket is false and `obstacle` says why.
/// Throws if the door has another key.
Socket call(const Endpoint& door, const Key& key, Claim claim, const Deadline& deadline,
            std::string& obstacle);

}  // namespace lockstep
