#pragma once

namespace lockstep::openai {

/// JSON has no minus infinity, so log-probabilities stop at -9999, as at OpenAI and in vLLM. A
/// float32 is written as the double of the same value, so that it reads back exactly as either.
inline double finite(float logprob) { return logprob > -9999 ? logprob : -9999.0; }

}  // namespace lockstep::openai
