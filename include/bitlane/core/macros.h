#pragma once

// Code marked BITLANE_HOST_DEVICE also compiles with a plain C++ compiler and no CUDA headers.
#ifdef __CUDACC__
#define BITLANE_HOST_DEVICE __host__ __device__ __forceinline__
#define BITLANE_DEVICE __device__ __forceinline__
#else
#define BITLANE_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define BITLANE_UNROLL _Pragma("unroll")
#define BITLANE_NO_UNROLL _Pragma("unroll 1")
#else
#define BITLANE_UNROLL
#define BITLANE_NO_UNROLL
#endif
