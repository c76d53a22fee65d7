#include "core/checkpoint/hub.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <utility>

#include "core/checkpoint/download.h"
#include "core/checkpoint/hub_cache.h"
#include "core/checkpoint/hub_client.h"
#include "core/checkpoint/weight_files.h"
#include "core/fail.h"
#include "core/fields.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigFile = "config.json";
constexpr const char* kTokenizerFile = "tokenizer.json";

bool is_name(std::string_view text) {
  const auto is_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !text.empty() && is_word(text.front()) && is_word(text.back()) &&
         std::ranges::all_of(text, [&](char c) { return is_word(c) || c == '-' || c == '.'; });
}

bool is_hub_name(std::string_view model) {
  const size_t slash = model.find('/');
  return is_name(model.substr(0, slash)) &&
         (slash == model.npos || is_name(model.substr(slash + 1)));
}

/// The file by which a folder is known.
const char* first_file(const ModelRequest& request) {
  if (request.adapter) return kAdapterConfigFile;
  return request.config ? kConfigFile : "tokenizer_config.json";
}

bool is_multimodal(const fs::path& snapshot) {
  try {
    return Config(snapshot / kConfigFile).has("text_config");
  } catch (const Error&) {
    return false;  // Loading says why, unless a newer commit has mended it.
  }
}

/// Calls `obtain` for each file that a request needs, and returns the first that is required and
/// that it could not obtain. The optional files of a group come first, so that a snapshot with
/// the required ones is never half fetched.
std::optional<std::string> first_missing(const ModelRequest& request, const fs::path& snapshot,
                                         const std::function<bool(const std::string&)>& obtain) {
  if (request.adapter) {
    if (!obtain(kAdapterConfigFile)) return kAdapterConfigFile;
    return obtain(kAdapterWeightsFile) ? std::nullopt
                                       : std::optional<std::string>(kAdapterWeightsFile);
  }
  for (const char* file : {"generation_config.json", kQuantizationFile}) obtain(file);
  if (!obtain(kConfigFile) && request.config) return kConfigFile;
  if (request.tokenizer) {
    for (const char* file : {"tokenizer_config.json", "special_tokens_map.json",
                             "chat_template.jinja", "additional_chat_templates/tool_use.jinja"}) {
      obtain(file);
    }
    if (is_multimodal(snapshot)) obtain("chat_template.json");
    if (!obtain(kTokenizerFile) && !obtain("tiktoken.model")) return kTokenizerFile;
  }
  if (!request.weights) return std::nullopt;
  if (!fs::exists(snapshot / kWeightsIndexFile) && obtain(kWeightsFile)) return std::nullopt;
  if (!obtain(kWeightsIndexFile)) return kWeightsFile;
  const TensorFilter unread = request.unread ? request.unread(snapshot) : nullptr;
  for (const auto& [shard, tensors] : read_weights_index(snapshot / kWeightsIndexFile, unread)) {
    if (!obtain(shard)) return shard;
  }
  return std::nullopt;
}

HubSettings settings_for(const ModelRequest& request) {
  HubSettings settings = HubSettings::from_environment();
  if (!request.cache.empty()) settings.cache = request.cache;
  return settings;
}

class HubModel {
 public:
  explicit HubModel(const ModelRequest& request)
      : request_(request),
        revision_(request.revision.empty() ? "main" : request.revision),
        settings_(settings_for(request)),
        cache_(settings_.cache, request.model) {
    if (!stays_inside(revision_)) reject("--revision {} is not a branch, tag or commit", revision_);
  }

  fs::path find() {
    const std::optional<std::string> cached = cache_.commit_of(revision_);
    const auto [missing, wanting, sure] = cached ? survey(request_, *cached) : Survey{kConfigFile};
    if (!missing && (settings_.offline || (sure && !wanting && is_commit(revision_)))) {
      return as_it_is(*cached);
    }
    if (settings_.offline) {
      reject(
          "there is no folder {}, and the cache in {} has no {} of that model at revision {}; "
          "unset HF_HUB_OFFLINE to download it",
          request_.model, settings_.cache.string(), cached ? *missing : "whole copy", revision_);
    }
    if (missing) return fetch();
    try {
      if (!wanting) fallback_ = cached;
      return fetch();
    } catch (const std::runtime_error& error) {
      if (survey(request_, *cached).wanting) throw;
      request_.log.warn("using the cached {}, since it could not be brought up to date: {}",
                        request_.model, error.what());
      return cache_.snapshot(*cached);
    }
  }

