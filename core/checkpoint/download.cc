#include "core/checkpoint/download.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <random>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "core/descriptor.h"
#include "core/model_file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

/// How long a partial file may stay unchanged before it is taken from its owner.
constexpr std::chrono::seconds kStallTimeout(15);
constexpr std::chrono::milliseconds kWatchInterval(100);

std::string host_name() {
  char name[65] = {};
  ::gethostname(name, sizeof(name) - 1);
  return name;
}

class Downloader {
 public:
  Downloader(HubClient& client, const Download& file)
      : client_(client),
        file_(file),
        etag_(file.blob.filename()),
        prefix_(etag_ + ".lockstep."),
        host_prefix_(fmt::format("{}{}@", prefix_, host_name())),
        mine_(file.blob.parent_path() /
              fmt::format("{}{}.{}.incomplete", host_prefix_, ::getpid(), unique_name())),
        backoff_(file.log) {}

  /// Leaves unfinished work for the next job to take at once.
  ~Downloader() {
    std::error_code none_left;
    fs::rename(mine_, ownerless_, none_left);
  }

  void run() {
    fs::create_directories(file_.blob.parent_path());
    for (int corrupt = 0; take_turn();) {
      const Descriptor partial(mine_, O_RDWR | O_CREAT);
      if (!receive(partial)) continue;
      partial.sync();
      if (is_intact(partial)) {
        publish();
        continue;
      }
      fs::remove(mine_);
      if (++corrupt == 2) {
        fail("{} arrived corrupt twice: {}; check the mirror or proxy", file_.name,
             is_checksum(etag_) ? "its checksum is not " + etag_ : "it is a web page");
      }
      file_.log.warn("{} arrived corrupt; downloading it again", file_.name);
    }
    for (const Partial& left : partials()) {
      const bool unwanted = left.path == mine_ || left.path == ownerless_ || looks_abandoned(left);
      if (unwanted) ::unlink(left.path.c_str());
    }
    if (reported_) report(file_.size);
  }

 private:
  bool finished() const {
    std::error_code absent;
    return fs::file_size(file_.blob, absent) == file_.size && !absent;
  }

  bool still_mine() const { return ::access(mine_.c_str(), F_OK) == 0; }
  bool still_needed() const { return still_mine() && !finished(); }

  void publish() const {
    if (::link(mine_.c_str(), file_.blob.c_str()) == 0 || finished()) return;
    // The file system has no hard links, or the blob is damaged.
    std::error_code error;
    fs::rename(mine_, file_.blob, error);
    if (error && still_mine()) throw fs::filesystem_error("cannot rename", mine_, error);
  }

  void report(uint64_t done) {
    if (file_.progress && reported_ != done) file_.progress(file_.name, done, file_.size);
    reported_ = done;
  }

  struct Partial {
    fs::path path;
    uint64_t size = 0;
    fs::file_time_type changed;
    bool operator==(const Partial&) const = default;
  };

  std::vector<Partial> partials() const {
    std::vector<Partial> found;
    for (const fs::directory_entry& entry : fs::directory_iterator(file_.blob.parent_path())) {
      if (!entry.path().filename().string().starts_with(prefix_)) continue;
      std::error_code gone;
      Partial partial{entry.path(), entry.file_size(gone)};
      if (!gone) partial.changed = entry.last_write_time(gone);
      if (!gone) found.push_back(std::move(partial));
    }
    return found;
  }

  std::optional<Partial> largest_partial() const {
    const std::vector<Partial> all = partials();
    if (all.empty()) return std::nullopt;
    return std::ranges::max(all, {}, &Partial::size);
  }

  /// Of jobs that start a partial file together, at least one sees another's and withdraws.
  bool start_alone() const {
    {
      const Descriptor empty(mine_, O_WRONLY | O_CREAT);
    }
    if (std::ranges::all_of(partials(), [&](const Partial& p) { return p.path == mine_; })) {
      return true;
    }
    fs::remove(mine_);
    std::this_thread::sleep_for(kWatchInterval * (std::random_device()() % 100) / 100);
    return false;
  }

  bool looks_abandoned(const Partial& partial) const {
    if (fs::file_time_type::clock::now() - partial.changed > kStallTimeout) return true;
    const std::string name = partial.path.filename();
    if (!name.starts_with(host_prefix_)) return false;
    const auto owner = static_cast<pid_t>(std::strtol(&name[host_prefix_.size()], nullptr, 10));
    return owner > 0 && ::kill(owner, 0) != 0 && errno == ESRCH;
  }

