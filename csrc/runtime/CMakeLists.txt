list(LENGTH BITLANE_ARCH_LIST BITLANE_ARCH_COUNT)
list(JOIN BITLANE_ARCH_LIST ", " BITLANE_ARCH_VALUES)
string(TOLOWER ${BITLANE_BLACKWELL_GEMMS} BITLANE_BLACKWELL_GEMMS_VALUE)
configure_file(build_config.h.in build_config.h @ONLY)

# The include paths of the library's own sources and tests.
add_library(bitlane_internal INTERFACE)
target_include_directories(
  bitlane_internal INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/csrc
                             ${CMAKE_CURRENT_BINARY_DIR})

add_library(bitlane SHARED family.cpp kernel_set.cpp tensor.cpp)
target_include_directories(bitlane PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
add_library(bitlane::bitlane ALIAS bitlane)
# The headers stay C++20, because nvcc reads them too.
target_compile_features(bitlane PUBLIC cxx_std_20)
target_link_libraries(bitlane PRIVATE bitlane_internal)
if(BITLANE_ARCH_LIST)
  target_sources(bitlane PRIVATE gpu_scope.cpp)
  target_link_libraries(bitlane PRIVATE CUDA::cudart_static)
else()
  target_sources(bitlane PRIVATE gpu_scope_without_cuda.cpp)
endif()
add_subdirectory(self_check)
