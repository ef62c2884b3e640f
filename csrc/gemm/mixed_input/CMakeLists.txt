bitlane_add_family(packed_gemm collective.cpp run.cpp)
bitlane_add_kernels(packed_gemm GROUP HOPPER SOURCES shard.cu ARCHS 90 SHARDS 6
                    OPTIONS -DBITLANE_BACKEND=kSm90)
bitlane_add_kernels(packed_gemm SOURCES shard.cu SHARDS 2 OPTIONS -DBITLANE_BACKEND=kSm80)
bitlane_add_kernels(packed_gemm GROUP ROTATION SOURCES rotation.cu)
bitlane_add_blackwell_gemms(packed_gemm collective.cu)
