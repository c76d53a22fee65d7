# XGrammar, built from its source package as the private library lockstep_xgrammar.
# Sets LOCKSTEP_XGRAMMAR_DIR to the unpacked source.

include(${CMAKE_CURRENT_LIST_DIR}/SourcePackage.cmake)

set(LOCKSTEP_XGRAMMAR_ARCHIVE "$ENV{LOCKSTEP_XGRAMMAR_ARCHIVE}" CACHE FILEPATH
    "A copy of XGrammar's source package, for a build with no network")
lockstep_source_package(xgrammar
  VERSION 0.2.9
  SHA256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
  ARCHIVE_VARIABLE LOCKSTEP_XGRAMMAR_ARCHIVE
  FOLDER_VARIABLE LOCKSTEP_XGRAMMAR_DIR
  KEEP LICENSE NOTICE cpp include 3rdparty/picojson 3rdparty/dlpack/LICENSE 3rdparty/dlpack/include)

add_library(lockstep_xgrammar STATIC
  ${PROJECT_SOURCE_DIR}/runtime/grammar/xgrammar_omitted.cc
  ${PROJECT_SOURCE_DIR}/runtime/grammar/xgrammar_unit.cc)
target_include_directories(lockstep_xgrammar SYSTEM PUBLIC
  ${LOCKSTEP_XGRAMMAR_DIR}/include
  ${LOCKSTEP_XGRAMMAR_DIR}/cpp
  ${LOCKSTEP_XGRAMMAR_DIR}/3rdparty/picojson
  ${LOCKSTEP_XGRAMMAR_DIR}/3rdparty/dlpack/include)
target_include_directories(lockstep_xgrammar PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(lockstep_xgrammar PUBLIC
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
# Much of it is never called, and the linker can drop that.
target_compile_options(lockstep_xgrammar PRIVATE -w -ffunction-sections -fdata-sections)
target_link_options(lockstep_xgrammar INTERFACE LINKER:--gc-sections)
set_target_properties(lockstep_xgrammar PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
