# A kernel family is a directory under csrc whose CMakeLists.txt calls bitlane_add_family.

set(BITLANE_ALL_FAMILIES producers grouped_gemm packed_gemm moe gemm conv)
bitlane_read_setting(BITLANE_FAMILY_LIST BITLANE_FAMILIES all)
if(BITLANE_FAMILY_LIST STREQUAL "all")
  set(BITLANE_FAMILY_LIST ${BITLANE_ALL_FAMILIES})
endif()
foreach(family IN LISTS BITLANE_FAMILY_LIST)
  if(NOT family IN_LIST BITLANE_ALL_FAMILIES)
    message(FATAL_ERROR
            "BITLANE_FAMILIES must be all, or some of ${BITLANE_ALL_FAMILIES}, got '${family}'")
  endif()
endforeach()

# Sets `result` to the build's architectures that are in ARGN, or to all of them if ARGN is empty.
# The result is empty if `family` is not enabled.
function(bitlane_get_supported_archs result family)
  set(archs "")
  foreach(arch IN LISTS BITLANE_ARCH_LIST)
    if(family IN_LIST BITLANE_FAMILY_LIST AND (NOT ARGN OR arch IN_LIST ARGN))
      list(APPEND archs ${arch})
    endif()
  endforeach()
  set(${result} ${archs} PARENT_SCOPE)
endfunction()

# Adds a family's host code, which is always built.
function(bitlane_add_family name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE bitlane_internal)
  target_sources(bitlane PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(bitlane_compile_kernels name sources archs library)
  add_library(${name} OBJECT ${sources})
  bitlane_compile_for(${name} ${archs})
  target_link_libraries(${name} PRIVATE bitlane_internal bitlane_cutlass)
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# Adds a group of CUDA sources to `family`. They are built only if BITLANE_FAMILIES enables it.
#
# SOURCES   Compiled SHARDS times, with BITLANE_SHARD from 0 to BITLANE_SHARDS - 1.
# ARCHS     The supported architectures. The default is all.
# GROUP     The group's name. The default is KERNEL. The host code gets BITLANE_<GROUP>_SHARDS,
#           which is the shard count, or 0 if the group is not built.
# OPTIONS   Additional nvcc options.
function(bitlane_add_kernels family)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SHARDS;GROUP" "SOURCES;ARCHS;OPTIONS")
  if(NOT arg_SHARDS)
    set(arg_SHARDS 1)
  endif()
  if(NOT arg_GROUP)
    set(arg_GROUP KERNEL)
  endif()
  bitlane_get_supported_archs(archs ${family} ${arg_ARCHS})
  if(NOT archs)
    target_compile_definitions(${family} PRIVATE BITLANE_${arg_GROUP}_SHARDS=0)
    return()
  endif()
  target_compile_definitions(${family} PRIVATE BITLANE_${arg_GROUP}_SHARDS=${arg_SHARDS})

  math(EXPR last_shard "${arg_SHARDS} - 1")
  foreach(shard RANGE ${last_shard})
    string(TOLOWER ${family}_${arg_GROUP}_${shard} kernels)
    bitlane_compile_kernels(${kernels} "${arg_SOURCES}" "${archs}" bitlane)
    target_compile_definitions(${kernels} PRIVATE BITLANE_SHARD=${shard}
                                                  BITLANE_SHARDS=${arg_SHARDS})
    target_compile_options(${kernels} PRIVATE ${arg_OPTIONS})
  endforeach()
endfunction()

# Adds a family's adapter to CUTLASS's collectives, for both the SM100 and the SM120 backend.
function(bitlane_add_blackwell_gemms family source)
  set(archs_100 100 103 110)
  set(archs_120 120 121)
  foreach(kind 100 120)
    set(option -DBITLANE_BACKEND=kCutlass${kind})
    if(BITLANE_BLACKWELL_GEMMS)
      bitlane_add_kernels(${family} GROUP CUTLASS${kind} SOURCES ${source} ARCHS ${archs_${kind}}
                          OPTIONS ${option})
      continue()
    endif()
    target_compile_definitions(${family} PRIVATE BITLANE_CUTLASS${kind}_SHARDS=0)
    if(TARGET unshipped_gemms)
      bitlane_compile_kernels(${family}_unshipped_${kind} ${source} ${kind} unshipped_gemms)
      target_compile_options(${family}_unshipped_${kind} PRIVATE ${option})
    endif()
  endforeach()
endfunction()
