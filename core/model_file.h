#pragma once

// The one way in which a model folder's files are opened. A folder may come from anyone, so it
// cannot point at the machine's other files, or at something that blocks or never ends.

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/descriptor.h"

namespace lockstep {

/// Whether a folder has an entry of this name. A broken link counts, so that it is reported.
bool is_listed(const std::filesystem::path& path);

/// Opens a regular file. A link must end inside the folder, at a blob of the hub cache, or under a
/// folder that `LOCKSTEP_ALLOW_LINKS_TO` names.
Descriptor open_model_file(const std::filesystem::path& folder, const std::filesystem::path& name);

std::string read_model_text(const std::filesystem::path& folder, const std::filesystem::path& name,
                            size_t max_mebibytes = 32);

/// Whether a file that starts like this is HTML, as no file of a model is.
bool is_web_page(std::string_view start);

/// Throws for what a clone without Git LFS, or a download of the wrong address, leaves in place of
/// a file.
void refuse_stand_in(const std::filesystem::path& path, std::string_view contents);

}  // namespace lockstep
