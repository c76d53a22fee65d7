// A host that owns MPI. It splits its ranks into engines of two, and sends each prompt to the
// engine that has most of it cached, or else to the one with the most free blocks.
//
//   mpirun -np 4 --bind-to none scheduler MODEL PROMPT...

#include <lockstep/engine.h>
#include <lockstep/mpi.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <map>

namespace {

constexpr int kRanksPerEngine = 2;

// Each engine's rank 0 bids for the prompt, and all of them work out the same winner.
int choose_engine(const lockstep::Engine& engine, std::span<const lockstep::TokenId> prompt,
                  MPI_Comm leaders) {
  // A block that only holds a cached prefix can be taken too, though an empty one is better.
  const lockstep::EngineStats now = engine.stats();
  const std::array own = {engine.cached_tokens(prompt), now.free_blocks + now.cached_blocks,
                          now.free_blocks};
  int engines = 0;
  MPI_Comm_size(leaders, &engines);
  std::vector bids(engines, own);
  MPI_Allgather(own.data(), own.size(), MPI_INT, bids.data(), own.size(), MPI_INT, leaders);
  return static_cast<int>(std::ranges::max_element(bids) - bids.begin());
}

void lead(lockstep::Engine& engine, int index, MPI_Comm leaders, std::span<char*> prompts) {
  std::map<lockstep::RequestId, std::string> lines;
  const auto take = [&](const std::vector<lockstep::Output>& outputs) {
    for (const lockstep::Output& output : outputs) {
      if (!output.error.empty()) throw std::runtime_error(output.error);
      lines[output.request] += output.text;
      if (output.last) std::cout << lines[output.request] + "\n" << std::flush;
    }
  };

  for (const char* text : prompts) {
    lockstep::Request request;
    request.prompt = engine.tokenizer()->encode(text, /*add_special_tokens=*/true);
    request.sampling.temperature = 0;
    request.sampling.max_tokens = 16;
    if (choose_engine(engine, request.prompt, leaders) != index) continue;

    const std::string cached = std::to_string(engine.cached_tokens(request.prompt));
    const lockstep::RequestId id = engine.submit(std::move(request));
    lines[id] = "engine " + std::to_string(index) + ", " + cached + " cached: " + text;
    // With its first token, the prompt is in the cache, and counts in the next bid.
    take(engine.poll(id, std::chrono::minutes(1)));
  }
  engine.drain();
  take(engine.poll());
}

void run(const char* model, std::span<char*> prompts) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const int index = rank / kRanksPerEngine;
  const bool leads = rank % kRanksPerEngine == 0;
  MPI_Comm group = MPI_COMM_NULL;
  MPI_Comm leaders = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, index, rank, &group);
  MPI_Comm_split(MPI_COMM_WORLD, leads ? 0 : MPI_UNDEFINED, rank, &leaders);

  lockstep::EngineOptions options;
  options.model = model;
  options.job = lockstep::job_from_mpi(group);
  options.kv_cache_memory_bytes = 256 << 20;
  MPI_Comm_free(&group);

  lockstep::Engine engine(options);
  if (leads) {
    lead(engine, index, leaders, prompts);
    MPI_Comm_free(&leaders);
  } else {
    engine.follow();  // Returns when this engine's rank 0 destroys it.
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return std::cerr << "usage: mpirun -np 4 scheduler MODEL PROMPT...\n", 2;

  // The engine calls MPI from its own thread, while this one bids.
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  try {
    run(argv[1], {argv + 2, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
