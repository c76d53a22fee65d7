// Export and import. What needs no block is done on the caller's thread.

#include <algorithm>
#include <exception>
#include <new>

#include "core/fail.h"
#include "kvcache/host_tier.h"
#include "parallel/transport/agreement.h"
#include "runtime/engine/cache_file.h"
#include "runtime/engine/engine_impl.h"

namespace lockstep {
namespace {

using Way = CacheTransfer::Way;

/// Only its salts and its adapter count.
Task identity_of(const Request& request, const Admission& admission) {
  if (admission.model.encoder_decoder) {
    reject("an encoder-decoder's cache cannot be exported or imported; submit the request itself");
  }
  if (!request.prompt_embeds.empty()) {
    reject_field("prompt_embeds", "only the cache of tokens can move; leave out prompt_embeds");
  }
  Request named{.prompt = {0}, .sampling = {.max_tokens = 1}, .cache_salt = request.cache_salt};
  named.lora = request.lora;
  return make_task(named, admission);
}

/// Of several choices, the one that has got furthest.
std::vector<TokenId> tokens_of(const Request& request) {
  std::vector<TokenId> tokens = request.prompt;
  const auto longest = std::ranges::max_element(
      request.resume, {}, [](const ResumedChoice& choice) { return choice.tokens.size(); });
  if (longest != request.resume.end()) {
    tokens.insert(tokens.end(), longest->tokens.begin(), longest->tokens.end());
  }
  return tokens;
}

std::string_view lora_name(const Task& task) {
  return task.lora ? std::string_view(task.lora->info.name) : std::string_view();
}

/// One turn of the engine, in which no step runs.
class CacheTurn {
 public:
  CacheTurn(TensorParallelExecutor& executor, EngineCore& core, std::unique_lock<std::mutex>& held,
            std::vector<CacheNeed>& whole_caches)
      : executor_(executor),
        core_(core),
        held_(held),
        settings_(executor.worker().settings()),
        layout_(settings_.cache),
        caches_(whole_caches) {}

  /// Returns what `work` refused. What the ranks cannot go on after is thrown.
  std::exception_ptr run(const std::function<void(CacheTurn&)>& work) {
    core_.finish_steps(held_);
    std::exception_ptr refusal;
    try {
      prepare();
      work(*this);
    } catch (const std::bad_alloc&) {
      if (ranks_busy_) throw;
      refusal = std::make_exception_ptr(
          Error(ErrorCode::failed, "the host ran out of memory for the cache; free some"));
    } catch (const Error&) {
      if (ranks_busy_) throw;
      refusal = std::current_exception();
    }
    core_.finish_steps(held_);  // For the cache events and the figures.
    return refusal;
  }

  /// Returns its number of tokens. The file lacks its checksum.
  int write(const Prefix& prefix, std::string& file) {
    CacheTransfer transfer;
    core_.change_cache(
        [&](BlockTables& tables) { transfer.blocks = tables.mover().locate(prefix); });
    const int blocks = transfer.blocks.empty() ? 0 : transfer.blocks.back().index + 1;
    const int count = blocks * layout_.block_size;
    const CacheFileLayout layout = lay_out_file(
        {.fingerprint = executor_.info().fingerprint,
         .salt = digest_salt(prefix.salt),
         .tokens = {prefix.tokens.begin(), prefix.tokens.begin() + count},
         .caches = caches_,
         .type = settings_.cache_type,
         .positions = [&](int cache) { return count - first_position(cache, blocks); }});
    file = layout.head;
    file.resize(layout.size);
    transfer.tensors = layout.tensors;
    call_ranks(Way::out, transfer, file.data());
    return count;
  }

  /// The same. The prefix is the file's.
  int read(const CacheFile& file, std::string_view bytes, Prefix prefix) {
    if (const std::string& own = executor_.info().fingerprint; file.fingerprint() != own) {
      reject_field("cache",
                   "the cache is of another model, number format or instruction set: its "
                   "fingerprint is {:.200}, and this engine's is {}; give both engines the same, "
                   "and the same tokenizer, generation config and --logprobs-mode",
                   file.fingerprint(), own);
    }
    CacheTransfer transfer{.tensors = file.tensors(caches_, settings_.cache_type)};
    const int blocks = static_cast<int>(prefix.tokens.size()) / layout_.block_size;
    const int count = blocks * layout_.block_size;
    for (const CacheTensor& tensor : transfer.tensors) {
      const bool fits = caches_[tensor.cache].state_size > 0
                            ? count == std::ssize(prefix.tokens)
                            : tensor.first_position <= first_position(tensor.cache, blocks);
      if (fits) continue;
      reject_field("cache",
                   "the cache's windows or recurrent states do not end where this engine's blocks "
                   "of {} tokens do; give both engines the same --block-size",
                   layout_.block_size);
    }
    core_.change_cache([&](BlockTables& tables) { transfer.blocks = insert(tables, prefix); });
    try {
      // The ranks only read it.
      call_ranks(Way::in, transfer, const_cast<char*>(bytes.data()));
    } catch (...) {
      core_.change_cache([&](BlockTables& tables) { tables.mover().discard(transfer.blocks); });
      throw;
    }
    return count;
  }

