bitlane_add_family(gemm run.cpp)
bitlane_add_kernels(gemm SOURCES launch.cu)
