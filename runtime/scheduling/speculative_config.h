#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

enum class DraftMethod { none, ngram, draft_model, mtp };

/// `--speculative-config`, with its defaults filled in.
struct SpeculativeConfig {
  DraftMethod method = DraftMethod::none;
  int max_drafts = 0;    ///< For one sequence in one step: `num_speculative_tokens`.
  bool adaptive = true;  ///< Whether it drafts fewer where they would not pay.
  /// The shortest run of tokens that text lookup follows, and the longest that it looks for.
  int lookup_min = 0;
  int lookup_max = 0;

  // Of a draft model.
  std::string model;
  std::string revision;
  std::string quantization;
  int tensor_parallel_size = 0;  ///< 0 if it was not given.

  bool runs_model() const {
    return method == DraftMethod::draft_model || method == DraftMethod::mtp;
  }
};

/// Nothing for an empty text, which leaves the choice to the engine. Throws for a wrong one.
std::optional<SpeculativeConfig> parse_speculative_config(std::string_view json);

/// Text lookup, as it runs unasked.
SpeculativeConfig default_lookup();

}  // namespace lockstep
