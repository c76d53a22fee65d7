#include <lockstep/runner.h>

#include <algorithm>
#include <climits>

#include "runtime/c/models.h"
#include "runtime/c/requests.h"

using namespace lockstep;
using namespace lockstep::c;

// NOLINTNEXTLINE(readability-identifier-naming): the C API names it.
struct lockstep_runner {
  explicit lockstep_runner(const lockstep_options& options)
      : runner(engine_options(options)), model(options, runner.info(), runner.tokenizer()) {}

  Runner runner;
  LoadedModel model;
};

namespace {

Chunk chunk_of(const lockstep_chunk& given) {
  Chunk chunk;
  chunk.input.tokens = copy(given.tokens, given.token_count, "tokens");
  chunk.input.embeddings = copy(given.embeddings, given.float_count, "embeddings");
  chunk.input.mask = copy(given.mask, given.mask_count, "mask");
  chunk.position = given.position;
  chunk.blocks = copy(given.blocks, given.block_count, "blocks");
  chunk.cross_blocks = copy(given.cross_blocks, given.cross_block_count, "cross_blocks");
  chunk.encoder_length = given.encoder_length;
  chunk.sequence_length = static_cast<int>(std::min<size_t>(given.sequence_length, INT_MAX));
  chunk.logits_at = copy(given.logits_at, given.logits_at_count, "logits_at");
  if (given.sampling != nullptr) {
    Draw& draw = chunk.draw.emplace();
    draw.sampling = sampling_params(given.sampling);
    draw.choice = given.choice;
    draw.prompt = copy(given.prompt, given.prompt_count, "prompt");
    draw.generated = copy(given.generated, given.generated_count, "generated");
  }
  return chunk;
}

std::vector<Chunk> chunks_of(const lockstep_chunk* chunks, size_t count) {
  check_array(chunks, count, "chunks");
  std::vector<Chunk> all;
  while (all.size() < count) all.push_back(chunk_of(read(chunks, "chunks", all.size())));
  return all;
}

const lockstep_chunk_result* describe(std::vector<ChunkResult> results, Store& store) {
  std::vector<lockstep_chunk_result> list;
  for (const ChunkResult& each : *store.keep(std::move(results))) {
    list.push_back(
        {.size = sizeof(lockstep_chunk_result),
         .logits = each.logits.data(),
         .float_count = each.logits.size(),
         .token = each.token.value_or(-1),
         .logprobs = each.logprobs ? c::describe(std::span(&*each.logprobs, 1), store) : nullptr});
  }
  return store.list(std::move(list));
}

}  // namespace

lockstep_status lockstep_runner_create(const lockstep_options* options, lockstep_runner** runner) {
  return guard([&] {
    auto& out = result(runner, "runner");
    out = new lockstep_runner(read(options, "options"));
  });
}

lockstep_status lockstep_runner_follow(lockstep_runner* runner) {
  return guard([&] { need(runner, "runner").runner.follow(); });
}

void lockstep_runner_destroy(lockstep_runner* runner) { delete runner; }

lockstep_status lockstep_runner_info(const lockstep_runner* runner,
                                     const lockstep_model_info** info) {
  return guard([&] {
    auto& out = result(info, "info");
    out = &need(runner, "runner").model.info();
  });
}

lockstep_status lockstep_runner_tokenizer(const lockstep_runner* runner,
                                          const lockstep_tokenizer** tokenizer) {
  return guard([&] {
    auto& out = result(tokenizer, "tokenizer");
    out = &need(runner, "runner").model.tokenizer();
  });
}

lockstep_status lockstep_runner_run(lockstep_runner* runner, const lockstep_chunk* chunks,
                                    size_t count, lockstep_chunk_result** results) {
  return guard([&] {
    auto& out = result(results, "results");
    Store store;
    out = hand_over(describe(need(runner, "runner").runner.run(chunks_of(chunks, count)), store),
                    store);
  });
}

lockstep_status lockstep_runner_encode(lockstep_runner* runner, const lockstep_chunk* chunks,
                                       size_t count) {
  return guard([&] {
    std::vector<EncoderInput> inputs;
    for (Chunk& chunk : chunks_of(chunks, count)) {
      inputs.push_back({std::move(chunk.input), std::move(chunk.cross_blocks)});
    }
    need(runner, "runner").runner.encode(inputs);
  });
}

lockstep_status lockstep_runner_copy_blocks(lockstep_runner* runner,
                                            const lockstep_block_pair* copies, size_t count) {
  return guard([&] {
    std::vector<BlockPair> pairs;
    for (const auto& [from, to] : view(copies, count, "copies")) pairs.push_back({from, to});
    need(runner, "runner").runner.copy_blocks(pairs);
  });
}
