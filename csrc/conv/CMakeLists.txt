bitlane_add_family(conv run.cpp staging.cpp validation.cpp)
bitlane_add_kernels(conv SOURCES launch.cu)
