target_sources(bitlane PRIVATE checks.cpp quantized_checks.cpp weight_checks.cpp)
