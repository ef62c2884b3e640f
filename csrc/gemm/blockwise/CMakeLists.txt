bitlane_add_family(grouped_gemm collective.cpp run.cpp)
bitlane_add_kernels(grouped_gemm GROUP HOPPER SOURCES shard.cu ARCHS 90 SHARDS 4
                    OPTIONS -DBITLANE_BACKEND=kSm90)
bitlane_add_kernels(grouped_gemm SOURCES shard.cu SHARDS 2 OPTIONS -DBITLANE_BACKEND=kSm80)
bitlane_add_kernels(grouped_gemm GROUP CUTLASS90 SOURCES collective.cu ARCHS 90
                    OPTIONS -DBITLANE_BACKEND=kCutlass90)
bitlane_add_blackwell_gemms(grouped_gemm collective.cu)
