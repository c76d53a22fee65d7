#include "core/fail.h"
#include "runtime/c/models.h"
#include "runtime/c/requests.h"

using namespace lockstep;
using namespace lockstep::c;

// NOLINTNEXTLINE(readability-identifier-naming): the C API names it.
struct lockstep_parser {
  ChatParser parser;
};

namespace {

std::string_view text_of(const char* text, size_t length) {
  return {view(text, length, "text").data(), length};
}

PreparedChat prepare(const lockstep_tokenizer* tokenizer, const lockstep_chat* chat) {
  return need(tokenizer, "tokenizer").chats.prepare(chat_request(chat), {});
}

/// Hands over a vector or a string, with its length.
template <typename T, typename List>
void give(std::pair<T*&, size_t&> out, const List& items) {
  out.first = hand_over(items);
  out.second = items.size();
}

}  // namespace

lockstep_status lockstep_tokenizer_encode(const lockstep_tokenizer* tokenizer, const char* text,
                                          size_t length, bool add_special_tokens,
                                          lockstep_token** tokens, size_t* token_count) {
  return guard([&] {
    const auto out = results(tokens, "tokens", token_count, "token_count");
    give(out, need(tokenizer, "tokenizer").text->encode(text_of(text, length), add_special_tokens));
  });
}

lockstep_status lockstep_tokenizer_encode_chat(const lockstep_tokenizer* tokenizer,
                                               const lockstep_chat* chat, lockstep_token** tokens,
                                               size_t* token_count) {
  return guard([&] {
    const auto out = results(tokens, "tokens", token_count, "token_count");
    give(out, prepare(tokenizer, chat).request.prompt);
  });
}

lockstep_status lockstep_tokenizer_decode(const lockstep_tokenizer* tokenizer,
                                          const lockstep_token* tokens, size_t token_count,
                                          bool keep_special_tokens, char** text, size_t* length) {
  return guard([&] {
    const auto out = results(text, "text", length, "length");
    const auto ids = view(tokens, token_count, "tokens");
    give(out, need(tokenizer, "tokenizer").text->decode(ids, !keep_special_tokens));
  });
}

lockstep_status lockstep_tokenizer_bytes(const lockstep_tokenizer* tokenizer, lockstep_token token,
                                         char** bytes, size_t* length) {
  return guard([&] {
    const auto out = results(bytes, "bytes", length, "length");
    give(out, need(tokenizer, "tokenizer").text->token_bytes(token));
  });
}

lockstep_status lockstep_tokenizer_info(const lockstep_tokenizer* tokenizer, char** json) {
  return guard([&] {
    auto& out = result(json, "json");
    out = hand_over(need(tokenizer, "tokenizer").text->info_json());
  });
}

lockstep_status lockstep_parser_create(const lockstep_tokenizer* tokenizer,
                                       const lockstep_chat* chat, lockstep_parser** parser) {
  return guard([&] {
    auto& out = result(parser, "parser");
    out = new lockstep_parser{prepare(tokenizer, chat).parser};
  });
}

lockstep_status lockstep_parser_push(lockstep_parser* parser, const char* text, size_t length,
                                     int32_t finish_reason, lockstep_output** output) {
  return guard([&] {
    auto& out = result(output, "output");
    if (finish_reason < LOCKSTEP_FINISH_NONE || finish_reason > LOCKSTEP_FINISH_ERROR) {
      reject_field("finish_reason", "finish_reason is {}, but must be from {} to {}", finish_reason,
                   int{LOCKSTEP_FINISH_NONE}, int{LOCKSTEP_FINISH_ERROR});
    }
    Output piece;
    piece.text = text_of(text, length);
    piece.finish_reason = static_cast<FinishReason>(finish_reason);
    piece.last = finish_reason != LOCKSTEP_FINISH_NONE;
    Store store;
    out = hand_over(describe({parse(piece, need(parser, "parser").parser)}, store), store);
  });
}

void lockstep_parser_destroy(lockstep_parser* parser) { delete parser; }
