// Parts: tokenizer.json, a text, tokenizer_config.json, then special_tokens_map.json.

#include "core/text/detokenizer.h"
#include "core/text/load_tokenizer.h"
#include "core/text/utf8.h"
#include "tests/fuzz/fuzz.h"

namespace lockstep::fuzz {
namespace {

bool is_utf8(std::string_view text) { return utf8::repaired(text) == text; }

void check_decoding(const Tokenizer& tokenizer, const std::vector<TokenId>& tokens, bool skip) {
  Detokenizer stream(tokenizer, {}, skip);
  std::string joined;
  const auto add = [&](const std::string& piece) {
    require(is_utf8(piece), "each piece of a stream is UTF-8");
    joined += piece;
  };
  for (const TokenId token : tokens) {
    add(stream.push(token));
    tokenizer.token_bytes(token);
  }
  add(stream.finish());
  require(joined == tokenizer.decode(tokens, skip), "a stream joins to the whole text");
}

void run(Parts parts) {
  static const Folder folder;
  folder.put("tokenizer.json", parts.next());
  const std::string_view text = parts.next();
  folder.put("tokenizer_config.json", parts.next());
  folder.put("special_tokens_map.json", parts.next());
  accepts([&] {
    const auto tokenizer = load_tokenizer(folder.path()).tokenizer;
    // A model may sample ids in any order, and ids that the tokenizer lacks.
    std::vector<TokenId> sampled;
    for (const char byte : text) sampled.push_back(static_cast<uint8_t>(byte) % 40 - 1);
    check_decoding(*tokenizer, sampled, text.size() % 2 == 0);
    check_decoding(*tokenizer, tokenizer->encode(text, true), false);
  });
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::run({data, size});
  return 0;
}
