#include "launch/batch/run.h"

#include <chrono>
#include <map>
#include <set>

#include "core/channel.h"
#include "core/fail.h"
#include "core/fields.h"

namespace lockstep::batch {
namespace {

using namespace std::chrono_literals;

std::string readable(const std::string& input) { return input == "-" ? "/dev/stdin" : input; }

std::string apart_from(const std::string& input, const std::string& output) {
  std::error_code absent;
  if (std::filesystem::is_regular_file(output, absent) &&
      std::filesystem::equivalent(readable(input), output, absent)) {
    reject("{} is both the input and the output; choose another output file", output);
  }
  return output;
}

/// Keeps the engine supplied with a bounded number of lines, and writes each result as it comes.
class BatchRun {
 public:
  BatchRun(Engine& engine, const ChatParsers& parsers, BatchFiles& files, const Logger& log,
           const Progress& progress)
      : log_(log),
        progress_(progress),
        engine_(engine),
        model_(openai::model_of(engine, parsers)),
        files_(files),
        recorder_(engine.info(), parsers),
        total_(files.unfinished.size()) {}

  void run() {
    note_loras();
    files_.output.resume(recorder_, lifted_refusals(), files_.unfinished);
    kept_ = total_ - files_.unfinished.size();
    if (kept_ > 0) log_.info("{} of {} lines are already finished", kept_, total_);

    for (bool more = kept_ < total_; more || !running_.empty();) {
      const bool can_start = more && has_room();
      if (const std::optional<uint64_t> line = ready_.receive(can_start ? 0ms : 1000ms)) {
        finish(*line);
      } else if (can_start) {
        more = start_next();
      }
      show_progress();
    }
    files_.output.finish();
    conclude();
  }

 private:
  struct Running {
    Ticket ticket;
    size_t bytes;
    std::unique_ptr<openai::Call> call;
  };

  std::unique_ptr<openai::Call> submit(const BatchRequest& request,
                                       std::function<void()> on_ready) {
    auto call = std::make_unique<openai::Call>(
        engine_, model_, *request.body,
        openai::CallOptions{.dialect = request.dialect,
                            .request_id = request.ticket.request.hex(),
                            .on_ready = std::move(on_ready)});
    call->submit();
    return call;
  }

  void note_loras() {
    const std::vector<LoraInfo> loras = engine_.loras();
    if (loras.empty()) return;
    while (const std::optional<BatchRequest> request = files_.input.next()) {
      const Fields name = request->body ? Fields(*request->body)["model"] : Fields();
      if (!name.is_text()) continue;
      const auto lora = std::ranges::find(loras, name.as_text(), &LoraInfo::name);
      if (lora != loras.end()) recorder_.note_lora(request->ticket.request, *lora);
    }
    files_.input.rewind();
  }

  /// The requests that the output refuses and this run takes, as after an upgrade.
  std::set<Digest> lifted_refusals() {
    std::set<Digest> lifted;
    const std::set<Digest>& refusals = files_.output.refusals();
    if (refusals.empty()) return lifted;
    while (const std::optional<BatchRequest> request = files_.input.next()) {
      if (request->refusal || !refusals.contains(request->ticket.request)) continue;
      try {
        submit(*request, [] {});  // The call is cancelled at once.
        lifted.insert(request->ticket.request);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the refusal stands.
      }
    }
    files_.input.rewind();
    return lifted;
  }

  bool has_room() const {
    constexpr size_t kMaxBytes = size_t{64} << 20;
    return std::ssize(running_) < int64_t{2} * engine_.info().max_num_seqs + 64 &&
           running_bytes_ < kMaxBytes;
  }

  /// Returns false at the end of the input.
  bool start_next() {
    const std::optional<BatchRequest> request = files_.input.next();
    if (!request) return false;
    const Ticket& ticket = request->ticket;
    if (files_.unfinished.erase(ticket.request) == 0) return true;
    if (request->refusal) {
      write(ticket, *request->refusal);
      return true;
    }
    try {
      auto call = submit(*request, [this, line = ticket.line] { ready_.send(line); });
      running_.emplace(ticket.line, Running{ticket, request->bytes, std::move(call)});
      running_bytes_ += request->bytes;
    } catch (const std::exception& error) {
      write(ticket, request->dialect.error_reply(error));
    }
    return true;
  }

  void finish(uint64_t line) {
    const Running done = std::move(running_.extract(line).mapped());
    running_bytes_ -= done.bytes;
    write(done.ticket, done.call->reply());
    prompt_tokens_ += done.call->usage().prompt_tokens;
    output_tokens_ += done.call->usage().completion_tokens;
  }

  void write(const Ticket& ticket, const openai::Reply& reply) {
    files_.output.append(recorder_.line(ticket, reply));
    ++written_;
    if (reply.status == 200) return;
    if (reply.status < 500) {
      ++refused_;
      return;
    }
    ++failed_;
    if (const std::string failure = engine_.stats().failure; !failure.empty()) {
      fail("{}; run the same command again to do the rest", failure);
    }
  }

  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  void show_progress() {
    const size_t done = kept_ + written_;
    if (done == total_) return;
    std::string text = fmt::format("{}/{} lines", done, total_);
    if (output_tokens_ > 0) {
      const auto left = static_cast<int64_t>(seconds() * (total_ - done) / written_);
      text += fmt::format(", {:.0f} tokens/s out, {}:{:02} left", output_tokens_ / seconds(),
                          left / 60, left % 60);
    }
    progress_(static_cast<double>(done) / total_, text);
  }

  void conclude() {
    if (total_ == 0) log_.warn("the input has no requests");
    if (!files_.unfinished.empty()) {
      fail("the input changed while it was being read; run the same command again");
    }
    if (written_ > 0) {
      progress_(
          1, fmt::format("{0}/{0} lines in {1:.1f} s: {2} tokens in, {3} out ({4:.0f}/s)", total_,
                         seconds(), prompt_tokens_, output_tokens_, output_tokens_ / seconds()));
    }
    if (refused_ > 0) {
      log_.warn("{} of the lines could not be run; each one's `error` says why", refused_);
    }
    if (failed_ > 0) {
      fail(
          "{} of the requests failed while running; each one's `error` says why, and the same "
          "command tries them again",
          failed_);
    }
  }

  const Logger& log_;
  const Progress& progress_;
  Engine& engine_;
  const openai::Model model_;
  BatchFiles& files_;
  Recorder recorder_;
  Channel<uint64_t> ready_;  // Outlives the calls that send to it.
  std::map<uint64_t, Running> running_;
  size_t running_bytes_ = 0;

  const size_t total_;
  size_t kept_ = 0;
  size_t written_ = 0;
  size_t refused_ = 0;
  size_t failed_ = 0;
  int64_t prompt_tokens_ = 0;
  int64_t output_tokens_ = 0;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

BatchFiles::BatchFiles(const std::string& input_path, const std::string& output_path, Logger log)
    : input(readable(input_path)),
      unfinished(input.survey()),
      output(apart_from(input_path, output_path), std::move(log)) {
  // As from a pipe that failed, or that carried an error page.
  if (!input.has_requests() && output.answers() > 0) {
    reject(
        "the input has no requests ({}), but {} holds {} answer(s), and is left as it is; check "
        "the input, or choose another output file",
        input.first_fault().empty() ? "it is empty" : input.first_fault(), output_path,
        output.answers());
  }
}

void run(Engine& engine, const ChatParsers& parsers, BatchFiles& files, const Logger& log,
         const Progress& progress) {
  BatchRun(engine, parsers, files, log, progress).run();
}

}  // namespace lockstep::batch