 private:
  struct Survey {
    std::optional<std::string> missing;  ///< A file that is required.
    std::optional<std::string> wanting;  ///< One that the hub offers, required or not.
    bool sure = true;                    ///< False if the hub may offer a file that is not there.
  };

  /// Another program may have filled the snapshot, in any order, and may not have finished.
  Survey survey(const ModelRequest& request, const std::string& commit) const {
    const fs::path snapshot = cache_.snapshot(commit);
    Survey found;
    found.missing = first_missing(request, snapshot, [&](const std::string& file) {
      if (fs::exists(snapshot / file)) return true;
      const std::optional<bool> offered = cache_.is_offered(commit, file);
      if (!offered) found.sure = false;
      if (offered.value_or(false)) found.wanting = file;
      return false;
    });
    return found;
  }

  fs::path as_it_is(const std::string& commit) const {
    if (const std::optional<std::string> file = survey(request_, commit).wanting) {
      reject(
          "the cached {} has no {}, though the hub does, so its answers could be wrong; run once "
          "with the hub in reach to fetch it, or to do without it, give the folder {}",
          request_.model, *file, cache_.snapshot(commit).string());
    }
    return cache_.snapshot(commit);
  }

  /// The request, and whatever else the commit in use can serve.
  ModelRequest served_so_far() const {
    ModelRequest served = request_;
    const std::optional<std::string> old = cache_.commit_of(revision_);
    for (const auto part : {&ModelRequest::weights, &ModelRequest::tokenizer}) {
      ModelRequest wider = request_;
      wider.*part = true;
      served.*part |= old && !survey(wider, *old).missing;
    }
    return served;
  }

  fs::path fetch() {
    client_.emplace(settings_);
    const char* first = first_file(request_);
    const HubReply config = ask(revision_, first);
    if (!config.ok()) refuse(config, first);
    const std::string commit = config.header("x-repo-commit");
    if (commit != fallback_) fallback_.reset();

    fs::path snapshot = cache_.snapshot(commit);
    const auto get = [&](const std::string& file) {
      const bool found = obtain(commit, file);
      if (found && file == kConfigFile && !fallback_ && request_.vet) request_.vet(snapshot);
      return found;
    };
    if (const auto missing = first_missing(request_, snapshot, get))
      reject_incomplete(commit, *missing);
    // New weights always take over, so the tokenizer comes along if the old ones had it.
    const ModelRequest served = served_so_far();
    if (request_.weights && served.tokenizer && !request_.tokenizer)
      first_missing(served, snapshot, get);
    // Last, so that an interrupted update, or one without weights, leaves the old snapshot in use.
    if (request_.weights || !survey(served, commit).missing) cache_.set_commit(revision_, commit);
    return snapshot;
  }

  HubReply ask(const std::string& revision, const std::string& file) {
    const std::string url = client_->file_url(request_.model, revision, file);
    Backoff backoff(request_.log);
    HubReply reply = client_->head(url, fallback_ ? settings_.check_seconds : 0);
    while (!fallback_ && backoff.wait(reply, file)) reply = client_->head(url);
    if (reply.ok() && !is_commit(reply.header("x-repo-commit"))) {
      fail(
          "{} did not answer as a model hub does: it named no commit for {}; check HF_ENDPOINT, "
          "and whether a proxy or the network wants you to sign in",
          settings_.endpoint, file);
    }
    return reply;
  }

  /// Puts a file into its snapshot, or returns false if the commit has none of that name.
  bool obtain(const std::string& commit, const std::string& file) {
    if (fs::exists(cache_.snapshot(commit) / file)) return true;
    if (!cache_.is_offered(commit, file).value_or(true)) return false;
    const HubReply reply = ask(commit, file);
    if (reply.status == 404) {
      // A mirror's bare 404 may only mean that it has no copy.
      if (reply.header("x-error-code") == "EntryNotFound") cache_.note_offered(commit, file, false);
      return false;
    }
    if (!reply.ok()) refuse(reply, file);

    const std::string etag = etag_of(reply);
    const std::optional<uint64_t> size =
        reply.number(reply.headers.contains("x-linked-size") ? "x-linked-size" : "content-length");
    if (!is_name(etag) || !size) {
      fail("{} gave no usable ETag and size for {}; check HF_ENDPOINT", settings_.endpoint, file);
    }
    // A mirror's own ETag is too little to tell a file from a proxy's page.
    if (is_checksum(etag)) cache_.note_offered(commit, file, true);
    const fs::path blob = cache_.blob(commit, file, etag);
    download(*client_, {.name = file,
                        .url = client_->file_url(request_.model, commit, file),
                        .blob = blob,
                        .size = *size,
                        .log = request_.log,
                        .progress = request_.progress});
    cache_.link(commit, file, blob);
    return true;
  }

