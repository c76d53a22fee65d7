# Has pip download one source package, or sets `problem`. pip would install and run the package's
# build `backend` only to read its name. A stand-in answers, so nothing unchecked is fetched or run.
function(lockstep_pip_download project version sha256 backend folder)
  find_program(LOCKSTEP_PIP NAMES pip3 pip)
  if(NOT LOCKSTEP_PIP)
    set(problem "pip is not on the PATH; install it, or name it in LOCKSTEP_PIP" PARENT_SCOPE)
    return()
  endif()
  file(WRITE ${folder}/requirements.txt "${project}==${version} --hash=sha256:${sha256}\n")
  file(WRITE ${folder}/${backend}/__init__.py "")
  file(WRITE ${folder}/${backend}/build.py "import os, shutil
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    info = '${project}-${version}.dist-info'
    os.mkdir(f'{folder}/{info}')
    shutil.copy('PKG-INFO', f'{folder}/{info}/METADATA')
    return info")
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONNOUSERSITE PYTHONPATH=${folder}
            PIP_REQUIRE_VIRTUALENV=0 ${LOCKSTEP_PIP} download --quiet --no-deps --no-build-isolation
            --no-binary ${project} --requirement ${folder}/requirements.txt --dest ${folder}
    RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(failed)
    set(problem "${LOCKSTEP_PIP} failed:\n${output}" PARENT_SCOPE)
  endif()
endfunction()

# Unpacks the KEEP paths of a package, and puts their folder in FOLDER_VARIABLE. If ARCHIVE_VARIABLE
# names a file, nothing is downloaded. The folder is in the user's cache, for other builds to find.
function(lockstep_source_package project)
  cmake_parse_arguments(ARG "" "VERSION;SHA256;BACKEND;ARCHIVE_VARIABLE;FOLDER_VARIABLE"
                        KEEP ${ARGN})
  set(name ${project}-${ARG_VERSION})
  set(cache "$ENV{XDG_CACHE_HOME}")
  if(NOT cache)
    set(cache "$ENV{HOME}/.cache")
  endif()
  set(source ${cache}/lockstep/${name})
  string(RANDOM LENGTH 12 unique)
  if(NOT EXISTS ${source})
    execute_process(COMMAND ${CMAKE_COMMAND} -E make_directory ${source}.${unique}
                    RESULT_VARIABLE unwritable ERROR_QUIET)
    if(unwritable)
      set(source ${CMAKE_CURRENT_BINARY_DIR}/${name})
    endif()
  endif()
  set(${ARG_FOLDER_VARIABLE} ${source} CACHE INTERNAL "The unpacked source of ${name}")
  if(EXISTS ${source})
    return()
  endif()

  set(scratch ${source}.${unique})
  set(archive "${${ARG_ARCHIVE_VARIABLE}}")
  set(problem "")
  if(NOT archive)
    message(STATUS "Downloading ${name}")
    set(archive ${scratch}/${name}.tar.gz)
    lockstep_pip_download(${project} ${ARG_VERSION} ${ARG_SHA256} ${ARG_BACKEND} ${scratch})
  elseif(NOT EXISTS ${archive})
    set(problem "${archive} does not exist")
  endif()
  if(NOT problem)
    file(SHA256 ${archive} found)
    if(NOT found STREQUAL ARG_SHA256)
      set(problem "its SHA-256 is ${found}, not ${ARG_SHA256}")
    endif()
  endif()
  if(problem)
    file(REMOVE_RECURSE ${scratch})
    message(FATAL_ERROR "Cannot get ${name}.tar.gz: ${problem}\nGive pip a package index that has "
                        "it, or set ${ARG_ARCHIVE_VARIABLE} to a copy of it.")
  endif()
  list(TRANSFORM ARG_KEEP PREPEND ${name}/)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${scratch} PATTERNS ${ARG_KEEP})
  # This fails only if another build got there first.
  file(RENAME ${scratch}/${name} ${source} RESULT ignored)
  file(REMOVE_RECURSE ${scratch})
endfunction()
