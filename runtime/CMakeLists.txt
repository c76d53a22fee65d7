lockstep_part(calls FOLDERS calls LINK lockstep_text)
lockstep_part(chat FOLDERS chat LINK lockstep_calls lockstep_text)
add_subdirectory(grammar)

lockstep_part(scheduling
  FOLDERS scheduling SOURCES engine/mask_pool.cc engine/stop_strings.cc
  LINK lockstep_kvcache)
lockstep_part(models FOLDERS models LINK lockstep_kvcache lockstep_parallel PkgConfig::xxhash)
add_subdirectory(trials)
file(GLOB engine_sources CONFIGURE_DEPENDS engine/*.cc)
list(FILTER engine_sources EXCLUDE REGEX "/(final_outputs|mask_pool|stop_strings)\\.cc$")
lockstep_part(runtime
  FOLDERS executor inspect lora runner worker
  SOURCES ${engine_sources}
  LINK lockstep_chat lockstep_check lockstep_cpu lockstep_cuda_loader lockstep_grammar lockstep_kvcache_events
       lockstep_models lockstep_monitoring lockstep_scheduling lockstep_text lockstep_trials)
set_property(SOURCE worker/tensor_file.cc APPEND PROPERTY COMPILE_OPTIONS
  -isystem${LOCKSTEP_XGRAMMAR_DIR}/3rdparty/dlpack/include)

# The shared library. Its parts are compiled with hidden visibility, so it exports the public API.
add_library(lockstep SHARED $<TARGET_OBJECTS:lockstep_runtime> $<TARGET_OBJECTS:lockstep_operators>)
target_sources(lockstep PRIVATE $<TARGET_OBJECTS:lockstep_chat>)
add_library(Lockstep::lockstep ALIAS lockstep)
target_link_libraries(lockstep PRIVATE lockstep_runtime)
# A project without C++ has no compiler to ask this of.
target_compile_features(lockstep INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
target_include_directories(lockstep PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/core/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/runtime/include>)
# The soname is the C API's, which never breaks. exports.map says what guards the C++ API.
set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
configure_file(exports.map.in ${exports} @ONLY)
target_link_options(lockstep PRIVATE LINKER:--no-undefined LINKER:--version-script=${exports})
# Bindings close the library at exit, while an engine's threads may still run its code.
target_link_options(lockstep PRIVATE LINKER:-z,nodelete)
set_target_properties(lockstep PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 1 LINK_DEPENDS ${exports})

lockstep_part(final_outputs SOURCES engine/final_outputs.cc LINK lockstep_runtime)
add_subdirectory(c)
add_subdirectory(python)
