#include "monitoring/metrics.h"

#include <gtest/gtest.h>
#include <lockstep/error.h>

#include <array>
#include <atomic>
#include <thread>

namespace lockstep {
namespace {

constexpr std::array<uint64_t, 2> cache_bytes = {uint64_t{5} << 32, 4096};

MetricsConfig config(std::string prefix = "x_", std::string model_name = "m") {
  return {.prefix = std::move(prefix),
          .model_name = std::move(model_name),
          .block_size = 16,
          .num_blocks = 100,
          .max_model_len = 512,
          .rank_cache_bytes = cache_bytes};
}

/// The value of the first series of `name` whose line holds `label`, or -1.
double value(const std::string& text, const std::string& name, const std::string& label = "") {
  for (size_t at = 0; (at = text.find("\n" + name + "{", at)) != std::string::npos; ++at) {
    const std::string line = text.substr(at, text.find('\n', at + 1) - at);
    if (line.find(label) != std::string::npos) return std::stod(line.substr(line.rfind(' ')));
  }
  return -1;
}

TEST(Metrics, StartWithAFreePoolAndEverySeries) {
  const std::string text = Metrics(config()).render();
  EXPECT_EQ(value(text, "x_kv_cache_blocks", "\"free\""), 100);
  EXPECT_EQ(value(text, "x_cache_config_info", "num_gpu_blocks=\"100\""), 1);
  EXPECT_EQ(value(text, "x_rank_kv_cache_bytes", "rank=\"0\""), 21474836480.0);
  EXPECT_EQ(value(text, "x_rank_compute_seconds_total", "rank=\"1\""), 0);
  for (const char* reason : {"stop", "length", "abort", "error"}) {
    EXPECT_EQ(value(text, "x_request_success_total", reason), 0) << reason;
  }
}

TEST(Metrics, TotalsReplaceTheOnesBefore) {
  Metrics metrics(config());
  metrics.record_scheduler({.free_blocks = 100, .prefix_hits = 16, .evictions = 1});
  metrics.record_scheduler({.used_blocks = 25,
                            .cached_blocks = 70,
                            .free_blocks = 5,
                            .prefix_hits = 123456789012345,
                            .evictions = 1});
  metrics.record_step(40, std::array<RankFigures, 2>{{{1, 0.5}, {1.25, 0.25}}});
  metrics.record_step(2, std::array<RankFigures, 2>{{{2, 1.5}, {3, 0.5}}});

  const std::string text = metrics.render();
  EXPECT_EQ(value(text, "x_kv_cache_usage_perc"), 0.25);
  EXPECT_EQ(value(text, "x_prefix_cache_hits_total"), 123456789012345.0);
  EXPECT_EQ(value(text, "x_kv_cache_evictions_total"), 1);
  EXPECT_EQ(value(text, "x_rank_compute_seconds_total", "rank=\"1\""), 3);
  EXPECT_EQ(value(text, "x_rank_collective_seconds_total", "rank=\"0\""), 1.5);
  EXPECT_EQ(value(text, "x_iteration_tokens_sum"), 42);
}

TEST(Metrics, AChoicesFirstTokenCountsButHasNoGap) {
  Metrics metrics(config());
  for (const double gap : {-1.0, 0.0, 0.075, 0.08}) metrics.record_token(gap);

  const std::string text = metrics.render();
  EXPECT_EQ(value(text, "x_generation_tokens_total"), 4);
  EXPECT_EQ(value(text, "x_inter_token_latency_seconds_count"), 3);
  EXPECT_EQ(value(text, "x_inter_token_latency_seconds_bucket", "le=\"0.075\""), 2);
}

TEST(Metrics, EachChoiceHasItsOwnFigures) {
  Metrics metrics(config());
  metrics.record_choice({.prompt_tokens = 500,
                         .generation_tokens = 9,
                         .queue_seconds = 0.25,
                         .prefill_seconds = 1,
                         .decode_seconds = 4});
  metrics.record_choice({.prompt_tokens = 501, .generation_tokens = 1});
  metrics.record_request(9, 2);

  const std::string text = metrics.render();
  EXPECT_EQ(value(text, "x_e2e_request_latency_seconds_sum"), 5.25);
  EXPECT_EQ(value(text, "x_request_time_per_output_token_seconds_sum"), 0.5);
  EXPECT_EQ(value(text, "x_request_generation_tokens_sum"), 10);
  EXPECT_EQ(value(text, "x_request_max_num_generation_tokens_sum"), 9);
  EXPECT_EQ(value(text, "x_request_prompt_tokens_bucket", "le=\"500\""), 1);
}

TEST(Metrics, AnyModelNameStaysOneLabel) {
  const std::string text = Metrics(config("x_", "a\"b\\c\nd\xFF\xC3\xA9\xE2\x82")).render();
  EXPECT_EQ(value(text, "x_num_requests_running", R"(,model_name="a\"b\\c\nd�é��"})"), 0) << text;
}

TEST(Metrics, APrefixMustStartAName) {
  for (const char* prefix : {"9_", "my-model_", "a b", "__", "é"}) {
    EXPECT_THROW(Metrics{config(prefix)}, Error) << prefix;
  }
  EXPECT_EQ(value(Metrics(config("")).render(), "num_requests_waiting"), 0);
}

TEST(Metrics, AScrapeNeverSeesHalfAnUpdate) {
  Metrics metrics(config());
  std::atomic<bool> scraping = true;
  const std::jthread engine([&] {
    for (int used = 0; scraping; used = (used + 1) % 50) {
      metrics.record_scheduler(
          {.used_blocks = used, .cached_blocks = used, .free_blocks = 100 - 2 * used});
    }
  });
  for (int scrape = 0; scrape < 300; ++scrape) {
    const std::string text = metrics.render();
    const auto blocks = [&](const char* state) { return value(text, "x_kv_cache_blocks", state); };
    EXPECT_EQ(blocks("\"used\"") + blocks("\"cached\"") + blocks("\"free\""), 100);
  }
  scraping = false;
}

}  // namespace
}  // namespace lockstep
