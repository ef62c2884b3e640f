# Defines the contents of `cmake --install` and of a wheel. With BITLANE_PYTHON, everything is
# installed in the Python package directory, which is then itself a CMake prefix.

include(CMakePackageConfigHelpers)
if(BITLANE_PYTHON)
  set(library_dir bitlane/lib)
  set(program_dir ${library_dir})
  set(include_dir bitlane/include)
  install(DIRECTORY python/bitlane DESTINATION . PATTERN __pycache__ EXCLUDE)
  install(TARGETS _native bitlane_timing LIBRARY DESTINATION ${library_dir})
  install(FILES ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/platform.json DESTINATION ${library_dir})
else()
  include(GNUInstallDirs)
  set(library_dir ${CMAKE_INSTALL_LIBDIR})
  set(program_dir ${CMAKE_INSTALL_BINDIR})
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
endif()

# The public headers are the operators, the formats and their includes. None needs CUDA. The other
# headers are kernel internals, which need CUTLASS and this build's options, and are not installed.
file(GLOB public_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include/bitlane
     include/bitlane/*.h include/bitlane/formats/*.h)
list(APPEND public_headers arch/math.h core/error.h core/integers.h core/macros.h core/rows.h
     core/tensor.h core/variants.h producers/activations.h)
foreach(header IN LISTS public_headers)
  cmake_path(GET header PARENT_PATH directory)
  install(FILES include/bitlane/${header} DESTINATION ${include_dir}/bitlane/${directory})
endforeach()

install(TARGETS bitlane EXPORT bitlaneTargets
        LIBRARY DESTINATION ${library_dir}
        ARCHIVE DESTINATION ${library_dir}
        RUNTIME DESTINATION ${program_dir}
        INCLUDES DESTINATION ${include_dir})

set(config_dir ${library_dir}/cmake/bitlane)
install(EXPORT bitlaneTargets NAMESPACE bitlane:: DESTINATION ${config_dir})
configure_file(cmake/bitlaneConfig.cmake.in package/bitlaneConfig.cmake @ONLY)
# Before 1.0, a minor release may change the interface.
write_basic_package_version_file(package/bitlaneConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/bitlaneConfig.cmake
              ${PROJECT_BINARY_DIR}/package/bitlaneConfigVersion.cmake DESTINATION ${config_dir})
