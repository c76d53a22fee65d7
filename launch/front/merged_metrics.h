#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace lockstep::front {

/// Joins the replicas' pages in Prometheus's format, which wants a family's lines together. As in
/// vLLM, the label `engine` becomes the replica's number.
inline std::string merge_metrics(std::span<const std::string> pages) {
  constexpr std::string_view kHelp = "# HELP ";
  constexpr std::string_view kEngine = R"(engine="0")";
  std::map<std::string_view, std::string> families;
  for (size_t index = 0; index < pages.size(); ++index) {
    std::string* family = nullptr;
    bool is_new = false;
    for (std::string_view rest = pages[index]; !rest.empty();) {
      const std::string_view line = rest.substr(0, rest.find('\n'));
      rest.remove_prefix(std::min(rest.size(), line.size() + 1));
      if (line.starts_with(kHelp)) {
        family = &families[line.substr(0, line.find(' ', kHelp.size()))];
        is_new = family->empty();
      }
      if (!family || line.empty() || (line.starts_with('#') && !is_new)) continue;
      const size_t label = line.find(kEngine);
      *family += label == line.npos ? fmt::format("{}\n", line)
                                    : fmt::format("{}engine=\"{}\"{}\n", line.substr(0, label),
                                                  index, line.substr(label + kEngine.size()));
    }
  }
  std::string merged;
  for (const auto& [name, lines] : families) merged += lines;
  return merged;
}

}  // namespace lockstep::front
