// A host that owns MPI: mpi_host SCENARIO THREAD_LEVEL MODEL. It only reports, in lines of
// "name, tab, value", and test_mpi_host.py judges.

#include <lockstep/engine.h>
#include <lockstep/mpi.h>
#include <malloc.h>
#include <mpi.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

namespace {

using namespace lockstep;

/// To a file in the working folder, named after the rank: mpirun mixes ranks' output within a line.
void report(const std::string& name, const auto& value) {
  const char* rank = std::getenv("PMIX_RANK");
  std::ofstream(rank ? rank : std::getenv("PMI_RANK"), std::ios::app)
      << name << '\t' << value << '\n';
}

void attempt(const std::string& name, const std::function<void()>& call) {
  try {
    call();
    report(name, "ok");
  } catch (const Error& error) {
    report(name, error.what());
  }
}

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

/// The greedy tokens after 5, 6, 7.
std::string generate(Engine& engine, int count, bool steps) {
  const RequestId id =
      engine.submit({.prompt = {5, 6, 7},
                     .sampling = {.max_tokens = count, .temperature = 0, .ignore_eos = true}});
  for (std::string tokens;;) {
    if (steps) engine.step();
    for (const Output& output : engine.poll(id, std::chrono::seconds(steps ? 0 : 1))) {
      if (!output.error.empty()) throw Error(ErrorCode::failed, output.error);
      for (const TokenId token : output.tokens) tokens += std::to_string(token) + " ";
      if (output.last) return tokens;
    }
  }
}

std::string run_engine(EngineOptions options, MPI_Comm comm, int tokens) {
  options.job = job_from_mpi(comm);
  Engine engine(options);
  if (options.job->rank() == 0) return generate(engine, tokens, !options.own_thread);
  engine.follow();
  return "followed";
}

#ifdef OPEN_MPI
/// Open MPI gives a null pointer for a Fortran handle that is not in use.
template <typename Handle>
int count_handles(Handle (*from_fortran)(MPI_Fint)) {
  int count = 0;
  for (int handle = 0; handle < 4096; ++handle) count += from_fortran(handle) != nullptr;
  return count;
}
constexpr size_t kOtherSize = sizeof(int);  // Of the other MPI's handles.
int count_communicators() { return count_handles(MPI_Comm_f2c); }
int count_windows() { return count_handles(MPI_Win_f2c); }
#else
constexpr size_t kOtherSize = sizeof(void*);
/// Up to a constant: MPICH has room for a fixed number, so this takes all that are left.
int count_communicators() {
  MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
  std::vector<MPI_Comm> taken;
  for (MPI_Comm comm; MPI_Comm_dup(MPI_COMM_SELF, &comm) == MPI_SUCCESS;) taken.push_back(comm);
  for (MPI_Comm& comm : taken) MPI_Comm_free(&comm);
  MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
  return -static_cast<int>(taken.size());
}
/// There, each window holds a communicator.
int count_windows() { return count_communicators(); }
#endif

auto entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

void take_census(const std::string& when) {
  int mappings = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    mappings += line.find("/dev/shm/") != std::string::npos;
  }
  report(when + " communicators", count_communicators());
  report(when + " windows", count_windows());
  report(when + " threads", entries("/proc/self/task"));
  report(when + " descriptors", entries("/proc/self/fd"));
  report(when + " shared mappings", mappings);
  report(when + " heap", mallinfo2().uordblks + mallinfo2().hblkhd);
}

void cycles(const EngineOptions& options) {
  // MPI opens its connections when they are first used.
  for (int cycle = 0; cycle < 5; ++cycle) run_engine(options, MPI_COMM_WORLD, 1);
  take_census("before");
  const auto threads = entries("/proc/self/task");
  for (int cycle = 0; cycle < 100; ++cycle) run_engine(options, MPI_COMM_WORLD, 1);
  // A joined thread may stay listed for a moment.
  for (int tries = 0; tries < 6000 && entries("/proc/self/task") > threads; ++tries) usleep(10000);
  take_census("after");

  const auto job = job_from_mpi(MPI_COMM_WORLD);
  report("with a job", count_communicators());
}

std::string signal_handlers() {
  std::ostringstream handlers;
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    handlers << reinterpret_cast<void*>(action.sa_handler) << ' ';
  }
  return handlers.str();
}

