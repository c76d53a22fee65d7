#include "runtime/grammar/vocabulary.h"

#include <algorithm>

#include "core/text/detokenizer.h"
#include "core/text/pipeline.h"
#include "core/text/utf8.h"

namespace lockstep::grammar {

Vocabulary::Vocabulary(const Tokenizer& tokenizer, int size) : bytes(size), special(size) {
  std::vector<std::string> ordinary(size);
  const text::Pipeline& pipeline = text::pipeline_of(tokenizer);
  const text::Decoder& decoder = pipeline.decoder(/*verbatim=*/true);
  for (TokenId token = 0; token < size; ++token) {
    const auto spelling = pipeline.spelling(token, /*skip_special_tokens=*/false);
    if (!spelling) continue;
    bytes[token] = decoder.bytes_of(*spelling);
    special[token] = !pipeline.spelling(token, /*skip_special_tokens=*/true);
    if (special[token]) continue;
    ordinary[token] = bytes[token];
    if (utf8::valid_size(bytes[token]) < bytes[token].size()) continue;
    text::DecoderStream stream(decoder);
    stream.push(*spelling);
    stream.finish();
    if (std::string first = stream.take(); first != bytes[token])
      at_start.emplace(token, std::move(first));
  }
  index = xgrammar::TokenizerInfo(ordinary, xgrammar::VocabType::RAW, size, std::vector<TokenId>());

  // XGrammar takes a token that contains another for one that starts with it, and would skip valid
  // tokens. So its table of where each token's extensions end is made again.
  const auto& sorted = index.GetSortedDecodedVocab();
  auto& extensions_end = const_cast<std::vector<int32_t>&>(index.GetTrieSubtreeNodesRange());
  const int count = static_cast<int>(sorted.size());
  std::vector<int> prefixes;
  std::string_view previous;
  for (int i = 0; i < count; ++i) {
    const std::string_view token = sorted[i].second;
    const auto shared = std::ranges::mismatch(token, previous).in1 - token.begin();
    for (; !prefixes.empty() && std::ssize(sorted[prefixes.back()].second) > shared;
         prefixes.pop_back()) {
      extensions_end[prefixes.back()] = i;
    }
    extensions_end[i] = count;
    prefixes.push_back(i);
    shared_with_previous.push_back(static_cast<int>(shared));
    ++first_with_byte[static_cast<unsigned char>(token[0]) + 1];
    previous = token;
  }
  for (int byte = 0; byte < 256; ++byte) first_with_byte[byte + 1] += first_with_byte[byte];
}

}  // namespace lockstep::grammar
