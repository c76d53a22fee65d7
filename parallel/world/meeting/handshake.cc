#include "parallel/world/meeting/handshake.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <cstring>
#include <system_error>

#include "core/descriptor.h"
#include "core/fail.h"

namespace lockstep {
namespace {

constexpr std::string_view kGreeting = "lockstep-job-1\r\n";
constexpr size_t kNonceBytes = 32;
constexpr size_t kProofBytes = 32;
constexpr size_t kStatementBytes = kNonceBytes + sizeof(Claim);
/// Beyond this many unproved callers, the oldest is dropped. One of the job's calls again.
constexpr size_t kMostCallers = 256;

unsigned char* bytes_of(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

std::string prove(const Key& key, std::string_view role, std::string_view challenge,
                  std::string_view statement) {
  std::string text = fmt::format("{}{}{}{}", role, challenge, statement, key.listener);
  std::string proof(kProofBytes, '\0');
  if (HMAC(EVP_sha256(), key.token.data(), static_cast<int>(key.token.size()), bytes_of(text),
           text.size(), bytes_of(proof), nullptr) == nullptr) {
    fail("OpenSSL cannot compute an HMAC with the job's token; try a longer one");
  }
  return proof;
}

bool same_proof(const std::string& given, const std::string& expected) {
  return CRYPTO_memcmp(given.data(), expected.data(), kProofBytes) == 0;
}

/// A new connection's buffer has room for all of a handshake.
bool send_at_once(const Socket& socket, std::string_view bytes) {
  return socket.write_some(bytes) && bytes.empty();
}

/// Gives the door's challenge, or else says what is in the way.
bool hear_greeting(const Socket& socket, const Deadline& deadline, std::string& text) {
  int error = !socket ? errno : deadline.await(socket, POLLOUT) ? socket.error() : ETIMEDOUT;
  // A caller can be given the very port that it calls, if nobody listens there.
  if (error == 0 && socket.local() == socket.remote()) error = ECONNREFUSED;
  if (error != 0) {
    text = std::generic_category().message(error);
    return false;
  }
  const bool greets = deadline.read(socket, text, kGreeting.size()) && text == kGreeting;
  if (greets && deadline.read(socket, text, kNonceBytes)) return true;
  text = "what listens there does not answer as a job of this version of Lockstep does";
  return false;
}

}  // namespace

std::string make_nonce() {
  std::string nonce(kNonceBytes, '\0');
  if (RAND_bytes(bytes_of(nonce), kNonceBytes) != 1) fail("OpenSSL has no random numbers");
  return nonce;
}

std::vector<pollfd> Door::events() const {
  std::vector<pollfd> events{{.fd = listener_.get(), .events = POLLIN}};
  for (const Caller& caller : callers_)
    events.push_back({.fd = caller.socket.get(), .events = POLLIN});
  return events;
}

std::vector<Guest> Door::admit() {
  std::vector<Guest> admitted;
  for (Caller& caller : callers_) judge(caller, admitted);
  std::erase_if(callers_, [](const Caller& caller) { return !caller.socket; });
  greet_callers();
  return admitted;
}

void Door::greet_callers() {
  // A few at a time, so that each is heard before a flood pushes it out.
  for (size_t count = 0; count < kMostCallers / 8; ++count) {
    Caller caller{.socket = listener_.accept()};
    const bool full = caller.socket ? callers_.size() == kMostCallers : errno == EMFILE;
    if (full && callers_.empty()) fail("too many files are open to meet the job; raise ulimit -n");
    if (full) callers_.pop_front();
    if (!caller.socket) return;
    caller.challenge = make_nonce();
    if (send_at_once(caller.socket, std::string(kGreeting) + caller.challenge))
      callers_.push_back(std::move(caller));
  }
}

void Door::judge(Caller& caller, std::vector<Guest>& admitted) {
  constexpr size_t kAnswerBytes = kStatementBytes + kProofBytes;
  if (!caller.socket.read_up_to(caller.answer, kAnswerBytes)) caller.socket = {};
  if (caller.answer.size() < kAnswerBytes) return;
  Guest guest{.socket = std::move(caller.socket)};
  const std::string statement = caller.answer.substr(0, kStatementBytes);
  if (!same_proof(caller.answer.substr(kStatementBytes),
                  prove(key_, "call", caller.challenge, statement))) {
    refused_ = guest.socket.remote().address;
    send_at_once(guest.socket, std::string(kProofBytes, '\0'));
    return;
  }
  std::memcpy(static_cast<void*>(&guest.claim), &statement[kNonceBytes], sizeof(Claim));
  if (send_at_once(guest.socket, prove(key_, "admit", caller.challenge, statement)))
    admitted.push_back(std::move(guest));
}

Socket call(const Endpoint& door, const Key& key, Claim claim, const Deadline& deadline,
            std::string& obstacle) {
  constexpr double kSecondsToGreet = 10;
  Socket socket = Socket::begin_connecting(door);
  std::string challenge;
  if (!hear_greeting(socket, deadline.within(kSecondsToGreet), challenge)) {
    obstacle = challenge;
    return {};
  }
  const std::string statement =
      make_nonce().append(reinterpret_cast<const char*>(&claim), sizeof(claim));
  std::string proof;
  if (!send_at_once(socket, statement + prove(key, "call", challenge, statement)) ||
      !deadline.read(socket, proof, kProofBytes)) {
    obstacle = "it did not finish the handshake";
    return {};
  }
  if (!same_proof(proof, prove(key, "admit", challenge, statement))) {
    reject(
        "the job at {} port {} has another token; give every node the same LOCKSTEP_JOB_TOKEN, or "
        "this job another port",
        door.address, door.port);
  }
  return socket;
}

}  // namespace lockstep
