#include <dlpack/dlpack.h>
#include <gtest/gtest.h>
#include <lockstep/engine.h>

#include <future>
#include <stdexcept>

#include "tests/runtime/tiny_model.h"

namespace lockstep {
namespace {

/// The public API, on two ranks of a made-up model.
class EngineApi : public testing::Test {
 protected:
  EngineApi() { options.num_blocks = 0; }

  /// A request whose last output fulfils `last`.
  static Request request_for(int max_tokens, std::promise<Output>& last) {
    return {.prompt = {1, 2, 3},
            .sampling = {.max_tokens = max_tokens},
            .on_output = [&last](Output output) {
              if (output.last) last.set_value(std::move(output));
            }};
  }

  static ErrorCode refusal_of(Engine& engine, Request request) {
    try {
      engine.submit(std::move(request));
    } catch (const Error& error) {
      return error.code();
    }
    throw std::logic_error("the request was accepted");
  }

  TinyModel model;
  EngineOptions options = model.options(2);
  static constexpr int kEndless = 60000;
};

TEST_F(EngineApi, ARequestStartsOnlyOnTheWeightsThatItNames) {
  Engine engine(options);
  const ModelInfo& before = engine.info();
  engine.pause(PauseMode::keep);
  std::promise<Output> named;
  std::promise<Output> unnamed;
  Request request = request_for(2, named);
  request.fingerprint = before.fingerprint;
  engine.submit({request, request_for(2, unnamed)});

  std::vector<float> values(TinyModel::kHidden, 3);
  int64_t shape = TinyModel::kHidden;
  const DLTensor norm{.data = values.data(),
                      .device = {kDLCPU, 0},
                      .ndim = 1,
                      .dtype = {kDLFloat, 32, 1},
                      .shape = &shape};
  engine.update_weights(std::vector<NamedTensor>{{"model.norm.weight", &norm}});
  engine.resume();
  EXPECT_NE(engine.info().fingerprint, before.fingerprint);
  EXPECT_NE(engine.info().stamps, before.stamps);
  EXPECT_EQ(named.get_future().get().finish_reason, FinishReason::error);
  EXPECT_EQ(unnamed.get_future().get().finish_reason, FinishReason::length);
  EXPECT_EQ(refusal_of(engine, request), ErrorCode::unavailable);
}

TEST_F(EngineApi, APausedRequestIsNoWorkUntilADrain) {
  options.own_thread = false;
  Engine engine(options);
  const RequestId id = engine.submit({.prompt = {1, 2, 3}, .sampling = {.max_tokens = 5}});
  EXPECT_TRUE(engine.step());
  engine.set_paused(id, true);
  EXPECT_FALSE(engine.step());
  EXPECT_EQ(engine.poll(id).size(), 1);
  engine.drain();
  EXPECT_EQ(engine.poll(id).size(), 4);
}

TEST_F(EngineApi, CancellingReleasesTheBlocks) {
  std::promise<Output> last;
  Engine engine(options);
  engine.cancel(engine.submit(request_for(kEndless, last)));
  EXPECT_EQ(last.get_future().get().finish_reason, FinishReason::cancelled);
  EXPECT_EQ(engine.stats().used_blocks, 0);
}

TEST_F(EngineApi, DestroyingItEndsEveryRequest) {
  std::promise<Output> last;
  Engine(options).submit(request_for(kEndless, last));
  EXPECT_EQ(last.get_future().get().finish_reason, FinishReason::cancelled);
}

TEST_F(EngineApi, DrainingFinishesWhatWasAcceptedAndRefusesTheRest) {
  std::promise<Output> last;
  Engine engine(options);
  engine.submit(request_for(50, last));
  engine.drain();
  std::future<Output> output = last.get_future();
  ASSERT_EQ(output.wait_for(std::chrono::seconds(0)), std::future_status::ready);
  EXPECT_EQ(output.get().finish_reason, FinishReason::length);
  EXPECT_EQ(refusal_of(engine, {.prompt = {1}}), ErrorCode::unavailable);
}

TEST_F(EngineApi, AFullQueueRefuses) {
  options.max_num_seqs = 1;
  options.max_queued_requests = 1;
  std::promise<void> running;
  Engine engine(options);
  engine.submit(
      Request{.prompt = {1}, .on_output = [&running, first = true](const Output&) mutable {
                if (std::exchange(first, false)) running.set_value();
              }});
  running.get_future().wait();
  engine.submit(Request{.prompt = {1}});
  EXPECT_EQ(refusal_of(engine, {.prompt = {1}}), ErrorCode::overloaded);
}

TEST_F(EngineApi, ACallbackThatThrowsEndsOnlyItsOwnRequest) {
  std::promise<Output> last;
  Engine engine(options);
  engine.submit(
      Request{.prompt = {1}, .on_output = [](const Output&) { throw std::runtime_error("no"); }});
  engine.submit(request_for(5, last));
  engine.drain();
  EXPECT_EQ(last.get_future().get().finish_reason, FinishReason::length);
  EXPECT_EQ(engine.stats().used_blocks, 0);
}

TEST_F(EngineApi, SinksThatThrowChangeNoAnswer) {
  const Request request{.prompt = made_up_prompt(40), .sampling = fussy_sampling(5)};
  Engine plain(options);
  int messages = 0;
  options.log = [&](LogLevel, std::string_view) { throw ++messages; };
  options.on_cache_events = [](auto) { throw std::runtime_error("no"); };
  Engine engine(options);
  const int while_loading = messages;
  engine.submit(Request{.prompt = {1}, .on_output = [](const Output&) { throw 1; }});
  EXPECT_EQ(answers_of(engine, request), answers_of(plain, request));
  engine.drain();
  EXPECT_GT(while_loading, 0);
  EXPECT_GT(messages, while_loading);
  EXPECT_EQ(engine.stats().failure, "");
}

}  // namespace
}  // namespace lockstep
