add_subdirectory(chat)
add_subdirectory(grammar)

lockstep_part(scheduling
  SOURCES scheduling/block_tables.cc scheduling/request_queue.cc scheduling/sampler_state.cc
          scheduling/scheduler.cc scheduling/step_budget.cc scheduling/step_plan.cc
          scheduling/token_mask.cc scheduling/token_rules.cc engine/mask_pool.cc
          engine/stop_strings.cc
  LINK lockstep_kvcache)

lockstep_part(models
  SOURCES models/blocks/attention.cc models/blocks/attention_base.cc models/blocks/block.cc
          models/blocks/cross_attention.cc models/blocks/mlp.cc models/blocks/position_bias.cc
          models/families/encoder_decoder.cc models/families/families.cc
          models/families/gemma.cc models/families/gpt2.cc models/families/llama.cc
          models/families/registry.cc models/generation_config.cc models/model.cc
          models/model_spec.cc models/rotary.cc models/stack.cc
  LINK lockstep_kvcache lockstep_parallel PkgConfig::xxhash)

lockstep_part(runtime
  SOURCES engine/admission.cc engine/engine.cc engine/engine_core.cc engine/engine_loop.cc
          engine/request_checks.cc engine/request_state.cc
          executor/identity.cc executor/job.cc executor/local_ranks.cc executor/orders.cc
          executor/tensor_parallel_executor.cc
          inspect/capacity.cc inspect/collective_checks.cc inspect/doctor.cc
          runner/host_input.cc runner/runner.cc
          worker/device.cc worker/device_name.cc worker/model_runner.cc worker/settings.cc
          worker/step_inputs.cc worker/worker.cc
  LINK lockstep_chat lockstep_check lockstep_cpu lockstep_cuda_loader lockstep_grammar
       lockstep_models lockstep_monitoring lockstep_scheduling lockstep_text)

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
set_target_properties(lockstep PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 1 LINK_DEPENDS ${exports})

lockstep_part(answers SOURCES engine/answers.cc LINK lockstep_runtime)
add_subdirectory(c)
add_subdirectory(python)
