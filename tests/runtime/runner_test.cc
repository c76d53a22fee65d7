#include <gmock/gmock.h>
#include <lockstep/runner.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <random>
#include <utility>

#include "tests/runtime/tiny_model.h"
#include "tests/support/emulated_module.h"

namespace lockstep {
namespace {

using Kind = TinyModel::Kind;
using Blocks = std::vector<int32_t>;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kVocabulary = TinyModel::kVocabulary;

/// Tables of `length` blocks each, from ids in no order.
std::vector<Blocks> shuffled_tables(int count, int length) {
  Blocks ids(64);
  std::iota(ids.begin(), ids.end(), 0);
  std::shuffle(ids.begin(), ids.end(), std::mt19937(3));
  std::vector<Blocks> tables(count);
  for (int index = 0; index < count * length; ++index) tables[index / length].push_back(ids[index]);
  return tables;
}

/// Draws `count` tokens for each of the chunks, which end their prompts, as one batch.
std::vector<Answer> decode(Runner& runner, std::vector<Chunk> chunks, int count) {
  std::vector<Answer> answers(chunks.size());
  for (int step = 0; step < count; ++step) {
    const std::vector<ChunkResult> results = runner.run(chunks);
    for (size_t index = 0; index < chunks.size(); ++index) {
      Chunk& chunk = chunks[index];
      const TokenId token = results[index].token.value();
      answers[index].emplace_back(token, results[index].logprobs.value().chosen.logprob);
      chunk.draw->generated.push_back(token);
      chunk.position = static_cast<int>(chunk.draw->prompt.size()) + step;
      chunk.input = {.tokens = {token}};
      const int window = runner.info().sliding_window;
      if (window > 0)
        std::fill_n(chunk.blocks.begin(), std::max(0, chunk.position + 1 - window) / 16, -1);
    }
  }
  return answers;
}

SamplingParams sampling_for(int max_tokens, bool embedded) {
  SamplingParams sampling = fussy_sampling(max_tokens);
  // An engine cannot count the tokens of a prompt that it gets as embeddings.
  if (!embedded) sampling.repetition_penalty = 1.3F;
  return sampling;
}

TEST(Longrope, AHostComputesASequenceAgainOnceItOutgrowsTheShortContext) {
  const TinyModel model(Kind::longrope);
  const Draw draw{.sampling = {.temperature = 0, .logprobs = 0}, .prompt = made_up_prompt(38)};
  Request request{.prompt = draw.prompt, .sampling = draw.sampling};
  request.sampling.max_tokens = 4;
  Engine engine(model.options());
  const Answer expected = answers_of(engine, request).at(0);

  Runner runner(model.options(2));
  ASSERT_EQ(runner.info().short_context, TinyModel::kShortContext);
  const Blocks blocks = {5, 2, 7};
  Answer answer =
      decode(runner, {{.input = {draw.prompt}, .blocks = blocks, .draw = draw}}, 3).at(0);
  std::vector<TokenId> tokens = draw.prompt;
  for (const auto& [token, logprob] : answer) tokens.push_back(token);
  const Chunk last{.input = {{tokens.back()}}, .position = 40, .blocks = blocks, .draw = draw};
  EXPECT_THAT([&] { runner.run({&last, 1}); }, ThrowsMessage<Error>(HasSubstr("from position 0")));

  const Chunk again{
      .input = {{tokens.begin(), tokens.end() - 1}}, .blocks = blocks, .sequence_length = 41};
  runner.run({&again, 1});
  answer.push_back(decode(runner, {last}, 1).at(0).at(0));
  EXPECT_EQ(answer, expected);
}

struct Case {
  Kind kind = Kind::llama;
  int ranks = 1;
  bool embedded = false;
  bool left_padded = false;
};

class OwnTables : public testing::TestWithParam<Case> {
 protected:
  /// Positions [first, first + count) of the prompt, once that is padded to 48.
  Input padded(const std::vector<TokenId>& prompt, int first, int count) const {
    const int start = GetParam().left_padded ? 48 - static_cast<int>(prompt.size()) : 0;
    Input input;
    for (int at = first - start; at < first - start + count; ++at) {
      const bool real = at >= 0 && at < std::ssize(prompt);
      input.mask.push_back(real);
      if (!GetParam().embedded) {
        input.tokens.push_back(real ? prompt[at] : -100);
        continue;
      }
      const auto row =
          real ? model.embeddings({&prompt[at], 1}) : std::vector<float>(TinyModel::kHidden, NAN);
      input.embeddings.insert(input.embeddings.end(), row.begin(), row.end());
    }
    return input;
  }

