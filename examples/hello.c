// Completes a prompt:  hello MODEL PROMPT

#include <lockstep/lockstep.h>
#include <stdio.h>

int main(int argc, char** argv) {
  if (argc != 3) return fputs("usage: hello MODEL PROMPT\n", stderr), 2;

  lockstep_options options = {.size = sizeof options, .model = argv[1]};
  lockstep_sampling greedy = {.size = sizeof greedy, .max_tokens = 16};
  lockstep_request request = {.size = sizeof request, .text = argv[2], .sampling = &greedy};
  lockstep_engine* engine = NULL;
  lockstep_output* answer = NULL;

  lockstep_status status = lockstep_engine_create(&options, &engine);
  if (status == LOCKSTEP_OK) status = lockstep_engine_generate(engine, &request, &answer);
  if (status == LOCKSTEP_OK) {
    puts(answer->text);
  } else {
    fprintf(stderr, "error: %s\n", lockstep_last_error());
  }

  lockstep_free(answer);
  lockstep_engine_destroy(engine);
  return status == LOCKSTEP_OK ? 0 : 1;
}