  /// Waits until it falls to us to download, or returns false once the blob is there.
  bool take_turn() {
    std::optional<Partial> last;
    Clock::time_point unchanged_since;
    while (true) {
      // In this order, a partial file that becomes the blob meanwhile is seen as one of the two.
      const std::optional<Partial> partial = largest_partial();
      if (finished()) return false;
      if (!partial) {
        if (start_alone()) return !finished();
        continue;
      }
      if (partial != std::exchange(last, partial)) unchanged_since = Clock::now();
      // Looks deceive across skewed clocks and containers. Trusting them only once keeps two jobs
      // from taking a file back and forth.
      if (partial->path == ownerless_ || Clock::now() - unchanged_since > kStallTimeout ||
          (!took_over_ && looks_abandoned(*partial))) {
        if (::rename(partial->path.c_str(), mine_.c_str()) == 0) return took_over_ = true;
        if (errno != ENOENT) return true;  // Another user's: start our own.
      }
      if (partial->size < file_.size) report(partial->size);
      std::this_thread::sleep_for(kWatchInterval);
    }
  }

  /// Fills the partial file, or returns false if it is no longer ours or no longer needed.
  bool receive(const Descriptor& partial) {
    for (uint64_t had = partial.size(); had < file_.size; had = partial.size()) {
      report(had);
      bool web_page = false;
      bool too_long = false;
      uint64_t end = 0;  // Of what this reply has written.
      const BodySink sink = [&](uint64_t offset, std::string_view bytes) {
        web_page = offset == 0 && is_web_page(bytes);
        too_long = !web_page && offset + bytes.size() > file_.size;
        if (web_page || too_long || !still_needed()) return false;
        partial.seek(offset);
        partial.write(bytes);
        end = offset + bytes.size();
        if (end < file_.size) report(end);
        return true;
      };
      HubReply reply = client_.get(file_.url, had, file_.size, sink);
      if (!still_needed()) return false;
      if (too_long) {
        fs::remove(mine_);  // It is some other file, which nobody should resume.
        fail("{} is longer than the {} bytes announced; check the mirror or proxy", file_.url,
             file_.size);
      }
      if (partial.size() == file_.size) break;
      // A reply that gave no length, and is complete, was some other text.
      const bool spoilt = reply.status == 200 && end > 0;
      if (spoilt) fs::remove(mine_);
      if (!spoilt && partial.size() > had) backoff_.reset();
      if (reply.ok()) reply = {.failure = "the transfer ended early", .transient = true};
      if (web_page) reply.failure = "the reply is a web page, such as a proxy sends";
      if (!backoff_.wait(reply, file_.name)) {
        fail("cannot download {}: {}; run again to resume", file_.url, reply.failure);
      }
      if (spoilt) return false;
    }
    return true;
  }

  bool is_intact(const Descriptor& partial) const {
    if (partial.size() != file_.size) return false;
    partial.seek(0);
    if (!is_checksum(etag_)) {
      std::string start;
      partial.read(start, 4096);
      return !is_web_page(start);
    }

    const bool git_object = is_hex(etag_, 40);
    const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(),
                                                                  EVP_MD_CTX_free);
    if (!hash || !EVP_DigestInit(hash.get(), git_object ? EVP_sha1() : EVP_sha256())) {
      fail("OpenSSL cannot compute the checksum of {}", file_.name);
    }
    std::string chunk = git_object ? fmt::format("blob {}{}", file_.size, '\0') : "";
    do {
      EVP_DigestUpdate(hash.get(), chunk.data(), chunk.size());
      ::futimens(partial.get(), nullptr);  // A sign of life for those who wait.
      chunk.clear();
    } while (partial.read(chunk, 4 << 20) > 0);

    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned int length = 0;
    EVP_DigestFinal(hash.get(), digest, &length);
    return fmt::format("{:02x}", fmt::join(std::span(digest, length), "")) == etag_;
  }

  HubClient& client_;
  const Download& file_;
  const std::string etag_;
  const std::string prefix_;       // Of every partial file of this blob.
  const std::string host_prefix_;  // Of this machine's. The owner's process id follows.
  const fs::path mine_;
  const fs::path ownerless_ = mine_.parent_path() / (prefix_ + "incomplete");
  Backoff backoff_;
  bool took_over_ = false;
  std::optional<uint64_t> reported_;
};

}  // namespace

void download(HubClient& client, const Download& file) { Downloader(client, file).run(); }

}  // namespace lockstep
