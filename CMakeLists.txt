cmake_minimum_required(VERSION 4.4)
file(STRINGS python/bitlane/__init__.py version REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(bitlane VERSION ${version} LANGUAGES CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "bitlane needs GCC 16 or later, but ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to choose another compiler")
endif()

option(BITLANE_PYTHON "Build the PyTorch binding and install the Python package" ON)
option(BITLANE_TESTS "Build the C++ tests and benchmarks" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_WINDOWS_EXPORT_ALL_SYMBOLS ON)
set(CMAKE_INSTALL_MESSAGE NEVER)
# Libraries and executables share one directory, both in the build tree and in the package.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_INSTALL_RPATH $ORIGIN)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
# Disabling floating-point contraction makes CPU results identical on x86 and Arm.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang>:-Wall;-Wextra;-ffp-contract=off>")

# ccache's depend mode hashes whole source files. Its default mode hashes the preprocessor's output
# for one architecture, and so would miss an edit to another __CUDA_ARCH__ branch.
find_program(BITLANE_CCACHE ccache)
foreach(launcher CMAKE_CXX_COMPILER_LAUNCHER CMAKE_CUDA_COMPILER_LAUNCHER)
  if(BITLANE_CCACHE AND NOT DEFINED ${launcher} AND NOT DEFINED ENV{${launcher}})
    set(${launcher} ${CMAKE_COMMAND} -E env CCACHE_DEPEND=1 ${BITLANE_CCACHE})
  endif()
endforeach()

find_package(Python 3.10 COMPONENTS Interpreter)
include(cmake/Environment.cmake)
include(cmake/Architectures.cmake)
include(cmake/Cuda.cmake)
include(cmake/Families.cmake)

foreach(directory runtime validation producers gemm moe conv benchmark)
  add_subdirectory(csrc/${directory})
endforeach()

enable_testing()
add_subdirectory(csrc/tests)
if(BITLANE_PYTHON)
  add_subdirectory(csrc/torch)
endif()
include(cmake/Install.cmake)