  std::vector<Answer> from_the_engine() const {
    Engine engine(model.options());
    std::vector<Answer> answers;
    answers.reserve(prompts.size());
    for (const auto& prompt : prompts) {
      answers.push_back(answers_of(engine, {.prompt = prompt, .sampling = sampling}).at(0));
    }
    return answers;
  }

  TinyModel model{GetParam().kind};
  SamplingParams sampling = sampling_for(20, GetParam().embedded);
  std::vector<std::vector<TokenId>> prompts = {made_up_prompt(48, 1), made_up_prompt(33, 2),
                                               made_up_prompt(1, 3)};
};

using Decoder = OwnTables;
INSTANTIATE_TEST_SUITE_P(Cases, Decoder,
                         testing::Values(Case{}, Case{.ranks = 3, .left_padded = true},
                                         Case{.ranks = 2, .embedded = true, .left_padded = true},
                                         Case{.kind = Kind::windowed, .ranks = 2, .embedded = true},
                                         Case{.kind = Kind::mixed_windows, .ranks = 2}));

TEST_P(Decoder, ShuffledBlocksAndPaddedChunksGiveTheEnginesBits) {
  Runner runner(model.options(GetParam().ranks));
  const std::vector<Blocks> tables = shuffled_tables(3, 5);
  std::vector<Chunk> chunks(3);
  // All but each prompt's last token goes in as padded pieces, some of which are all padding.
  for (const int first : {0, 24}) {
    for (size_t index = 0; index < 3; ++index) {
      Chunk& chunk = chunks[index];
      chunk.position += static_cast<int>(std::ranges::count(chunk.input.mask, 1));
      chunk.input = padded({prompts[index].begin(), prompts[index].end() - 1}, first, 24);
      chunk.blocks = tables[index];
    }
    runner.run(chunks);
  }
  for (size_t index = 0; index < 3; ++index) {
    chunks[index].position = static_cast<int>(prompts[index].size()) - 1;
    chunks[index].input = padded({prompts[index].back()}, 0, 48);
    chunks[index].draw = Draw{.sampling = sampling, .prompt = prompts[index]};
  }
  EXPECT_EQ(decode(runner, chunks, 20), from_the_engine());
}

using EncoderDecoder = OwnTables;
INSTANTIATE_TEST_SUITE_P(Cases, EncoderDecoder,
                         testing::Values(Case{.kind = Kind::t5, .left_padded = true},
                                         Case{.kind = Kind::t5, .ranks = 3, .embedded = true}));

TEST_P(EncoderDecoder, ShuffledCrossBlocksGiveTheEnginesBits) {
  EngineOptions options = model.options(GetParam().ranks);
  options.max_model_len = options.max_num_batched_tokens = 50;  // So encoding takes two steps.
  Runner runner(options);
  const std::vector<Blocks> tables = shuffled_tables(6, 3);
  const std::vector start = {runner.info().decoder_start_token};
  std::vector<EncoderInput> inputs(3);
  std::vector<Chunk> chunks(3);
  for (size_t index = 0; index < 3; ++index) {
    inputs[index].input = padded(prompts[index], 0, 48);
    chunks[index].input.tokens = start;
    chunks[index].blocks = tables[index];
    chunks[index].cross_blocks = inputs[index].cross_blocks = tables[3 + index];
    chunks[index].encoder_length = static_cast<int>(prompts[index].size());
    chunks[index].draw = Draw{.sampling = sampling, .prompt = start};
  }
  runner.encode(inputs);
  EXPECT_EQ(decode(runner, chunks, 20), from_the_engine());

  chunks[1].blocks = chunks[0].cross_blocks;
  EXPECT_THAT([&] { runner.run(chunks); }, ThrowsMessage<Error>(HasSubstr("encoder's keys")));
  inputs[1].cross_blocks = inputs[0].cross_blocks;
  EXPECT_THAT([&] { runner.encode(inputs); }, ThrowsMessage<Error>(HasSubstr("both write")));
}

class Running : public testing::Test {
 protected:
  static Chunk chunk_of(std::vector<TokenId> tokens, int position, Blocks blocks) {
    Chunk chunk{.position = position, .blocks = std::move(blocks), .logits_at = {-1}};
    chunk.input.tokens = std::move(tokens);
    return chunk;
  }

