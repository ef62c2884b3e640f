bitlane_add_family(moe layer.cpp routing.cpp stages.cpp validation.cpp workspace.cpp)
bitlane_add_kernels(moe SOURCES launch.cu)
