// A host that does its own scheduling, and owns the block tables. It completes prompts together.
//
//   block_tables MODEL PROMPT...

#include <lockstep/runner.h>

#include <algorithm>
#include <iostream>
#include <numeric>

namespace {

constexpr int kLongestChunk = 32;
constexpr int kLongestAnswer = 16;

struct Sequence {
  std::vector<lockstep::TokenId> tokens;  // The prompt, and then the answer.
  size_t prompt_length = 0;
  int cached = 0;  // How many of the tokens have their keys and values in `blocks`.
  std::vector<int32_t> blocks;
};

// The next piece of a prompt, or the latest token, with blocks enough to hold it.
lockstep::Chunk next_chunk(Sequence& sequence, std::vector<int32_t>& free_blocks, int block_size) {
  const int length = static_cast<int>(sequence.tokens.size());
  const int end = std::min(length, sequence.cached + kLongestChunk);
  while (std::ssize(sequence.blocks) * block_size < end) {
    if (free_blocks.empty()) throw std::runtime_error("out of blocks; a real host would preempt");
    sequence.blocks.push_back(free_blocks.back());
    free_blocks.pop_back();
  }
  lockstep::Chunk chunk;
  chunk.input.tokens.assign(sequence.tokens.begin() + sequence.cached,
                            sequence.tokens.begin() + end);
  chunk.position = sequence.cached;
  chunk.blocks = sequence.blocks;
  // Or set `logits_at`, and sample for yourself.
  if (end == length) chunk.draw.emplace().sampling.temperature = 0;
  sequence.cached = end;
  return chunk;
}

void run(const char* model, std::span<char*> prompts) {
  lockstep::EngineOptions options;
  options.model = model;
  options.num_blocks = 256;
  lockstep::Runner runner(options);
  const lockstep::ModelInfo& info = runner.info();

  std::vector<int32_t> free_blocks(info.num_blocks);
  std::iota(free_blocks.begin(), free_blocks.end(), 0);
  std::vector<Sequence> running;
  for (const char* text : prompts) {
    Sequence& sequence = running.emplace_back();
    sequence.tokens = runner.tokenizer()->encode(text, /*add_special_tokens=*/true);
    sequence.prompt_length = sequence.tokens.size();
  }

  while (!running.empty()) {
    std::vector<lockstep::Chunk> chunks;
    chunks.reserve(running.size());
    for (Sequence& each : running) chunks.push_back(next_chunk(each, free_blocks, info.block_size));
    const std::vector<lockstep::ChunkResult> results = runner.run(chunks);

    std::vector<Sequence> unfinished;
    for (size_t i = 0; i < running.size(); ++i) {
      Sequence& sequence = running[i];
      if (chunks[i].draw) sequence.tokens.push_back(results[i].token.value());
      const bool ended = chunks[i].draw && std::ranges::count(info.end_tokens, results[i].token);
      if (ended || sequence.tokens.size() == sequence.prompt_length + kLongestAnswer) {
        std::cout << runner.tokenizer()->decode(sequence.tokens, /*skip_special_tokens=*/true)
                  << "\n";
        free_blocks.insert(free_blocks.end(), sequence.blocks.begin(), sequence.blocks.end());
      } else {
        unfinished.push_back(std::move(sequence));
      }
    }
    running = std::move(unfinished);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return std::cerr << "usage: block_tables MODEL PROMPT...\n", 2;
  try {
    run(argv[1], {argv + 2, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}
