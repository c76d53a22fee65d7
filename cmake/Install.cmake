# What `cmake --install` lays out. Files find each other by relative paths, so the tree can move.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(data ${CMAKE_INSTALL_DATADIR}/lockstep)
set(doc ${CMAKE_INSTALL_DATADIR}/doc/lockstep)

# relative_path(VARIABLE FROM TO): between two folders of the installed tree.
function(lockstep_relative_path variable from to)
  cmake_path(ABSOLUTE_PATH from BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} NORMALIZE)
  cmake_path(ABSOLUTE_PATH to BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} NORMALIZE)
  cmake_path(RELATIVE_PATH to BASE_DIRECTORY ${from})
  string(REGEX REPLACE "/$" "" to ${to})
  set(${variable} ${to} PARENT_SCOPE)
endfunction()

# A site's MPI may live outside the loader's folders.
set_target_properties(lockstep PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lockstep EXPORT LockstepTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY core/include/ kernels/include/ runtime/include/ TYPE INCLUDE)
if(TARGET lockstep_cuda)
  install(TARGETS lockstep_cuda lockstep_trials_program DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
if(TARGET lockstep_program)
  lockstep_relative_path(bin_to_lib ${CMAKE_INSTALL_BINDIR} ${CMAKE_INSTALL_LIBDIR})
  set_property(TARGET lockstep_program APPEND PROPERTY INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS lockstep_program)
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep)
set(made ${PROJECT_BINARY_DIR}/install)
install(EXPORT LockstepTargets NAMESPACE Lockstep:: DESTINATION ${package})
configure_package_config_file(cmake/LockstepConfig.cmake.in ${made}/LockstepConfig.cmake
  INSTALL_DESTINATION ${package} NO_SET_AND_CHECK_MACRO)
# The API only grows, so source that builds with one release builds with the next.
write_basic_package_version_file(${made}/LockstepConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${made}/LockstepConfig.cmake ${made}/LockstepConfigVersion.cmake
  DESTINATION ${package})

lockstep_relative_path(pc_to_prefix ${CMAKE_INSTALL_LIBDIR}/pkgconfig .)
lockstep_relative_path(prefix_to_include . ${CMAKE_INSTALL_INCLUDEDIR})
lockstep_relative_path(prefix_to_lib . ${CMAKE_INSTALL_LIBDIR})
configure_file(cmake/lockstep.pc.in ${made}/lockstep.pc @ONLY)
install(FILES ${made}/lockstep.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(FILES monitoring/alerts.yml monitoring/grafana.json monitoring/prometheus.yml
  DESTINATION ${data}/monitoring)
install(PROGRAMS launch/multi-node launch/serve.sbatch DESTINATION ${data}/launch)
install(DIRECTORY launch/kubernetes DESTINATION ${data}/launch)
install(FILES README.md CHANGELOG.md CONTRIBUTING.md DESTINATION ${doc})
install(DIRECTORY docs examples DESTINATION ${doc} PATTERN build EXCLUDE)
lockstep_install_notices(${doc}/third-party)

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Debian.cmake)
endif()
