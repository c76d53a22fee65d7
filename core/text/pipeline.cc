#include "core/text/pipeline.h"

#include <algorithm>

#include "core/fail.h"
#include "core/text/bpe.h"
#include "core/text/control_tokens.h"
#include "core/text/unigram.h"
#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

/// Places in a word are 32-bit, and normalising may lengthen it.
constexpr size_t max_text_bytes = size_t{1} << 27;
constexpr size_t max_special_tokens = 1024;

/// Old files do not name their model.
std::string model_type(const TokenizerFile& file) {
  const Config model = file.settings()["model"];
  if (model.has("type")) return model["type"].as_text();
  if (model.has("merges")) return "BPE";
  if (model["vocab"].is_list()) return "Unigram";
  model.complain("has no type, merges or scores; only BPE and Unigram are supported");
}

std::unique_ptr<const Model> make_model(const TokenizerFile& file) {
  const std::string type = model_type(file);
  if (type == "BPE") return make_bpe(file);
  if (type == "Unigram") return make_unigram(file);
  file.settings()["model"]["type"].unsupported("BPE or Unigram");
}

/// From `["<s>", 0]`.
TokenId id_in_pair(const Config& pair) {
  const std::vector<Config> items = pair.items();
  if (items.size() != 2) pair.complain("must be a token and its id");
  return items[1].as_count();
}

}  // namespace

Pipeline::Pipeline(const TokenizerFile& file, const Amendments& amendments)
    : model_(make_model(file)),
      normalizer_(file.settings()["normalizer"]),
      pre_tokenizer_(amendments.pre_tokenizer ? amendments.pre_tokenizer
                                              : file.settings()["pre_tokenizer"]),
      decoder_(file.settings()["decoder"]) {
  add_tokens(file.settings()["added_tokens"], amendments);
  add_post_processor(file.settings()["post_processor"]);
  // Old BPE folders ask for it too, but there it only damages text, and `transformers` declines.
  if (amendments.cleans_up_spaces && model_type(file) != "BPE") decoder_.clean_up_spaces();
}

void Pipeline::add_tokens(const Config& listed, const Amendments& amendments) {
  // As in `tokenizers`, a new token takes the next id, whatever id the file gives it.
  TokenId next_id = model_->first_added_id();
  std::vector<TokenId> in_order;
  const auto add = [&](AddedToken token) {
    if (token.content.empty()) return;
    token.id = find(token.content).value_or(next_id);
    next_id = std::max(next_id, token.id + 1);
    if (added_ids_.emplace(token.content, token.id).second) in_order.push_back(token.id);
    AddedToken& entry = added_[token.id];
    token.special = token.special || entry.special;
    entry = std::move(token);
  };
  for (const Config& token : listed.items()) add(AddedToken::from(token, false));
  for (const AddedToken& token : amendments.replacing) add(token);
  for (const AddedToken& token : amendments.if_absent) {
    if (!added_ids_.contains(token.content)) add(token);
  }

  for (const TokenId id : in_order) {
    AddedToken& token = added_[id];
    if (token.normalized) token.content = normalizer_(token.content);
    (token.normalized ? normalized_tokens_ : raw_tokens_).add(token);
  }
}

void Pipeline::add_post_processor(const Config& setting) {
  if (!setting) return;
  const std::string type = setting["type"].as_text();
  if (type == "Sequence") {
    for (const Config& part : setting["processors"].items()) add_post_processor(part);
  } else if (type == "TemplateProcessing") {
    add_template(setting);
  } else if (type == "RobertaProcessing" || type == "BertProcessing") {
    prefix_.insert(prefix_.begin(), id_in_pair(setting["cls"]));
    suffix_.push_back(id_in_pair(setting["sep"]));
  } else if (type != "ByteLevel") {  // It changes only offsets.
    setting["type"].unsupported(
        "TemplateProcessing, RobertaProcessing, BertProcessing or ByteLevel");
  }
}

