# The fuzz targets. They are built only with libFuzzer, which tests/sanitize asks for; otherwise
# they are declared so that the linter sees them.
option(LOCKSTEP_FUZZ "Build the fuzz targets; needs Clang" OFF)

find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
add_custom_target(fuzzers)

# lockstep_fuzzer(NAME SOURCES ... LINK ...): the program build/tests/fuzz_NAME.
function(lockstep_fuzzer name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINK" ${ARGN})
  if(LOCKSTEP_FUZZ)
    add_executable(fuzz_${name} ${name}.cc ${ARG_SOURCES})
    target_compile_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    set_target_properties(fuzz_${name} PROPERTIES
      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
    add_dependencies(fuzzers fuzz_${name})
  else()
    add_library(fuzz_${name} OBJECT EXCLUDE_FROM_ALL ${name}.cc)
  endif()
  target_link_libraries(fuzz_${name} PRIVATE lockstep_settings ${ARG_LINK})
endfunction()

# Only parsers report coverage, which would make kernels very slow.
if(LOCKSTEP_FUZZ)
  foreach(part core checkpoint codecs text chat)
    target_compile_options(lockstep_${part} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()

# Naming these files, and not their parts, spares the build of everything that runs a model.
set(root ${PROJECT_SOURCE_DIR})
get_target_property(readers lockstep_models SOURCES)
list(FILTER readers INCLUDE REGEX "/models/(families/.*|generation_config|model_spec|overrides|rotary)\\.cc$")
set(bodies answer_form.cc dialect.cc model.cc prompt.cc queries.cc reply.cc reply_budget.cc
           reply_writer.cc request.cc routed_experts.cc text_offsets.cc)
list(TRANSFORM bodies PREPEND ${root}/launch/openai/)
get_target_property(dialects lockstep_dialects SOURCES)

lockstep_fuzzer(config
  SOURCES ${readers} ${root}/parallel/weights/shard_plan.cc
  LINK lockstep_codecs)
lockstep_fuzzer(request SOURCES ${bodies} ${dialects} LINK lockstep_chat lockstep_text OpenSSL::Crypto)
lockstep_fuzzer(safetensors LINK lockstep_checkpoint)
lockstep_fuzzer(template LINK lockstep_text)
lockstep_fuzzer(tokenizer LINK lockstep_text)
