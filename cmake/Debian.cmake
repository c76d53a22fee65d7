# The package that `cpack` makes.

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME lockstep)
set(CPACK_PACKAGE_CONTACT "Lockstep maintainers")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "The lockstep program with its OpenAI-compatible server, and the library\nwith its C and C++ headers.")
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
# Every library that the files link to becomes a dependency, with its least version.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
if(LOCKSTEP_MPI AND MPI_C_HEADER_DIR MATCHES "^/usr/lib/.*/openmpi/")
  string(APPEND CPACK_DEBIAN_PACKAGE_DEPENDS ", openmpi-bin")
endif()
if(TARGET lockstep_cuda)
  # Only a job on a GPU loads these. The names are those of NVIDIA's repository.
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS
    "libcublas-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR}, libnccl2")
endif()
include(CPack)
