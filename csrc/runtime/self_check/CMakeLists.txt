# The self-check that a device must pass before it uses the native kernels.
if(BITLANE_ARCH_LIST)
  target_sources(bitlane PRIVATE problems.cpp side_stream.cpp)
endif()
