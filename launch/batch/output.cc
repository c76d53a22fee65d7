#include "launch/batch/output.h"

#include <sys/file.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>

#include "core/fail.h"

namespace lockstep::batch {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxLineBytes = size_t{1} << 31;
constexpr int kAppend = O_RDWR | O_CREAT | O_APPEND;

/// Keeps a second job off the file, where the file system has locks. The ranks of a job that was
/// just killed take a moment to go.
void lock(const Descriptor& file) {
  for (int tries = 0; ::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
    if (++tries == 50) {
      reject("another job is writing {}; wait for it, or choose another output file",
             file.path().string());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

bool is_at(const Descriptor& file, const fs::path& path) {
  struct stat opened = {};
  struct stat named = {};
  return ::fstat(file.get(), &opened) == 0 && ::stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

/// The job that held the lock may have replaced or removed the file meanwhile.
std::unique_ptr<Descriptor> open_locked(const fs::path& path) {
  for (int tries = 0; tries < 10; ++tries) {
    auto file = std::make_unique<Descriptor>(path, kAppend);
    lock(*file);
    if (is_at(*file, path)) return file;
  }
  reject("something keeps replacing {}; choose another output file", path.string());
}

[[noreturn]] void not_ours(const fs::path& path, uint64_t line) {
  reject(
      "{} already exists, and its line {} is not a result of `lockstep batch`; "
      "choose another output file, or remove this one",
      path.string(), line);
}

/// Throws unless the line is ours, or what a crash left of one.
Record read_record(const fs::path& path, const Line& line, bool first) {
  Record record = Record::parse(line.text);
  if (record.kind == Record::Kind::newer) {
    reject("{} was written by a newer Lockstep; use that, or choose another output file",
           path.string());
  }
  // After a power cut, any bytes may follow the last whole line. Only a last line can be so short
  // that it does not say whose it is.
  const bool debris = record.kind == Record::Kind::garbage && !first && !line.ended;
  const bool torn = record.kind == Record::Kind::torn && (!line.ended || line.text.size() >= 16);
  if (record.kind != Record::Kind::result && !debris && !torn) not_ours(path, line.number);
  return record;
}

/// An answer, or what may be someone's note and not debris.
bool is_worth_saving(const Record& record, const Line& line) {
  return record.status == 200 ||
         (record.kind == Record::Kind::garbage && line.text[0] != '\0' && line.text[0] != '{');
}

/// Runs `fill`, and removes its file if it throws.
template <typename Fill>
void fill_or_remove(const Descriptor& file, Fill fill) {
  try {
    fill();
  } catch (...) {
    ::unlink(file.path().c_str());
    throw;
  }
}

/// Runs something that writes, and says what to do if it fails.
template <typename Write>
void with_advice(Write write) {
  try {
    write();
  } catch (const std::runtime_error& error) {
    fail("{}; the results so far are safe, so make room and run the same command again",
         error.what());
  }
}

/// A reader that leaves early, as `gzip` does on a full disk, leaves the batch unfinished.
void print_result(std::string_view line) {
  if (std::fwrite(line.data(), line.size(), 1, stdout) == 1 && std::fflush(stdout) == 0) return;
  if (errno != EPIPE) fail("cannot write to stdout: {}", errno_text());
  fail("stdout was closed before the last result; with -o FILE, a batch can resume");
}

/// Waits for the disk, if stdout is a file. A network file system may say only now that it is full.
void sync_stdout() {
  struct stat status = {};
  const bool is_file = ::fstat(STDOUT_FILENO, &status) == 0 && S_ISREG(status.st_mode);
  if (is_file && ::fsync(STDOUT_FILENO) != 0 && errno != EINVAL) {
    fail("cannot write to stdout: {}", errno_text());
  }
}

}  // namespace

BatchOutput::BatchOutput(const fs::path& path, Logger log) : path_(path), log_(std::move(log)) {
  if (path == "-" || path == "/dev/stdout") return;
  std::error_code absent;
  const fs::file_status status = fs::status(path, absent);
  if (fs::is_block_file(status)) reject("{} is a disk; choose an output file", path.string());
  unused_ = !fs::exists(status);
  regular_ = unused_ || fs::is_regular_file(status);
  file_ = regular_ ? open_locked(path) : std::make_unique<Descriptor>(path, O_WRONLY);
  if (regular_) survey();
}

BatchOutput::~BatchOutput() {
  std::error_code ignored;
  // Another job may have filled it before we had the lock.
  if (unused_ && is_at(*file_, path_) && fs::is_empty(path_, ignored)) {
    fs::remove(fs::canonical(path_, ignored), ignored);
  }
}

void BatchOutput::survey() {
  // A first look spares the time and memory for a huge line of a file that is not even JSON.
  std::string start;
  file_->seek(0);
  file_->read(start, 4096);
  const size_t text = start.find_first_not_of(" \t\r\n\xEF\xBB\xBF");
  if (text != std::string::npos && start[text] != '{') {
    not_ours(path_, std::count(start.begin(), start.begin() + text, '\n') + 1);
  }
  LineReader lines(*file_, kMaxLineBytes);
  for (bool first = true; const std::optional<Line> line = lines.next(); first = false) {
    const Record record = read_record(path_, *line, first);
    answers_ += record.status == 200;
    if (record.is_refusal()) refusals_.insert(record.request);
  }
}

void BatchOutput::resume(const Recorder& recorder, const std::set<Digest>& lifted,
                         Unfinished& unfinished) {
  unused_ = false;
  if (!regular_) return;
  // Loading the model took a while, and a lock binds only other jobs.
  if (!is_at(*file_, path_)) file_ = open_locked(path_);

  size_ = file_->size();
  std::vector<Fate> fates;
  std::optional<uint64_t> first_unwanted;
  bool needs_rewrite = false;
  LineReader lines(*file_, kMaxLineBytes);
  while (const std::optional<Line> line = lines.next()) {
    const Record record = read_record(path_, *line, fates.empty());
    const auto request = unfinished.find(record.request);
    const bool is_lifted = record.is_refusal() && lifted.contains(record.request);
    if (request != unfinished.end() && !is_lifted && recorder.stands(record, request->second)) {
      unfinished.erase(request);
      fates.push_back(Fate::keep);
      needs_rewrite |= first_unwanted.has_value();
    } else {
      fates.push_back(is_worth_saving(record, *line) ? Fate::set_aside : Fate::drop);
      if (!first_unwanted) first_unwanted = line->offset;
    }
  }
  with_advice([&] { set_aside(fates); });
  check_is_undisturbed();  // What was added since has no fate, and would be lost or made twice.
  with_advice([&] {
    if (needs_rewrite) {
      rewrite(fates);
    } else if (first_unwanted) {
      file_->truncate(size_ = *first_unwanted);
    }
  });
  end_last_line();
}

void BatchOutput::end_last_line() {
  if (size_ == 0) return;
  std::string last;
  file_->seek(size_ - 1);
  file_->read(last, 1);
  if (last != "\n") append("\n");
}

void BatchOutput::copy_lines(const std::vector<Fate>& fates, Fate wanted,
                             const Descriptor& to) const {
  std::error_code unsupported;  // As on many network and Windows file systems.
  fs::permissions(to.path(), fs::status(path_).permissions(), unsupported);
  LineReader lines(*file_, kMaxLineBytes);
  for (const Fate fate : fates) {
    const Line line = lines.next().value();
    if (fate == wanted) to.write(line.text + "\n");
  }
  to.sync();
}

void BatchOutput::set_aside(const std::vector<Fate>& fates) const {
  const auto count = std::ranges::count(fates, Fate::set_aside);
  if (count == 0) return;
  fs::path aside;
  for (int number = 1; aside.empty() || fs::exists(fs::symlink_status(aside)); ++number) {
    aside = fmt::format("{}.old-{}", fs::canonical(path_).string(), number);
  }
  const Descriptor file(aside, O_WRONLY | O_CREAT | O_EXCL);
  fill_or_remove(file, [&] { copy_lines(fates, Fate::set_aside, file); });
  log_.warn(
      "{} of the lines in {} are not answers to this input from this model; they are now in {}",
      count, path_.string(), aside.string());
}

void BatchOutput::rewrite(const std::vector<Fate>& fates) {
  const fs::path target = fs::canonical(path_);
  const fs::path temporary =
      target.parent_path() / fmt::format(".{}.lockstep-new", target.filename().string());
  ::unlink(temporary.c_str());  // A job that was killed may have left one.
  // The lock comes first, so that no job finds the output without one.
  const Descriptor file(temporary, kAppend | O_EXCL);
  fill_or_remove(file, [&] {
    lock(file);
    copy_lines(fates, Fate::keep, file);
    size_ = file.size();
    fs::rename(temporary, target);
  });
  // The same open file, and so the same lock, under the name that messages should give.
  auto renamed = std::make_unique<Descriptor>(path_, kAppend);
  if (::dup3(file.get(), renamed->get(), O_CLOEXEC) < 0) {
    fail("cannot open {}: {}", path_.string(), errno_text());
  }
  file_ = std::move(renamed);
}

void BatchOutput::check_is_undisturbed() const {
  if (file_->size() == size_ && is_at(*file_, path_)) return;
  fail(
      "something else changed, moved or removed {}; once it has stopped, run the same command "
      "again",
      path_.string());
}

void BatchOutput::append(std::string_view line) {
  if (!file_) return print_result(line);
  if (!regular_) return file_->write(line);
  check_is_undisturbed();
  with_advice([&] {
    try {
      file_->write(line);
    } catch (const Error&) {
      file_->truncate(size_);
      throw;
    }
  });
  size_ += line.size();
}

void BatchOutput::finish() const {
  if (!file_) return sync_stdout();
  if (!regular_) return;
  with_advice([&] { file_->sync(); });
  check_is_undisturbed();
}

}  // namespace lockstep::batch
