#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace lockstep {

/// Keeps keys in file order, which chat templates can see. The full header is slow to compile, so
/// only source files include <nlohmann/json.hpp>.
using Json = nlohmann::ordered_json;

/// A text file as UTF-8, without its byte-order mark. UTF-16 is converted.
std::string read_text_file(const std::filesystem::path& path);

/// Parses JSON of bounded depth. An error names `what`, the place and the cause.
Json parse_json(std::string_view text, std::string_view what);

/// In a request's body, or in JSON that it holds as text. A value takes up to 30 times as much
/// memory as its text.
inline constexpr size_t kMaxRequestValues = 500'000;

/// Like `parse_json`, for a request's body, which may hold only so many values.
Json parse_request_body(std::string_view text);

Json read_json_file(const std::filesystem::path& path);

/// Compact JSON. Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const Json& value);

}  // namespace lockstep
