if(NOT BITLANE_TESTS)
  return()
endif()

include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(
  googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.18.0.tar.gz
  FIND_PACKAGE_ARGS NAMES GTest CONFIG)
FetchContent_MakeAvailable(googletest)

# Each family's directory contains tests that need no GPU: *_test.cpp, or *_cuda_test.cpp and
# *_test.cu if they need the CUDA toolkit. It also contains workloads.cpp or workloads.cu, from
# which the harness builds the family's GPU test and benchmark.
if(BITLANE_ARCH_LIST)
  add_library(workload_test OBJECT harness/workload_test.cu)
  bitlane_compile_for(workload_test ${BITLANE_ARCH_LIST})
  target_link_libraries(workload_test PUBLIC bitlane_internal CUDA::cudart_static GTest::gtest)
  add_library(workload_bench OBJECT harness/workload_bench.cpp)
  target_link_libraries(workload_bench PUBLIC bitlane_timing CUDA::cudart_static)
endif()
foreach(family IN LISTS BITLANE_ALL_FAMILIES)
  file(GLOB host_tests CONFIGURE_DEPENDS ${family}/*_test.cpp)
  if(NOT BITLANE_ARCH_LIST)
    list(FILTER host_tests EXCLUDE REGEX _cuda_test)
  endif()
  add_executable(${family}_test ${host_tests})
  target_link_libraries(${family}_test PRIVATE bitlane bitlane_internal GTest::gmock_main)
  add_test(NAME ${family} COMMAND ${family}_test)
  if(BITLANE_ARCH_LIST)
    file(GLOB workloads CONFIGURE_DEPENDS ${family}/workloads.*)
    add_library(${family}_workloads OBJECT ${workloads})
    bitlane_compile_for(${family}_workloads ${BITLANE_ARCH_LIST})
    target_link_libraries(${family}_workloads PUBLIC bitlane bitlane_internal bitlane_cutlass
                                                     CUDA::cudart_static)
    file(GLOB kernel_tests CONFIGURE_DEPENDS ${family}/*_test.cu)
    target_sources(${family}_test PRIVATE ${kernel_tests})
    list(GET BITLANE_ARCH_LIST 0 any_arch)
    bitlane_compile_for(${family}_test ${any_arch})
    target_link_libraries(${family}_test PRIVATE ${family}_workloads workload_test)
    add_executable(${family}_bench)
    target_link_libraries(${family}_bench PRIVATE ${family}_workloads workload_bench)
  endif()
endforeach()

# The examples are a separate CMake project. This target only provides their compile commands to
# clang-tidy.
add_library(examples OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/cpp/cpu_producer.cpp)
target_link_libraries(examples PRIVATE bitlane)
if(BITLANE_ARCH_LIST)
  target_sources(examples PRIVATE ${PROJECT_SOURCE_DIR}/examples/cpp/gpu_linear.cpp)
  target_link_libraries(examples PRIVATE CUDA::cudart_static)
endif()

add_library(producers_launchers MODULE producers/launchers.cpp)
target_link_libraries(producers_launchers PRIVATE bitlane)
add_library(wrong_norm MODULE producers/wrong_norm.cpp)
target_link_libraries(wrong_norm PRIVATE bitlane)
if(UNIX)
  add_library(injected_faults MODULE harness/injected_faults.cpp)
  target_link_libraries(injected_faults PRIVATE bitlane bitlane_internal ${CMAKE_DL_LIBS})
  target_link_options(injected_faults PRIVATE LINKER:--no-as-needed)
endif()
