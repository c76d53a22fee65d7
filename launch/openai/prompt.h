#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/fields.h"
#include "launch/openai/model.h"

namespace lockstep::openai {

struct Prompt {
  std::vector<TokenId> tokens;
  std::optional<std::string> echo_text;  ///< What `echo` repeats, unless it is the tokens' text.
  std::vector<ResumedChoice> resume;     ///< If not empty, only these choices run.
  bool finished = false;                 ///< The client has all of its choices already.
  bool has_special_tokens = false;       ///< The tokenizer has put its own around the text.
  std::optional<uint64_t> seed;          ///< In place of the request's.
};

/// Reads and tokenizes `prompt`: a string, token ids, or a list of either.
std::vector<Prompt> read_prompts(const Model& model, const Fields& body);

/// Reads `messages` and the tools, renders them with the chat template, and tokenizes the result.
PreparedChat read_conversation(const Model& model, const Fields& body, SamplingParams sampling);

/// As in vLLM, a chat echoes only the message that the answer continues.
std::string read_chat_echo(const Fields& body);

/// Cuts the prompts as `truncate_prompt_tokens` and `truncation_side` say.
void truncate_prompts(const Model& model, const Fields& body, int max_tokens,
                      std::vector<Prompt>& prompts);

/// Shares out `resume_token_ids` among the prompts, which have `n` choices each.
void read_resume(const Fields& body, int n, std::vector<Prompt>& prompts);

}  // namespace lockstep::openai
