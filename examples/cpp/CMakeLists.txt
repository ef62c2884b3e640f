# A project that uses an installed bitlane. docs/installing.md has the commands.
cmake_minimum_required(VERSION 4.4)
project(bitlane_examples LANGUAGES CXX)
enable_testing()

find_package(bitlane 0.1 REQUIRED)

add_executable(cpu_producer cpu_producer.cpp)
target_link_libraries(cpu_producer PRIVATE bitlane::bitlane)
add_test(NAME cpu_producer COMMAND cpu_producer)

# The kernels are already compiled. The example needs CUDA only to allocate and copy memory.
find_package(CUDAToolkit QUIET)
if(bitlane_ARCHITECTURES AND CUDAToolkit_FOUND)
  add_executable(gpu_linear gpu_linear.cpp)
  target_link_libraries(gpu_linear PRIVATE bitlane::bitlane CUDA::cudart_static)
  add_test(NAME gpu_linear COMMAND gpu_linear)
  set_tests_properties(gpu_linear PROPERTIES SKIP_RETURN_CODE 77)
else()
  message(STATUS "Skipping gpu_linear, which needs CUDA and a bitlane built for a GPU")
endif()
