#include "core/checkpoint/download.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <span>
#include <thread>
#include <utility>

#include "core/descriptor.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

/// How long a partial file may stay unchanged before it is taken from its owner.
constexpr std::chrono::seconds kPatience(15);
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
        std::error_code error;
        fs::rename(mine_, file_.blob, error);
        if (error && still_mine()) throw fs::filesystem_error("cannot rename", mine_, error);
        continue;
      }
      fs::remove(mine_);
      if (++corrupt == 2) {
        fail("{} arrived corrupt twice: its checksum is not {}; check the mirror or proxy",
             file_.name, etag_);
      }
      file_.log.warn("{} arrived corrupt; downloading it again", file_.name);
    }
    if (reported_) report(file_.size);
  }

 private:
  bool finished() const {
    std::error_code absent;
    return fs::file_size(file_.blob, absent) == file_.size && !absent;
  }

  bool still_mine() const { return ::access(mine_.c_str(), F_OK) == 0; }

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

  std::optional<Partial> largest_partial() const {
    std::optional<Partial> largest;
    for (const fs::directory_entry& entry : fs::directory_iterator(file_.blob.parent_path())) {
      if (!entry.path().filename().string().starts_with(prefix_)) continue;
      std::error_code gone;
      Partial partial{entry.path(), entry.file_size(gone)};
      if (!gone) partial.changed = entry.last_write_time(gone);
      if (!gone && (!largest || partial.size > largest->size)) largest = std::move(partial);
    }
    return largest;
  }

  bool looks_abandoned(const Partial& partial) const {
    if (fs::file_time_type::clock::now() - partial.changed > kPatience) return true;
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
      if (!partial) return true;
      if (partial != std::exchange(last, partial)) unchanged_since = Clock::now();
      // Looks deceive across skewed clocks and containers. Trusting them only once keeps two jobs
      // from taking a file back and forth.
      if (partial->path == ownerless_ || Clock::now() - unchanged_since > kPatience ||
          (!took_over_ && looks_abandoned(*partial))) {
        if (::rename(partial->path.c_str(), mine_.c_str()) == 0) return took_over_ = true;
        if (errno != ENOENT) return true;  // Another user's: start our own.
      }
      if (partial->size < file_.size) report(partial->size);
      std::this_thread::sleep_for(kWatchInterval);
    }
  }

  /// Fills the partial file, or returns false if another job has taken it.
  bool receive(const Descriptor& partial) {
    bool too_long = false;
    const BodySink sink = [&](uint64_t offset, std::string_view bytes) {
      too_long = offset + bytes.size() > file_.size;
      if (too_long || !still_mine()) return false;
      partial.seek(offset);
      partial.write(bytes);
      if (offset + bytes.size() < file_.size) report(offset + bytes.size());
      return true;
    };
    for (uint64_t had = partial.size(); had < file_.size; had = partial.size()) {
      report(had);
      HubReply reply = client_.get(file_.url, had, file_.size, sink);
      if (!still_mine()) return false;
      if (too_long) {
        fs::remove(mine_);  // It is some other file, which nobody should resume.
        fail("{} is longer than the {} bytes announced; check the mirror or proxy", file_.url,
             file_.size);
      }
      if (partial.size() == file_.size) break;
      if (partial.size() > had) backoff_.reset();
      if (reply.ok()) reply = {.failure = "the transfer ended early", .transient = true};
      if (!backoff_.wait(reply, file_.name)) {
        fail("cannot download {}: {}; run again to resume", file_.url, reply.failure);
      }
    }
    return true;
  }

  /// A large file's ETag is its SHA-256, and a small one's is its Git object id. A mirror may use
  /// any other, and then only the size can be checked.
  bool is_intact(const Descriptor& partial) const {
    if (partial.size() != file_.size) return false;
    const bool git_object = is_hex(etag_, 40);
    if (!git_object && !is_hex(etag_, 64)) return true;

    const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(),
                                                                  EVP_MD_CTX_free);
    if (!hash || !EVP_DigestInit(hash.get(), git_object ? EVP_sha1() : EVP_sha256())) {
      fail("OpenSSL cannot compute the checksum of {}", file_.name);
    }
    std::string chunk = git_object ? fmt::format("blob {}{}", file_.size, '\0') : "";
    partial.seek(0);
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