  /// The prompt behind three pads, with logits at every position and a draw as well.
  Chunk scoring_chunk() const {
    Chunk chunk = chunk_of(prompt, 0, {9, 4, 7, 2, 30});
    chunk.input.tokens.insert(chunk.input.tokens.begin(), 3, 0);
    chunk.input.mask.assign(3, 0);
    chunk.input.mask.resize(73, 1);
    chunk.logits_at.resize(70);
    std::iota(chunk.logits_at.rbegin(), chunk.logits_at.rend(), 3);
    chunk.draw.emplace().sampling.temperature = 0;
    return chunk;
  }

  TinyModel model;
  std::vector<TokenId> prompt = made_up_prompt(70);
};

TEST_F(Running, ChosenLogitsAreThoseThatTheEngineScoresWith) {
  Engine engine(model.options());
  const RequestId id = engine.submit(Request{
      .prompt = prompt, .sampling = {.max_tokens = 1, .temperature = 0, .prompt_logprobs = 0}});
  const Output expected = engine.poll(id, std::chrono::hours(1)).at(0);

  Runner runner(model.options(2));
  const ChunkResult result = runner.run(std::vector{scoring_chunk()}).at(0);
  ASSERT_EQ(result.logits.size(), 70 * kVocabulary);
  EXPECT_EQ(result.token, expected.tokens.at(0));
  for (int position = 0; position < 69; ++position) {
    const auto row = std::span(result.logits).subspan((69 - position) * kVocabulary, kVocabulary);
    double sum = 0;
    for (const float logit : row) sum += std::exp(double{logit});
    EXPECT_NEAR(row[prompt[position + 1]] - std::log(sum),
                expected.prompt_logprobs[position].chosen.logprob, 1e-5);
  }
}

TEST_F(Running, ACopiedBlockLetsTwoSequencesPartWays) {
  Runner runner(model.options(2));
  const std::vector<TokenId> shared(prompt.begin(), prompt.begin() + 20);
  runner.run(std::vector{chunk_of(shared, 0, {5, 6})});
  runner.copy_blocks(std::vector<BlockPair>{{6, 8}});
  const auto forks = runner.run(std::vector{chunk_of({1}, 20, {5, 6}), chunk_of({2}, 20, {5, 8})});
  for (const TokenId token : {1, 2}) {
    Chunk whole = chunk_of(shared, 0, {10, 11});
    whole.input.tokens.push_back(token);
    EXPECT_EQ(forks[token - 1].logits, runner.run(std::vector{whole}).at(0).logits);
  }
}

TEST_F(Running, TheLastBlocksOfAPoolPast31BitsWork) {
  const auto logits_with = [&](int blocks) {
    EngineOptions options = model.options();
    options.kv_cache_dtype = "fp8";
    options.num_blocks = blocks;
    Runner runner(options);
    runner.run(std::vector{chunk_of(made_up_prompt(20), 0, {blocks - 1, 0})});
    runner.copy_blocks(std::vector<BlockPair>{{0, blocks - 2}});
    return runner.run(std::vector{chunk_of({7}, 20, {blocks - 1, blocks - 2})}).at(0).logits;
  };
  // A block has 512 elements in each layer. Only the pages that are used take memory.
  const std::vector<float> logits = logits_with((1 << 22) + 2);
  EXPECT_EQ(logits.size(), kVocabulary);
  EXPECT_EQ(logits, logits_with(3));
}

TEST_F(Running, BadInputIsRefusedBeforeAnythingIsWritten) {
  EngineOptions options = model.options(2);
  options.max_num_batched_tokens = options.max_model_len = 100;
  Runner runner(options);
  runner.run(std::vector{chunk_of(made_up_prompt(20), 0, {5, 6})});
  const std::vector probe = {chunk_of({1}, 20, {5, 6})};
  const std::vector<float> before = runner.run(probe).at(0).logits;

  // Each step starts with a sound chunk that would write over the probe's keys.
  const auto refuses = [&](const Chunk& bad, const char* words) {
    const std::vector chunks = {chunk_of(made_up_prompt(16, 9), 0, {5}), bad};
    EXPECT_THAT([&] { runner.run(chunks); }, ThrowsMessage<Error>(HasSubstr(words)));
  };
  const auto changed = [](const auto& change) {
    Chunk chunk = chunk_of({1, 2, 3}, 0, {7});
    change(chunk);
    return chunk;
  };
  refuses(chunk_of({1}, 0, {64}),
          "chunk 1 has block 64 at blocks[0], but the pool's ids run from 0 to 63");
  refuses(chunk_of({1}, 16, {-1, 7}), "block -1");
  refuses(chunk_of({1}, 0, {7, -2}), "block -2");
  refuses(chunk_of({1, 2}, 15, {7}), "need 2");
  refuses(chunk_of({1}, 15, {5}), "chunk 0 and chunk 1 both use slot 15 of block 5");
  refuses(chunk_of(made_up_prompt(17), 0, {7, 7}), "both write");
  refuses(chunk_of({1}, 16, {7, 7}), "its own keys");
  refuses(chunk_of({1}, -1, {7}), "position -1");
  refuses(chunk_of({1}, 100, Blocks(7, 7)), "max_model_len");
  refuses(chunk_of({199}, 0, {7}), "token id 199");
  refuses(chunk_of({}, 0, {7}), "neither");
  refuses(chunk_of(made_up_prompt(85), 0, {7, 8, 9, 10, 11, 12}), "101 positions");
  refuses(changed([](Chunk& chunk) { chunk.input.mask = {1, 0, 1}; }), "gap");
  refuses(changed([](Chunk& chunk) { chunk.input.mask = {1}; }), "mask has 1");
  refuses(changed([](Chunk& chunk) { chunk.input.mask = {0, 0, 0}; }), "all padding");
  refuses(changed([](Chunk& chunk) { chunk.logits_at = {3}; }), "logits at 3");
  refuses(changed([](Chunk& chunk) { chunk.logits_at = {2, -1}; }), "twice");
  refuses(changed([](Chunk& chunk) { chunk.cross_blocks = {1}; }), "no encoder");
  refuses(changed([](Chunk& chunk) { chunk.draw.emplace().sampling.top_p = 2; }), "top_p");
  refuses(changed([](Chunk& chunk) { chunk.draw.emplace().generated = {-1}; }), "generated");
  for (const BlockPair bad :
       {BlockPair{0, 64}, BlockPair{-1, 2}, BlockPair{2, 5}, BlockPair{5, 3}}) {
    EXPECT_THROW(runner.copy_blocks(std::vector<BlockPair>{{1, 5}, bad}), Error);
  }
  EXPECT_THAT([&] { runner.encode({}); }, ThrowsMessage<Error>(HasSubstr("no encoder")));
  EXPECT_TRUE(runner.run({}).empty());
  EXPECT_EQ(runner.run(probe).at(0).logits, before);
}

class EmulatedGpus : public Running {
 protected:
  void SetUp() override {
    if (!use_emulated_module()) GTEST_SKIP() << "the emulated CUDA module is not built";
  }
  void TearDown() override { unsetenv("LOCKSTEP_CUDA_MODULE"); }

