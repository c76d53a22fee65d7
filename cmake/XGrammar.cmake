# XGrammar, built from its source package as the private library lockstep_xgrammar.
# Sets LOCKSTEP_XGRAMMAR_DIR to the unpacked source.

include(${CMAKE_CURRENT_LIST_DIR}/SourcePackage.cmake)

set(LOCKSTEP_XGRAMMAR_ARCHIVE "$ENV{LOCKSTEP_XGRAMMAR_ARCHIVE}" CACHE FILEPATH
    "A copy of XGrammar's source package, for a build with no network")
lockstep_source_package(xgrammar
  VERSION 0.2.9
  SHA256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
  BACKEND scikit_build_core
  ARCHIVE_VARIABLE LOCKSTEP_XGRAMMAR_ARCHIVE
  FOLDER_VARIABLE LOCKSTEP_XGRAMMAR_DIR
  KEEP LICENSE NOTICE cpp include 3rdparty/picojson 3rdparty/dlpack/LICENSE 3rdparty/dlpack/include)

# Its parser and matcher. As one unit they compile faster, and inline each other's accessors.
set(matcher compiled_grammar.cc earley_parser.cc fsm.cc grammar_builder.cc grammar_compiler.cc
            grammar_matcher.cc tokenizer_info.cc)
list(TRANSFORM matcher PREPEND ${LOCKSTEP_XGRAMMAR_DIR}/cpp/)
add_library(lockstep_xgrammar STATIC ${matcher})

# Those refer to its converters and optimiser, which Lockstep never calls. -O1 saves time on them.
# At -O0 the linker could pick their slow copies of templates for code that does run.
file(GLOB_RECURSE rest ${LOCKSTEP_XGRAMMAR_DIR}/cpp/*.cc)
list(FILTER rest EXCLUDE REGEX "/cpp/tvm_ffi/")
list(REMOVE_ITEM rest ${matcher})
add_library(lockstep_xgrammar_rest OBJECT ${rest})
target_compile_options(lockstep_xgrammar_rest PRIVATE -O1 -g0)
target_link_libraries(lockstep_xgrammar PRIVATE lockstep_xgrammar_rest)
target_link_options(lockstep_xgrammar INTERFACE LINKER:--gc-sections)
# It repeats a name of another file's.
set_source_files_properties(${LOCKSTEP_XGRAMMAR_DIR}/cpp/converter_ext/minimax_m3.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

foreach(target lockstep_xgrammar lockstep_xgrammar_rest)
  target_include_directories(${target} SYSTEM
    PUBLIC ${LOCKSTEP_XGRAMMAR_DIR}/include ${LOCKSTEP_XGRAMMAR_DIR}/3rdparty/dlpack/include
    PRIVATE ${LOCKSTEP_XGRAMMAR_DIR}/3rdparty/picojson)
  target_compile_definitions(${target} PUBLIC
    XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
  target_compile_options(${target} PRIVATE -w -ffunction-sections -fdata-sections)
  # As C++20, Clang refuses its vectors of incomplete types.
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 17 UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
endforeach()

# Gives one source file XGrammar's private headers.
function(lockstep_use_xgrammar_internals source)
  set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS
    -isystem${LOCKSTEP_XGRAMMAR_DIR}/cpp -isystem${LOCKSTEP_XGRAMMAR_DIR}/3rdparty/picojson)
endfunction()
