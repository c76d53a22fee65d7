# Libraries that several folders use. One that a single folder needs is found there.
# docs/installing.md lists the least version of each.

set(user_cache "$ENV{HOME}/.cache/lockstep")
if(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(user_cache "$ENV{XDG_CACHE_HOME}/lockstep")
endif()
# Where launch/install-packages unpacks a Boost that it cannot install beside the system's.
list(APPEND CMAKE_SYSTEM_PREFIX_PATH ${user_cache}/packages/usr)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt 9 REQUIRED)
if(fmt_VERSION VERSION_GREATER_EQUAL 11)
  # Newer versions declare fmt::format in <fmt/core.h> only on request.
  set_property(TARGET fmt::fmt APPEND PROPERTY INTERFACE_COMPILE_DEFINITIONS
               FMT_DEPRECATED_HEAVY_CORE)
endif()
find_package(nlohmann_json 3.11 REQUIRED)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8)