  static EngineOptions options_for(const TinyModel& tiny, const char* device = "cuda") {
    EngineOptions options = tiny.options(2);
    options.device = device;
    options.dtype = "float16";
    options.max_num_batched_tokens = options.max_model_len = 80;
    options.max_num_seqs = 4;
    return options;
  }
};

TEST_F(EmulatedGpus, AgreeWithTheCpuOnTokensAndOnEmbeddings) {
  const auto logits_on = [&](const char* device, bool embedded) {
    Runner runner(options_for(model, device));
    std::vector<float> logits;
    for (Chunk chunk : {scoring_chunk(), chunk_of({1}, 70, {9, 4, 7, 2, 31})}) {
      if (embedded)
        chunk.input.embeddings = model.embeddings(std::exchange(chunk.input.tokens, {}));
      const std::vector<float> more = runner.run(std::vector{chunk}).at(0).logits;
      logits.insert(logits.end(), more.begin(), more.end());
      runner.copy_blocks(std::vector<BlockPair>{{30, 31}});
    }
    return logits;
  };
  const std::vector<float> emulated = logits_on("cuda", false);
  EXPECT_THAT(emulated, testing::Pointwise(testing::FloatNear(0.05F), logits_on("cpu", false)));
  EXPECT_EQ(logits_on("cuda", true), emulated);
}

TEST_F(EmulatedGpus, AnswerEmbeddingsAsTheirTokensAndFailOnlyThoseThatOverflow) {
  prompt.resize(11);
  for (const Kind kind : {Kind::llama, Kind::t5}) {
    const TinyModel tiny(kind);
    EngineOptions options = options_for(tiny);
    options.max_num_batched_tokens = options.max_model_len = 16;
    options.dtype = "bfloat16";
    Engine engine(options);
    const Answers expected = answers_of(engine, {.prompt = prompt, .sampling = fussy_sampling(4)});
    Request sound{.sampling = fussy_sampling(4), .prompt_embeds = tiny.embeddings(prompt)};
    Request broken = sound;
    broken.prompt_embeds[0] = std::numeric_limits<float>::max();  // It rounds to infinity.
    const Output failed = engine.poll(engine.submit(broken), std::chrono::hours(1)).at(0);
    EXPECT_THAT(failed.error, HasSubstr("NaN or infinite"));
    EXPECT_EQ(answers_of(engine, sound), expected);
  }
}

TEST_F(EmulatedGpus, DrawNothingOnlyForTheChunkWhoseLogitsAreBroken) {
  Runner runner(options_for(model));
  std::vector chunks = {chunk_of({}, 0, {1}), chunk_of({3, 4}, 0, {2})};
  chunks[0].input.embeddings.assign(TinyModel::kHidden, 1e30F);
  for (Chunk& chunk : chunks) chunk.draw.emplace().sampling.temperature = 0;
  const std::vector<ChunkResult> results = runner.run(chunks);
  EXPECT_FALSE(results[0].token.has_value());
  EXPECT_TRUE(std::isnan(results[0].logits.at(0)));
  const std::vector<float>& logits = results[1].logits;
  EXPECT_EQ(results[1].token, std::ranges::max_element(logits) - logits.begin());
}

TEST(RecurrentState, IsRefusedByName) {
  const TinyModel model(Kind::recurrent);
  EngineOptions options = model.options(2);
  options.load_format = "dummy";
  EXPECT_THAT([&] { const Runner runner(options); },
              ThrowsMessage<Error>(HasSubstr("qwen3_5_text keeps a recurrent state")));
}

}  // namespace
}  // namespace lockstep
