#include "parallel/transport/agreement.h"

#include <algorithm>

#include "core/fail.h"

namespace lockstep {

void broadcast_text(Communicator& host, std::string& text) {
  uint64_t size = text.size();
  host.broadcast(&size, sizeof(size));
  text.resize(size);
  host.broadcast(text.data(), size);
}

std::vector<uint64_t> all_gather(Communicator& host, uint64_t value) {
  std::vector<uint64_t> values(host.size());
  host.gather(&value, values.data(), sizeof(value));
  host.broadcast(values.data(), values.size() * sizeof(value));
  return values;
}

std::vector<std::string> all_gather(Communicator& host, std::string_view text) {
  const std::vector<uint64_t> sizes = all_gather(host, text.size());
  const size_t width = std::ranges::max(sizes);
  std::string padded(text);
  padded.resize(width);
  std::string joined(width * sizes.size(), '\0');
  host.gather(padded.data(), joined.data(), width);
  host.broadcast(joined.data(), joined.size());
  std::vector<std::string> texts;
  texts.reserve(sizes.size());
  for (const uint64_t size : sizes) texts.push_back(joined.substr(texts.size() * width, size));
  return texts;
}

void together(Communicator& host, const std::function<void()>& work) {
  // Empty, or the error's code in one character and then its message.
  std::string outcome;
  try {
    work();
  } catch (const Error& error) {
    outcome = static_cast<char>(error.code()) + std::string(error.what());
  } catch (const std::exception& error) {
    outcome = static_cast<char>(ErrorCode::failed) + std::string(error.what());
  } catch (...) {
    outcome = static_cast<char>(ErrorCode::failed) + std::string("a callback threw");
  }
  const std::vector<std::string> outcomes = all_gather(host, outcome);
  const auto first = std::ranges::find_if_not(outcomes, &std::string::empty);
  if (first == outcomes.end()) return;
  const bool alike = std::ranges::count(outcomes, *first) == host.size();
  const std::string who = alike ? "" : fmt::format("rank {}: ", first - outcomes.begin());
  throw AgreedError(static_cast<ErrorCode>(first->front()), who + first->substr(1));
}

void require_same(Communicator& host, std::string_view what, std::string_view value) {
  const std::vector<std::string> values = all_gather(host, value);
  for (int rank = 1; rank < host.size(); ++rank) {
    if (values[rank] == values[0]) continue;
    throw AgreedError(
        ErrorCode::invalid_argument,
        fmt::format("rank {} has a different {} ({}) from rank 0 ({}); give every rank the same",
                    rank, what, values[rank], values[0]));
  }
}

}  // namespace lockstep
