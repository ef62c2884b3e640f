# The code shared by the GEMM families: the API, its validation, and the variant selection
# heuristics.
target_sources(
  bitlane PRIVATE api.cpp operands.cpp validation.cpp heuristics/cost_model.cpp
                  heuristics/heuristics.cpp heuristics/multistage_heuristics.cpp
                  heuristics/native_gemm_query.cpp)
add_subdirectory(blockwise)
add_subdirectory(mixed_input)
add_subdirectory(dense)
