# lockstep_install_notices(FOLDER [COMPONENT NAME]): installs the licences of the code that is
# compiled in, from the copies that it was built from. docs/installing.md lists that code.
function(lockstep_install_notices folder)
  # picojson's is the comment that opens its one file.
  file(READ ${LOCKSTEP_XGRAMMAR_DIR}/3rdparty/picojson/picojson.h text LIMIT 4096)
  string(REGEX REPLACE "\\*/.*" "*/" text "${text}")
  set(picojson ${PROJECT_BINARY_DIR}/install/picojson.txt)
  file(WRITE ${picojson} "${text}\n")

  set(debian /usr/share/doc)
  set(notices
    Highway ${debian}/libhwy-dev/copyright
    nlohmann-json ${debian}/nlohmann-json3-dev/copyright
    fmt ${debian}/libfmt-dev/copyright
    XGrammar ${LOCKSTEP_XGRAMMAR_DIR}/LICENSE
    XGrammar-NOTICE ${LOCKSTEP_XGRAMMAR_DIR}/NOTICE
    DLPack ${LOCKSTEP_XGRAMMAR_DIR}/3rdparty/dlpack/LICENSE
    picojson ${picojson})
  if(TARGET lockstep_program)
    string(REGEX REPLACE "^(.*)/lib/.*/Boost-([0-9]+\\.[0-9]+).*" "\\1/share/doc/libboost\\2-dev"
           boost "${Boost_DIR}")
    list(APPEND notices
      Boost ${boost}/copyright
      CLI11 ${debian}/libcli11-dev/copyright)
  endif()
  if(SKBUILD)
    file(GLOB nanobind ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
    list(APPEND notices nanobind "${nanobind}")
  endif()
  while(notices)
    list(POP_FRONT notices name file)
    if(EXISTS "${file}")
      file(REAL_PATH ${file} file)
      install(FILES ${file} DESTINATION ${folder} RENAME ${name}.txt ${ARGN})
    else()
      message(STATUS "The notice of ${name} is not at ${file}; add it if you pass this build on")
    endif()
  endwhile()
endfunction()