void Pipeline::add_template(const Config& setting) {
  std::vector<TokenId> before;
  int texts = 0;
  for (const Config& part : setting["single"].items()) {
    if (part.has("Sequence")) {
      ++texts;
      continue;
    }
    const Config ids = setting["special_tokens"][part["SpecialToken"]["id"].as_text()]["ids"];
    if (!ids) ids.complain("is missing");
    for (const Config& id : ids.items()) (texts == 0 ? before : suffix_).push_back(id.as_count());
    if (prefix_.size() + before.size() + suffix_.size() > max_special_tokens) {
      setting.complain(fmt::format("adds more than {} tokens to a text", max_special_tokens));
    }
  }
  if (texts != 1) setting["single"].complain("must hold the text exactly once");
  prefix_.insert(prefix_.begin(), before.begin(), before.end());
}

std::vector<TokenId> Pipeline::encode(std::string_view text, bool add_special_tokens,
                                      const ControlTokens* controls) const {
  if (text.size() > max_text_bytes) {
    reject("the text has {} bytes, but the tokenizer takes at most {}; shorten it", text.size(),
           max_text_bytes);
  }
  utf8::require_valid(text, "the text");

  std::vector<TokenId> tokens;
  if (add_special_tokens) tokens = prefix_;
  const std::function on_token = [&](TokenId id) { tokens.push_back(id); };
  const OnPiece on_word = [&](Piece word) {
    controls ? encode_as_text(word.text, *controls, tokens) : model_->encode(word.text, tokens);
  };
  const OnPiece on_text = [&](Piece piece) { pre_tokenizer_.split(piece, on_word); };
  split_at_added(text, on_token, [&](Piece piece) {
    controls ? controls->unmask(piece, on_token, on_text) : on_text(piece);
  });
  if (add_special_tokens) tokens.insert(tokens.end(), suffix_.begin(), suffix_.end());
  return tokens;
}

void Pipeline::split_at_added(std::string_view text, const std::function<void(TokenId)>& on_token,
                              const OnPiece& on_text) const {
  raw_tokens_.split({.text = text, .starts_input = true}, on_token, [&](Piece raw) {
    normalized_tokens_.split({normalizer_(raw.text), raw.starts_input}, on_token, on_text);
  });
}

// A vocabulary may list a control token too, as T5's does. Its characters then go one by one.
void Pipeline::encode_as_text(std::string_view word, const ControlTokens& controls,
                              std::vector<TokenId>& tokens) const {
  const auto first = std::ssize(tokens);
  model_->encode(word, tokens);
  const auto is_control = [&](TokenId token) { return controls.contains(token); };
  if (std::none_of(tokens.begin() + first, tokens.end(), is_control)) return;

  const std::vector<TokenId> given(tokens.begin() + first, tokens.end());
  tokens.resize(first);
  std::unordered_map<TokenId, bool> is_spelled;  // The unknown token stands for other text too.
  for (const TokenId token : given) {
    const std::string_view spelling = model_->vocabulary().spelling(token).value_or("");
    const auto [spelled, is_new] = is_spelled.try_emplace(token, false);
    if (is_new && is_control(token)) spelled->second = word.find(spelling) != std::string::npos;
    if (spelled->second) {
      utf8::for_each(spelling,
                     [&](char32_t, std::string_view one) { model_->encode(one, tokens); });
    } else {
      tokens.push_back(token);
    }
  }
}

std::optional<TokenId> Pipeline::find(const std::string& spelling) const {
  const auto added = added_ids_.find(spelling);
  return added == added_ids_.end() ? model_->vocabulary().find(spelling) : added->second;
}

std::optional<std::string_view> Pipeline::spelling(TokenId id, bool skip_special_tokens) const {
  const auto added = added_.find(id);
  if (added == added_.end()) return model_->vocabulary().spelling(id);
  if (added->second.special && skip_special_tokens) return std::nullopt;
  return added->second.content;
}

}  // namespace lockstep::text
