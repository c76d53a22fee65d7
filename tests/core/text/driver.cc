// Lets pytest call the text code: a JSON request on each line of stdin, a reply on each of stdout.

#include <lockstep/error.h>

#include <chrono>
#include <ctime>
#include <iostream>
#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/text/detokenizer.h"
#include "core/text/load_tokenizer.h"

namespace lockstep {
namespace {

using Tokens = std::vector<TokenId>;

/// Bytes that need not be UTF-8 travel as a list of numbers.
std::string bytes_in(const Json& value) {
  if (value.is_string()) return value;
  const std::vector<uint8_t> bytes = value;
  return {bytes.begin(), bytes.end()};
}

class Driver {
 public:
  Json answer(const Json& request) {
    const std::string call = request.at("call");
    if (call == "parse_json") return to_text(parse_json(bytes_in(request.at("text")), "the text"));
    if (call == "read_json") return to_text(read_json_file(request.at("path").get<std::string>()));
    if (call == "load") return load(request);
    if (call == "seconds") return seconds(request);
    if (call == "cpu_seconds") return cpu_seconds(request.at("request"));
    if (call == "stream") return stream(request);
    if (call == "render") return tokenizer_->render_chat(chat_in(request));
    if (call == "encode_chat") return tokenizer_->encode_chat(chat_in(request));
    if (call == "encode") {
      return tokenizer_->encode(bytes_in(request.at("text")), request.value("special", true));
    }
    if (call == "decode") {
      return tokenizer_->decode(request.at("ids").get<Tokens>(), request.value("skip", false));
    }
    const std::string bytes = tokenizer_->token_bytes(request.at("id"));
    return std::vector<uint8_t>(bytes.begin(), bytes.end());
  }

 private:
  Json load(const Json& request) {
    const LoadedTokenizer loaded = load_tokenizer(request.at("folder").get<std::string>(),
                                                  request.value("template", std::string()));
    tokenizer_ = loaded.tokenizer;
    return {{"end_token", loaded.end_token ? Json(*loaded.end_token) : Json()},
            {"has_chat_template", tokenizer_->has_chat_template()},
            {"info", parse_json(tokenizer_->info_json(), "the information")}};
  }

  /// How long one load or one encode takes.
  Json seconds(const Json& request) {
    const std::string text = request.value("text", std::string());
    const auto start = std::chrono::steady_clock::now();
    if (request.contains("folder")) {
      tokenizer_ = load_tokenizer(request.at("folder").get<std::string>()).tokenizer;
    } else {
      tokenizer_->encode(text, true);
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  Json cpu_seconds(const Json& request) {
    const std::clock_t start = std::clock();
    if (request.at("call") == "encode") {
      tokenizer_->encode(request.at("text").get_ref<const std::string&>(), true);
    } else {
      answer(request);
    }
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  }

  Json stream(const Json& request) const {
    Detokenizer detokenizer(*tokenizer_, request.value("prompt", Tokens()),
                            request.value("skip", false));
    Json pieces;
    for (const TokenId id : request.at("ids").get<Tokens>()) pieces.push_back(detokenizer.push(id));
    const std::string held(detokenizer.held());
    pieces.push_back(detokenizer.finish());
    return {{"pieces", pieces}, {"held", held}};
  }

  static Chat chat_in(const Json& request) {
    return {.messages_json = to_text(request.at("messages")),
            .variables_json = request.contains("variables") ? to_text(request.at("variables")) : "",
            .add_generation_prompt = request.value("add_generation_prompt", false),
            .continue_final_message = request.value("continue_final_message", false)};
  }

  std::shared_ptr<const Tokenizer> tokenizer_;
};

void serve() {
  Driver driver;
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply["result"] = driver.answer(parse_json(line, "the request"));
    } catch (const Error& error) {
      reply = {{error.code() == ErrorCode::invalid_argument ? "refused" : "failed", error.what()}};
    }
    std::cout << reply.dump() << '\n' << std::flush;  // It throws on a string that is not UTF-8.
  }
}

}  // namespace
}  // namespace lockstep

int main() {
  try {
    std::ios::sync_with_stdio(false);
    lockstep::serve();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
