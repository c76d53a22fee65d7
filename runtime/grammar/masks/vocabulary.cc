#include "runtime/grammar/masks/vocabulary.h"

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
  index = index_tokens(ordinary);

  std::string_view previous;
  for (const auto& [id, token] : index.GetSortedDecodedVocab()) {
    const auto shared = std::ranges::mismatch(token, previous).in1 - token.begin();
    shared_with_previous.push_back(static_cast<int>(shared));
    longest = std::max(longest, token.size());
    ++first_with_byte[static_cast<unsigned char>(token[0]) + 1];
    previous = token;
  }
  for (int byte = 0; byte < 256; ++byte) first_with_byte[byte + 1] += first_with_byte[byte];
}

}  // namespace lockstep::grammar
