#include "runtime/worker/draft_choice.h"

#include <algorithm>
#include <cstdlib>

#include "core/fail.h"
#include "parallel/transport/agreement.h"
#include "runtime/models/families/mtp.h"
#include "runtime/models/families/registry.h"
#include "runtime/models/model.h"
#include "runtime/worker/settings.h"

namespace lockstep {
namespace {

/// Makers pad one tokenizer's vocabulary differently for each size of model.
constexpr int kMostPadding = 256;

void check_draft_model(const ModelSpec& draft, const ModelSpec& target) {
  if (draft.encoder || target.encoder) {
    reject("{} is an encoder-decoder, which neither drafts nor has a draft model; use ngram",
           (target.encoder ? target : draft).family);
  }
  if (std::abs(draft.vocab_size - target.vocab_size) > kMostPadding) {
    reject("it has {} tokens, but the model has {}; use one with the model's vocabulary",
           draft.vocab_size, target.vocab_size);
  }
  const std::vector<CacheNeed> caches = ModelShard(draft, {}).needs.caches;
  if (std::ranges::max(caches, {}, &CacheNeed::state_size).state_size > 0) {
    reject(
        "{} keeps a recurrent state, from which a rejected draft cannot be taken back; use a "
        "model without one, or the method mtp",
        draft.family);
  }
}

bool can_be_shared(const ModelSpec& draft, int ranks) {
  const auto has_heads = [&](const AttentionSpec& one) { return one.shape.query_heads >= ranks; };
  const auto has_latent_heads = [&](const LatentAttentionSpec& one) { return one.heads >= ranks; };
  return std::ranges::all_of(each<AttentionSpec>(draft.decoder), has_heads) &&
         std::ranges::all_of(each<LatentAttentionSpec>(draft.decoder), has_latent_heads);
}

/// Unless it is told otherwise, float weights are quantised as the target's are.
Quantization choose_draft_quantization(const EngineOptions& options, const ModelSpec& draft,
                                       const ModelSpec& target) {
  const EngineOptions own = draft_model_options(options);
  if (!own.quantization.empty()) return choose_quantization(own, draft);
  return draft.is_quantized() ? Quantization::none : choose_quantization(options, target);
}

}  // namespace

SpeculativeConfig given_speculation(const EngineOptions& options) {
  return parse_speculative_config(options.speculative_config).value_or(SpeculativeConfig());
}

EngineOptions draft_model_options(const EngineOptions& options) {
  const SpeculativeConfig config = given_speculation(options);
  return {.model = config.model,
          .revision = config.revision,
          .load_format = options.load_format,
          .skip_tokenizer_init = true,
          .quantization = config.quantization,
          .log = options.log,
          .progress = options.progress,
          .download_dir = options.download_dir};
}

void as_draft_model(const std::function<void()>& work) {
  const auto message = [](const Error& error) {
    return fmt::format("the draft model of --speculative-config: {}", error.what());
  };
  try {
    work();
  } catch (const AgreedError& error) {
    throw AgreedError(error.code(), message(error));
  } catch (const Error& error) {
    throw Error(error.code(), message(error));
  }
}

DraftSpec choose_draft(const EngineOptions& options, const ModelSpec& target,
                       const std::filesystem::path& folder, Mesh mesh) {
  const SpeculativeConfig config = given_speculation(options);
  if (config.tensor_parallel_size > 1 && config.tensor_parallel_size != mesh.width) {
    reject(
        "--speculative-config has draft_tensor_parallel_size {}, but a stage has {} rank(s); use "
        "that number, or 1",
        config.tensor_parallel_size, mesh.width);
  }
  DraftSpec draft{.staged = mesh.stages > 1};
  if (config.method == DraftMethod::mtp) {
    draft.model = mtp_head_of(target);
    draft.share_vocabulary(target);
    draft.quantization = choose_quantization(options, target);
    return draft;
  }
  as_draft_model([&] {
    draft.model = read_model_spec(folder, options.max_model_len);
    check_draft_model(draft.model, target);
    draft.quantization = choose_draft_quantization(options, draft.model, target);
  });
  draft.alone = mesh.width > 1 &&
                (config.tensor_parallel_size == 1 || !can_be_shared(draft.model, mesh.width));
  return draft;
}

}  // namespace lockstep
