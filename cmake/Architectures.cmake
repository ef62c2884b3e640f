# Sets BITLANE_ARCH_LIST, the compute capabilities to build for. It is empty for a CPU-only build.

set(known_archs 80 86 89 90 100 103 110 120 121)
bitlane_read_setting(requested BITLANE_ARCHS local)
string(REPLACE "." "" requested "${requested}")
find_program(BITLANE_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin
             PATHS /usr/local/cuda NO_CACHE)

set(BITLANE_ARCH_LIST "")
set(cpu_reason "BITLANE_ARCHS is cpu")
if(requested STREQUAL "local")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET)
  string(REPLACE "." "" listing "${listing}")
  string(REGEX MATCHALL "[0-9]+" local_archs "${listing}")
  if(failed OR NOT local_archs)
    set(cpu_reason "no GPU was found")
  elseif(NOT BITLANE_NVCC)
    set(cpu_reason "nvcc was not found")
  else()
    set(cpu_reason "the GPU (SM ${local_archs}) is not supported")
    foreach(arch IN LISTS known_archs)
      if(arch IN_LIST local_archs)
        list(APPEND BITLANE_ARCH_LIST ${arch})
      endif()
    endforeach()
  endif()
elseif(NOT requested STREQUAL "cpu")
  if(requested STREQUAL "all")
    set(requested ${known_archs})
  endif()
  foreach(arch IN LISTS requested)
    if(NOT arch IN_LIST known_archs)
      message(FATAL_ERROR
              "BITLANE_ARCHS must be all, cpu, or some of ${known_archs}, got '${arch}'")
    endif()
  endforeach()
  if(NOT BITLANE_NVCC)
    message(FATAL_ERROR "BITLANE_ARCHS requests ${requested}, but nvcc was not found")
  endif()
  list(REMOVE_DUPLICATES requested)
  set(BITLANE_ARCH_LIST ${requested})
endif()

if(BITLANE_ARCH_LIST)
  message(STATUS "bitlane: building for SM ${BITLANE_ARCH_LIST}")
else()
  message(STATUS "bitlane: building for the CPU only, because ${cpu_reason}")
endif()

# BITLANE_STAND_IN emulates an older architecture, for testing without that GPU. Its PTX is also
# assembled for the given architecture, which then runs with the variants and limits of the older
# one.
bitlane_read_setting(BITLANE_STAND_IN_ARCH BITLANE_STAND_IN 0)
if(BITLANE_STAND_IN_ARCH AND NOT BITLANE_ARCH_LIST MATCHES "^8.$")
  message(FATAL_ERROR "BITLANE_STAND_IN needs BITLANE_ARCHS to be one of 80, 86 and 89, "
                      "got '${BITLANE_ARCH_LIST}'")
endif()

# Adds to `target` the -gencode options for the architectures in ARGN. Hopper uses the
# architecture-specific target 90a. Blackwell uses family-specific targets, such as 100f, whose code
# runs on every member of the family.
function(bitlane_compile_for target)
  set(names ${ARGN})
  list(TRANSFORM names REPLACE "^90$" 90a)
  list(TRANSFORM names REPLACE "^(1.).$" "\\10f")
  list(REMOVE_DUPLICATES names)
  foreach(name IN LISTS names)
    set(options -gencode=arch=compute_${name},code=sm_${name})
    if(BITLANE_STAND_IN_ARCH)
      list(APPEND options -gencode=arch=compute_${name},code=sm_${BITLANE_STAND_IN_ARCH})
    endif()
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
  endforeach()
endfunction()
