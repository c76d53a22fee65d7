find_package(Iconv REQUIRED)

lockstep_part(core
  SOURCES dtype.cc fields.cc json.cc model_file.cc text_file.cc
  LINK fmt::fmt nlohmann_json::nlohmann_json Threads::Threads Iconv::Iconv)
target_compile_definitions(lockstep_core PUBLIC LOCKSTEP_VERSION="${PROJECT_VERSION}")

add_subdirectory(checkpoint)
add_subdirectory(text)
