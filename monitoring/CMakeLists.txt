pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core>=1.0)

lockstep_part(monitoring
  SOURCES catalog.cc metrics.cc
  LINK fmt::fmt PkgConfig::prometheus PkgConfig::utf8proc)

set(page ${CMAKE_CURRENT_BINARY_DIR}/dashboard_page.inc)
add_custom_command(OUTPUT ${page}
  COMMAND ${CMAKE_COMMAND} -DPAGE=${CMAKE_CURRENT_SOURCE_DIR}/dashboard.html -DOUTPUT=${page}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed_page.cmake
  DEPENDS embed_page.cmake dashboard.html
          dashboard/figures.js dashboard/page.js dashboard/style.css dashboard/widgets.js
  VERBATIM)
lockstep_part(dashboard SOURCES dashboard.cc ${page})
target_include_directories(lockstep_dashboard PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