  static std::string etag_of(const HubReply& reply) {
    std::string etag =
        reply.header(reply.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
    if (etag.starts_with("W/")) etag.erase(0, 2);
    std::erase(etag, '"');
    return etag;
  }

  [[noreturn]] void refuse(const HubReply& reply, const std::string& file) const {
    const std::string& model = request_.model;
    const std::string code = reply.header("x-error-code");
    const char* login = settings_.token.empty() ? "set HF_TOKEN or run `hf auth login`"
                                                : "check that your token may read it";
    if (settings_.anonymous) login = "unset HF_HUB_DISABLE_IMPLICIT_TOKEN to send a token";
    if (code == "RevisionNotFound")
      reject("{} has no revision {} ({})", model, revision_, reply.failure);
    if (code == "EntryNotFound") reject("{} has no {}, so it cannot be loaded", model, file);
    if (code == "GatedRepo") {
      reject("{} is gated ({}); accept its terms at {}/{}, and {}", model, reply.failure,
             settings_.endpoint, model, login);
    }
    if (reply.status == 401 || reply.status == 403 || reply.status == 404) {
      reject(
          "there is no folder {}, and {} does not offer a model of that name at revision {} "
          "({} for {}); check the spelling, or if it is private, {}",
          model, settings_.endpoint, revision_, reply.failure, file, login);
    }
    if (fallback_) fail("{}: {}", settings_.endpoint, reply.failure);
    if (reply.status == 429) {
      fail("{} has had too many requests ({} for {}); try again later, or {}", settings_.endpoint,
           reply.failure, file, settings_.token.empty() ? login : "check your account's quota");
    }
    fail(
        "there is no folder {}, and its {} cannot be fetched from {}: {}; check the network, or "
        "give a model folder",
        model, file, settings_.endpoint, reply.failure);
  }

  [[noreturn]] void reject_incomplete(const std::string& commit, const std::string& file) {
    if (file == kWeightsFile) {
      for (const char* pickle : kPickleFiles) {
        if (ask(commit, pickle).ok()) reject_pickled_weights(request_.model);
      }
    }
    reject("{} has no {} at revision {}{}", request_.model, file, revision_,
           file == kTokenizerFile ? "; use --skip-tokenizer-init to work with token ids" : "");
  }

  const ModelRequest& request_;
  const std::string revision_;
  const HubSettings settings_;
  const HubCache cache_;
  std::optional<HubClient> client_;
  /// A commit that is complete in the cache. While it would do, the hub gets one brief try.
  std::optional<std::string> fallback_;
};

}  // namespace

fs::path find_model(const ModelRequest& request) {
  const std::string& model = request.model;
  if (model.empty()) reject("no model was named; give a folder or a hub name");
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) return model;
  if (fs::exists(status)) {
    reject("{} is a file; give the folder that holds the model's {}", model,
           request.adapter ? kAdapterConfigFile : kConfigFile);
  }
  if (!is_hub_name(model)) reject("cannot open the model folder {}: {}", model, error.message());
  try {
    return HubModel(request).find();
  } catch (const fs::filesystem_error& failure) {
    fail("cannot use {} in the model cache: {}; set {} to put the cache elsewhere",
         failure.path1().string(), failure.code().message(),
         request.cache.empty() ? "HF_HOME" : "--download-dir");
  }
}

fs::path find_same_model(const fs::path& found, ModelRequest request) {
  if (found != request.model) {
    const auto is_there = [&](const std::string& file) {
      std::error_code unseen;
      return fs::exists(found / file, unseen);
    };
    if (!first_missing(request, found, is_there)) return found;
    request.revision = found.filename();
  }
  return find_model(request);
}

}  // namespace lockstep
