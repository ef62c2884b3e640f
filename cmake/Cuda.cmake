# Enables CUDA, and defines bitlane_cutlass, the target for CUTLASS's headers.

set(BITLANE_BLACKWELL_GEMMS FALSE)
if(NOT BITLANE_ARCH_LIST)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${BITLANE_NVCC})
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)  # See bitlane_compile_for.
set(CMAKE_CUDA_STANDARD 20)  # The newest standard that nvcc 13.0 supports.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
find_package(CUDAToolkit 13.0 REQUIRED)
set(BITLANE_CUDA_VERSION ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR})
# CUTLASS's headers raise warnings 2908 and 20012.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-diag-suppress=2908,20012;-Xptxas=-warn-spills>"
  "$<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:-Xcompiler=$<IF:$<CXX_COMPILER_ID:MSVC>,/W3,-Wno-psabi>>")

bitlane_read_setting(quick_compile BITLANE_QUICK_COMPILE OFF)
if(quick_compile)
  message(STATUS "bitlane: the kernels are not fully optimized, because of BITLANE_QUICK_COMPILE")
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--Ofast-compile=mid>")
endif()

# Each nvcc process can use 3 GB of memory on CUTLASS code, so limit their number.
cmake_host_system_information(RESULT memory_mb QUERY TOTAL_PHYSICAL_MEMORY)
math(EXPR cuda_job_count "${memory_mb} / 3072 + 1")
set_property(GLOBAL APPEND PROPERTY JOB_POOLS cuda=${cuda_job_count})
set(CMAKE_JOB_POOL_COMPILE cuda)

bitlane_find_python_package(cutlass_package cutlass_library)
set(cutlass_root "${cutlass_package}/source")
if(CUTLASS_DIR)
  set(cutlass_root "${CUTLASS_DIR}")
elseif(DEFINED ENV{CUTLASS_DIR})
  set(cutlass_root "$ENV{CUTLASS_DIR}")
endif()
if(NOT EXISTS "${cutlass_root}/include/cutlass/version.h")
  message(FATAL_ERROR "CUTLASS was not found in '${cutlass_root}'. Run "
                      "'pip install --no-deps nvidia-cutlass', or set CUTLASS_DIR to a checkout")
endif()
add_library(bitlane_cutlass INTERFACE)
target_include_directories(bitlane_cutlass SYSTEM INTERFACE "${cutlass_root}/include"
                           "${cutlass_root}/tools/util/include")

file(STRINGS "${cutlass_root}/include/cutlass/version.h" numbers
     REGEX "^#define CUTLASS_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" numbers "${numbers}")
list(JOIN numbers . BITLANE_CUTLASS_VERSION)

# Earlier releases lack fixes to Blackwell's collectives: stage counts, fences and scale alignment.
if(BITLANE_CUTLASS_VERSION VERSION_GREATER_EQUAL 4.6)
  set(BITLANE_BLACKWELL_GEMMS TRUE)
elseif(BITLANE_ARCH_LIST MATCHES "1[0-9][0-9]")
  message(WARNING "bitlane omits Blackwell's native GEMMs, which need CUTLASS 4.6 or later, "
                  "and this is ${BITLANE_CUTLASS_VERSION}. GEMMs will run on the slower mma.sync "
                  "variants. Set CUTLASS_DIR to a newer checkout to include them")
  if(BITLANE_TESTS)
    # The native GEMMs are still compiled, so that the tests can inspect their machine code.
    add_library(unshipped_gemms STATIC)
    set_target_properties(unshipped_gemms PROPERTIES ARCHIVE_OUTPUT_DIRECTORY
                                                     ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  endif()
endif()
