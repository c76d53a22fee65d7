#include "parallel/weights/module_names.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "core/text/pattern.h"

namespace lockstep {

void ModuleNames::add_parts(const std::string& name) {
  const size_t star = name.find('*');
  if (star == std::string::npos) {
    parts_.insert(name.substr(0, name.find_last_not_of('.') + 1));
  } else if (star + 1 == name.size()) {
    prefixes_.insert(name.substr(0, star));
    prefix_sizes_.insert(star);
  } else {
    patterns_.emplace_back([name, below = name + ".*"](const std::string& module) {
      return ::fnmatch(name.c_str(), module.c_str(), 0) == 0 ||
             ::fnmatch(below.c_str(), module.c_str(), 0) == 0;
    });
  }
}

void ModuleNames::add_substring(const std::string& text) {
  patterns_.emplace_back(
      [text](const std::string& module) { return module.find(text) != std::string::npos; });
}

void ModuleNames::add_regex(const std::string& source, const Config& place) {
  const auto naming_the_place = [source, place](const auto& attempt) {
    try {
      return attempt();
    } catch (const Error&) {
      place.complain(fmt::format(
          "has the regular expression {:.200}, which is invalid or too slow; correct it", source));
    }
  };
  const text::Pattern pattern =
      naming_the_place([&] { return text::Pattern::regex(fmt::format("^(?:{})", source)); });
  patterns_.emplace_back([=](const std::string& module) {
    bool found = false;
    naming_the_place(
        [&] { pattern.for_each_match(module, [&](size_t, size_t) { found = true; }); });
    return found;
  });
}

bool ModuleNames::has(const std::string& module) const {
  if (exact_.contains(module)) return true;
  const std::string_view name = module;
  for (const size_t size : prefix_sizes_) {
    if (prefixes_.contains(name.substr(0, size))) return true;
  }
  for (size_t start = 0; !parts_.empty() && start < name.size();) {
    const auto end_of_part = [&](size_t from) {
      return std::min(name.find('.', from), name.size());
    };
    for (size_t end = start; end < name.size();) {
      end = end_of_part(end + 1);
      if (parts_.contains(name.substr(start, end - start))) return true;
    }
    start = end_of_part(start) + 1;
  }
  return std::ranges::any_of(patterns_, [&](const auto& matches) { return matches(module); });
}

}  // namespace lockstep
