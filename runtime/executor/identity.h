#pragma once

// What tells one model's answers from another's: `ModelInfo::stamps` and `ModelInfo::fingerprint`.

#include <lockstep/options.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "core/text/load_tokenizer.h"
#include "runtime/worker/worker.h"

namespace lockstep {

/// Of a folder's generation settings, of what the options override, and of the tokenizer from
/// `tokenizer_folder`, which is empty if none was loaded.
uint64_t hash_language(const EngineOptions& options, const std::filesystem::path& folder,
                       const std::filesystem::path& tokenizer_folder,
                       const LoadedTokenizer& loaded);

/// Users' batch files hold hashes of these. So they cover files and flags, never what Lockstep
/// makes of them, and their spelling cannot change: tests/launch/test_batch_format.py pins it.
std::vector<std::string> stamps_of(const EngineOptions& options, const Worker& worker,
                                   uint64_t language);

/// Covers all that the bits depend on. Nothing stores it, so it may change with any release.
std::string fingerprint_of(const Worker& worker, uint64_t language);

}  // namespace lockstep
