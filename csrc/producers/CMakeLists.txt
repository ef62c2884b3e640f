bitlane_add_family(producers channel_norm.cpp elementwise.cpp norm.cpp output_spec.cpp variants.cpp
                   weights.cpp)
bitlane_add_kernels(producers SOURCES channel_launch.cu elementwise_launch.cu row_launch.cu
                                      weight_launch.cu)
