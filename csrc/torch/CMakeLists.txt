bitlane_find_python_package(torch_dir torch)
if(NOT torch_dir)
  message(FATAL_ERROR "PyTorch was not found. Install it, or set BITLANE_PYTHON=OFF")
endif()
find_package(Python 3.10 COMPONENTS Interpreter Development.SABIModule)
if(NOT Python_Development.SABIModule_FOUND)
  message(FATAL_ERROR "Python.h was not found. Install Python's headers (python3-dev on Debian)")
endif()

# With Python's limited API and PyTorch's stable ABI, one binary supports all later versions of
# both.
set(torch_major 2)
set(torch_minor 10)
math(EXPR torch_target "${torch_major} << 56 | ${torch_minor} << 48" OUTPUT_FORMAT HEXADECIMAL)
python_add_library(_native MODULE USE_SABI 3.10 WITH_SOABI gemm.cpp module.cpp operators.cpp
                   parameters.cpp producers.cpp python_call.cpp python_errors.cpp queries.cpp)
target_include_directories(_native SYSTEM PRIVATE ${torch_dir}/include)
set_source_files_properties(operators.cpp PROPERTIES COMPILE_DEFINITIONS
                            TORCH_TARGET_VERSION=${torch_target})
# libtorch loads PyTorch's CUDA library if there is one, which provides the current stream.
target_link_directories(_native PRIVATE ${torch_dir}/lib)
target_link_options(_native PRIVATE LINKER:--no-as-needed)
target_link_libraries(_native PRIVATE bitlane bitlane_internal torch torch_cpu)

# platform.json records the binary's target platform, from which `bitlane kernels` derives a
# directory name.
configure_file(platform.json.in ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/platform.json @ONLY)