/// Ranks 0 and 2 make one engine, and 1 and 3 another. Both live while their leaders use MPI.
void pairs(EngineOptions options) {
  const int rank = world_rank();
  MPI_Comm pair = MPI_COMM_NULL;
  MPI_Comm alike = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &pair);
  MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &alike);
  report("handlers before", signal_handlers());
  options.job = rank % 2 == 0 ? job_from_mpi(pair) : job_from_fortran(MPI_Comm_c2f(pair));
  MPI_Comm_free(&pair);

  Engine engine(options);
  report("place", std::to_string(options.job->rank()) + "/" + std::to_string(engine.info().ranks));
  if (options.job->rank() == 0) {
    MPI_Barrier(alike);
    report("tokens", generate(engine, 8 + rank, false));
    MPI_Barrier(alike);
  } else {
    engine.follow();
  }
  report("handlers after", signal_handlers());
  MPI_Comm_free(&alike);
}

void mistakes(EngineOptions options) {
  MPI_Comm world = MPI_COMM_WORLD;
  MPI_Comm bridge = MPI_COMM_NULL;
  MPI_Intercomm_create(MPI_COMM_SELF, 0, world, 1 - world_rank(), 0, &bridge);
  attempt("null", [] { job_from_mpi(MPI_COMM_NULL); });
  attempt("no address", [] { job_from_mpi(nullptr, 8); });
  attempt("another MPI", [&] { job_from_mpi(static_cast<const void*>(&world), kOtherSize); });
  attempt("unknown handle", [] { job_from_fortran(4000); });
  attempt("intercommunicator", [&] { job_from_mpi(bridge); });
  attempt("join", [] { Job::join(); });
  MPI_Comm_free(&bridge);

  EngineOptions absent = options;
  if (world_rank() == 1) absent.model += "/absent";
  attempt("no model", [&] { run_engine(absent, world, 1); });
  EngineOptions misnamed = options;
  misnamed.metrics_prefix = "9 lives";
  attempt("bad prefix", [&] { run_engine(misnamed, world, 1); });
  attempt("own thread", [&] { run_engine(options, world, 1); });
  options.own_thread = false;
  attempt("stepping", [&] { run_engine(options, world, 1); });
}

/// Rank 0 stops rank 1, and lets it go on once its own engine is gone.
void stop(EngineOptions options) {
  pid_t second = getpid();
  MPI_Bcast(&second, sizeof(second), MPI_BYTE, 1, MPI_COMM_WORLD);
  int level = 0;
  MPI_Query_thread(&level);
  options.own_thread = level == MPI_THREAD_MULTIPLE;
  options.step_timeout = 2;
  int failures = 0;
  options.on_failure = [&](std::string_view reason) {
    report("on_failure", reason);
    ++failures;
  };
  options.job = job_from_mpi(MPI_COMM_WORLD);
  if (Engine engine(options); world_rank() == 0) {
    attempt("working", [&] { generate(engine, 2, !options.own_thread); });
    kill(second, SIGSTOP);
    attempt("stopped", [&] { generate(engine, 4000, !options.own_thread); });
  } else {
    attempt("follow", [&] { engine.follow(); });
  }
  if (world_rank() == 0) kill(second, SIGCONT);
  attempt("afresh", [&] { run_engine(options, MPI_COMM_WORLD, 2); });
  report("failures", failures);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const std::map<std::string, std::function<void(EngineOptions)>> scenarios = {
      {"cycles", cycles}, {"pairs", pairs}, {"mistakes", mistakes}, {"stop", stop}};
  const std::map<std::string, int> levels = {{"single", MPI_THREAD_SINGLE},
                                             {"funneled", MPI_THREAD_FUNNELED},
                                             {"multiple", MPI_THREAD_MULTIPLE}};
  attempt("too early", [] { job_from_mpi(MPI_COMM_WORLD); });
  int provided = 0;
  MPI_Init_thread(&argc, &argv, levels.at(argv[2]), &provided);
  const std::shared_ptr<Job> outlives_mpi = job_from_mpi(MPI_COMM_WORLD);

  EngineOptions options{.model = argv[3], .skip_tokenizer_init = true, .device = "cpu"};
  options.threads = 1;
  options.num_blocks = 1024;
  scenarios.at(argv[1])(options);

  report("finalize", MPI_Finalize());
  options.job = outlives_mpi;
  attempt("too late", [&] { const Engine engine(options); });
}