 private:
  void prepare() {
    if (!executor_.worker().is_awake()) {
      throw Error(ErrorCode::unavailable,
                  "the engine is asleep, or lacks weights, and has no cache");
    }
    core_.change_cache([](const BlockTables& tables) {
      if (tables.caches_prefixes()) return;
      reject("a cache moves by way of the prefix cache; leave out --no-enable-prefix-caching");
    });
    if (!caches_.empty()) return;
    const ModelShard whole(executor_.worker().spec(), {.format = settings_.weights});
    caches_.assign(whole.needs.caches.begin(), whole.needs.caches.end() - whole.needs.draft_caches);
  }

  /// That of a cache, for a hit of so many blocks. A window that has no group counts as the widest.
  int first_position(int cache, int blocks) const {
    const auto group =
        std::ranges::find(layout_.groups, caches_[cache].positions.window, &CacheGroup::window);
    if (group == layout_.groups.end()) return 0;
    const auto index = static_cast<int>(group - layout_.groups.begin());
    return first_needed(layout_, index, blocks) * layout_.block_size;
  }

  std::vector<PrefixBlock> insert(BlockTables& tables, const Prefix& prefix) const {
    PrefixMover mover = tables.mover();
    if (auto fresh = mover.insert(prefix)) return std::move(*fresh);
    const int size = mover.size_of(static_cast<int>(prefix.tokens.size()) / layout_.block_size);
    if (size > tables.allocator().num_blocks()) {
      reject_field("cache",
                   "the cache has {} tokens, which is more than the whole pool holds; raise "
                   "--num-blocks or the cache's memory",
                   prefix.tokens.size());
    }
    throw Error(ErrorCode::overloaded,
                fmt::format("running requests leave no room for the cache's {} tokens; retry later",
                            prefix.tokens.size()));
  }

  void call_ranks(Way way, CacheTransfer& transfer, char* file) {
    core_.change_cache([&](const BlockTables& tables) {
      if (HostTier* tier = tables.host_tier()) transfer.moves = tier->take_moves();
    });
    ranks_busy_ = true;
    const std::string arguments = transfer.pack();
    try {
      unlocked(held_, [&] {
        executor_.call_workers({way == Way::out ? "export_cache" : "import_cache", arguments},
                               [&](const Worker& worker) {
                                 transfer_cache(worker, way, transfer,
                                                reinterpret_cast<std::byte*>(file));
                               });
      });
    } catch (const AgreedError& error) {
      ranks_busy_ = false;
      fail("the cache could not be moved: {}", error.what());
    }
    executor_.check();
    ranks_busy_ = false;
  }

  TensorParallelExecutor& executor_;
  EngineCore& core_;
  std::unique_lock<std::mutex>& held_;
  const Settings& settings_;
  const CacheLayout& layout_;
  std::vector<CacheNeed>& caches_;
  bool ranks_busy_ = false;  ///< An error now leaves them in the middle of an order.
};

/// What a turn works on. It shares this, since it may outlast its caller if a rank fails.
struct Errand {
  Task task;
  std::vector<TokenId> tokens;
  std::string file;
  int count = 0;
};

}  // namespace

std::string Engine::export_cache(const Request& request) {
  Impl& self = *impl_;
  self.executor.require_leader();
  const auto errand =
      std::make_shared<Errand>(Errand{identity_of(request, self.admission()), tokens_of(request)});
  if (errand->tokens.empty()) reject_field("prompt", "the prompt has no tokens; give at least one");
  const std::exception_ptr refusal = self.between_steps("export_cache", [&self,
                                                                         errand](auto& held) {
    return CacheTurn(self.executor, *self.core, held, self.whole_caches).run([&](CacheTurn& turn) {
      const Task& task = errand->task;
      const std::span<const TokenId> tokens = errand->tokens;
      // The last token is always computed, so a hit ends before it.
      errand->count = turn.write({.salt = task.salt(task.is_long(static_cast<int>(tokens.size()))),
                                  .tokens = tokens.first(tokens.size() - 1),
                                  .lora_name = lora_name(task)},
                                 errand->file);
    });
  });
  if (refusal) std::rethrow_exception(refusal);
  self.metrics->record_cache_export(errand->count);
  seal_file(errand->file);
  return std::move(errand->file);
}

int Engine::import_cache(std::string_view cache, const Request& request) {
  Impl& self = *impl_;
  self.executor.require_leader();
  const auto errand = std::make_shared<Errand>(Errand{identity_of(request, self.admission())});
  errand->file = cache;
  const auto file = std::make_shared<const CacheFile>(errand->file);
  const Task& task = errand->task;
  if (task.routes > 0) {
    reject("a cache has no routed experts, so it is of no use with --enable-return-routed-experts");
  }
  const bool is_long = task.short_context > 0 && file->salt() == digest_salt(task.long_salt);
  if (file->salt() != digest_salt(task.salt(is_long))) {
    reject_field("cache_salt",
                 "the cache was exported under another cache_salt or adapter; give the same");
  }
  const Prefix prefix{
      .salt = task.salt(is_long), .tokens = file->tokens(), .lora_name = lora_name(task)};
  const std::exception_ptr refusal = self.between_steps("import_cache", [&self, errand, file,
                                                                         prefix](auto& held) {
    return CacheTurn(self.executor, *self.core, held, self.whole_caches).run([&](CacheTurn& turn) {
      errand->count = turn.read(*file, errand->file, prefix);
    });
  });
  if (refusal) std::rethrow_exception(refusal);
  self.metrics->record_cache_import(errand->count);
  return errand->count;
}

}  // namespace lockstep
