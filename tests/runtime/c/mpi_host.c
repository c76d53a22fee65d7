// Runs an engine and then a runner on MPI_COMM_WORLD, each through one of the two ways to a job.

#include <lockstep/lockstep.h>
#include <mpi.h>
#include <stdio.h>

static const lockstep_token kPrompt[] = {5, 6, 7};
static const lockstep_sampling kGreedy = {.size = sizeof kGreedy, .max_tokens = 1};

static void check(lockstep_status status) {
  if (status == LOCKSTEP_OK) return;
  fprintf(stderr, "%s\n", lockstep_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static void lead_engine(lockstep_engine* engine) {
  const lockstep_request request = {
      .size = sizeof request, .tokens = kPrompt, .token_count = 3, .sampling = &kGreedy};
  const lockstep_model_info* info = NULL;
  lockstep_output* output = NULL;
  check(lockstep_engine_info(engine, &info));
  check(lockstep_engine_generate(engine, &request, &output));
  printf("engine on %d ranks: %d\n", info->ranks, output->tokens[0]);
  lockstep_free(output);
}

static void lead_runner(lockstep_runner* runner, int32_t ranks) {
  const int32_t block = 3;
  const lockstep_chunk chunk = {.size = sizeof chunk,
                                .tokens = kPrompt,
                                .token_count = 3,
                                .blocks = &block,
                                .block_count = 1,
                                .sampling = &kGreedy};
  lockstep_chunk_result* result = NULL;
  check(lockstep_runner_run(runner, &chunk, 1, &result));
  printf("runner on %d ranks: %d\n", ranks, result->token);
  lockstep_free(result);
}

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm world = MPI_COMM_WORLD;
  lockstep_options options = {.size = sizeof options, .model = argv[1], .dtype = "float32"};
  lockstep_job* job = NULL;
  int32_t rank = 0;
  int32_t ranks = 0;

  lockstep_engine* engine = NULL;
  check(lockstep_job_from_mpi(&world, sizeof(MPI_Comm), &job));
  check(lockstep_job_rank(job, &rank, &ranks));
  options.job = job;
  check(lockstep_engine_create(&options, &engine));
  lockstep_job_destroy(job);
  rank == 0 ? lead_engine(engine) : check(lockstep_engine_follow(engine));
  lockstep_engine_destroy(engine);

  lockstep_runner* runner = NULL;
  check(lockstep_job_from_fortran(MPI_Comm_c2f(world), &job));
  options.job = job;
  check(lockstep_runner_create(&options, &runner));
  rank == 0 ? lead_runner(runner, ranks) : check(lockstep_runner_follow(runner));
  lockstep_runner_destroy(runner);
  lockstep_job_destroy(job);
  return MPI_Finalize();
}
