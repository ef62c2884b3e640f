# Functions that query the build environment.

# Sets `result` to the CMake variable `name` (-D), or else to the environment variable, which is
# read at every configure, or else to `default`.
function(bitlane_read_setting result name default)
  set(value "${default}")
  if(NOT "${${name}}" STREQUAL "")
    set(value "${${name}}")
  elseif(NOT "$ENV{${name}}" STREQUAL "")
    set(value "$ENV{${name}}")
  endif()
  string(REGEX REPLACE "[, ]+" ";" value "${value}")
  set(${result} ${value} PARENT_SCOPE)
endfunction()

# Sets `result` to the directory of the installed Python package `name`, without importing it.
function(bitlane_find_python_package result name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  file(TO_CMAKE_PATH "${directory}" directory)
  set(${result} "${directory}" PARENT_SCOPE)
endfunction()
