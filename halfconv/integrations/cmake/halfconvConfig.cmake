# halfconv_convert(TARGET app [PLAN file] [SOURCES file...] [OPTIONS option...])
#
# Builds the target from converted sources. docs/builds.md describes it.
cmake_policy(PUSH)
cmake_policy(VERSION 3.20...3.31)

# This folder is share/cmake/halfconv, or in site-packages, or in a checkout that has a .venv.
find_program(HALFCONV_EXECUTABLE halfconv
  HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../bin" "${CMAKE_CURRENT_LIST_DIR}/../../../.venv/bin"
        "${CMAKE_CURRENT_LIST_DIR}/../../../../../../bin"
  NO_CMAKE_FIND_ROOT_PATH DOC "The halfconv command")
if(NOT HALFCONV_EXECUTABLE)
  set(halfconv_FOUND FALSE)
  set(halfconv_NOT_FOUND_MESSAGE "There is no halfconv command; put it on PATH, or set HALFCONV_EXECUTABLE.")
endif()

function(halfconv_convert)
  cmake_parse_arguments(PARSE_ARGV 0 given "" "TARGET;PLAN" "SOURCES;OPTIONS")
  if(DEFINED given_UNPARSED_ARGUMENTS OR "PLAN" IN_LIST given_KEYWORDS_MISSING_VALUES OR NOT given_TARGET)
    message(FATAL_ERROR "Write halfconv_convert(TARGET app [PLAN file] [SOURCES file...] [OPTIONS option...]).")
  elseif(NOT TARGET "${given_TARGET}")
    message(FATAL_ERROR "halfconv_convert: there is no target ${given_TARGET}; add it first.")
  elseif(NOT CMAKE_GENERATOR MATCHES "Makefiles|Ninja")
    message(FATAL_ERROR "halfconv_convert needs a Makefile or Ninja generator, not ${CMAKE_GENERATOR}.")
  endif()
  get_property(is_converted TARGET ${given_TARGET} PROPERTY HALFCONV_OPTIONS SET)
  if(is_converted)
    message(FATAL_ERROR "halfconv_convert: ${given_TARGET} is converted already.")
  endif()
  if(given_PLAN)
    cmake_path(ABSOLUTE_PATH given_PLAN NORMALIZE)
    list(APPEND given_OPTIONS "--plan=${given_PLAN}")
  endif()
  set(chosen)
  foreach(source IN LISTS given_SOURCES)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    list(APPEND chosen "${source}")
  endforeach()
  set_target_properties(${given_TARGET} PROPERTIES
    HALFCONV_OPTIONS "${given_OPTIONS};--outputs" HALFCONV_PLAN "${given_PLAN}" HALFCONV_SOURCES "${chosen}"
    EXPORT_COMPILE_COMMANDS ON)  # halfconv reads there how each converted file is compiled.
  # Sources and their properties may still be added.
  cmake_language(EVAL CODE "cmake_language(DEFER CALL _halfconv_replace_sources [[${given_TARGET}]])")
endfunction()

function(_halfconv_replace_sources target)
  foreach(name SOURCES SOURCE_DIR BINARY_DIR TYPE LINK_LIBRARIES HALFCONV_OPTIONS HALFCONV_PLAN HALFCONV_SOURCES)
    get_property(its_${name} TARGET ${target} PROPERTY ${name})
  endforeach()
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/halfconv/${target}")
  set(cuda_sources)
  set(inputs)
  set(outputs)
  set(sources)
  set(headers)
  set(partial --partial)  # Unless it is a program, and all of its code is converted.
  if(its_TYPE STREQUAL "EXECUTABLE")
    _halfconv_links_code(partial ${its_LINK_LIBRARIES})
  endif()
  foreach(source IN LISTS its_SOURCES)
    _halfconv_locate(input language "${source}")
    if(NOT language OR (its_HALFCONV_SOURCES AND NOT input IN_LIST its_HALFCONV_SOURCES))
      list(APPEND sources "${source}")
      if(language OR source MATCHES "\\$<|\\.o$")
        set(partial --partial)
      elseif(input MATCHES "\\.(cuh|h|hh|hpp|hxx|inc|inl)$")
        list(APPEND headers "${input}")  # The build may make it.
      endif()
    elseif(NOT input IN_LIST inputs)
      _halfconv_stand_in(output "${input}")
      list(APPEND inputs "${input}")
      list(APPEND outputs "${output}")
      list(APPEND sources "${output}")
      if(language STREQUAL "CUDA")
        list(APPEND cuda_sources "${input}")
      endif()
    endif()
  endforeach()
  foreach(source IN LISTS its_HALFCONV_SOURCES)
    if(NOT source IN_LIST inputs)
      message(FATAL_ERROR "halfconv_convert: ${source} is no C, C++ or CUDA source of ${target}.")
    endif()
  endforeach()
  if(NOT cuda_sources)
    message(FATAL_ERROR "halfconv_convert: ${target} has no CUDA source, or CUDA is not an enabled language.")
  endif()

  if(NOT its_BINARY_DIR STREQUAL CMAKE_CURRENT_BINARY_DIR)
    set(headers)  # This directory has no rule to make them.
  endif()

  # An output that comes out the same keeps its date, and is not compiled again.
  set(fresh)
  set(copies)
  foreach(output IN LISTS outputs)
    list(APPEND fresh "${output}.new")
    list(APPEND copies COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${output}.new" "${output}")
  endforeach()
  add_custom_command(
    OUTPUT ${fresh}
    BYPRODUCTS ${outputs}
    COMMAND "${HALFCONV_EXECUTABLE}" ${inputs} -p "${CMAKE_BINARY_DIR}" "--depfile=${folder}/converted.d"
            ${partial} ${its_HALFCONV_OPTIONS} ${fresh}
    COMMAND "${CMAKE_COMMAND}" "-DDEPFILE=${folder}/converted.d"
            -P "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/first_rule.cmake"
    ${copies}
    DEPENDS ${inputs} ${headers} ${its_HALFCONV_PLAN} "${HALFCONV_EXECUTABLE}"
    DEPFILE "${folder}/converted.d"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Converting ${target} with halfconv"
    VERBATIM)
  list(GET fresh 0 first)
  if(its_BINARY_DIR STREQUAL CMAKE_CURRENT_BINARY_DIR)
    list(APPEND sources "${first}")
  else()  # A target cannot use another directory's commands.
    add_custom_target(halfconv_${target} DEPENDS "${first}")
    get_property(earlier TARGET ${target} PROPERTY MANUALLY_ADDED_DEPENDENCIES)
    if(earlier)
      add_dependencies(halfconv_${target} ${earlier})
    endif()
    add_dependencies(${target} halfconv_${target})
  endif()
  set_property(TARGET ${target} PROPERTY SOURCES ${sources})
endfunction()

# Gives --partial if any of the libraries is built here, and so may include the target's headers.
function(_halfconv_links_code variable)
  set(pending ${ARGN})
  set(seen)
  while(pending)
    list(POP_FRONT pending library)
    if(library MATCHES "\\$<")
      set(${variable} --partial PARENT_SCOPE)
      return()
    elseif(TARGET "${library}" AND NOT library IN_LIST seen)
      list(APPEND seen "${library}")
      foreach(name IMPORTED TYPE INTERFACE_SOURCES INTERFACE_LINK_LIBRARIES)
        get_property(${name} TARGET "${library}" PROPERTY ${name})
      endforeach()
      if(NOT IMPORTED AND (INTERFACE_SOURCES OR NOT TYPE STREQUAL "INTERFACE_LIBRARY"))
        set(${variable} --partial PARENT_SCOPE)
        return()
      elseif(NOT IMPORTED)
        list(APPEND pending ${INTERFACE_LINK_LIBRARIES})
      endif()
    endif()
  endwhile()
  set(${variable} "" PARENT_SCOPE)
endfunction()

# Gives a source's full path, and its language if that is one to convert.
function(_halfconv_locate path_variable language_variable source)
  set(${language_variable} "" PARENT_SCOPE)
  set(${path_variable} "" PARENT_SCOPE)
  if(source MATCHES "\\$<|>$")
    if(source MATCHES "\\.cu>*$")
      message(WARNING "halfconv_convert: ${source} is in a generator expression, and is left as it is.")
    endif()
    return()
  endif()
  cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${its_SOURCE_DIR}" NORMALIZE OUTPUT_VARIABLE path)
  if(NOT EXISTS "${path}")  # The build makes it.
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${its_BINARY_DIR}" NORMALIZE OUTPUT_VARIABLE path)
  endif()
  get_source_file_property(language "${path}" TARGET_DIRECTORY ${target} LANGUAGE)
  get_source_file_property(is_header "${path}" TARGET_DIRECTORY ${target} HEADER_FILE_ONLY)
  if(NOT language AND path MATCHES "\\.cu$" AND CMAKE_CUDA_COMPILER_LOADED)
    set(language CUDA)
  elseif(NOT language AND path MATCHES "\\.(c|cc|cpp|cxx|c\\+\\+|C)$")
    set(language CXX)
  endif()
  if(language MATCHES "^(C|CXX|CUDA)$" AND NOT is_header)
    set(${language_variable} "${language}" PARENT_SCOPE)
  endif()
  set(${path_variable} "${path}" PARENT_SCOPE)
endfunction()

# Names the converted file, and gives it the properties of its original.
function(_halfconv_stand_in output_variable input)
  cmake_path(RELATIVE_PATH input BASE_DIRECTORY "${its_SOURCE_DIR}" OUTPUT_VARIABLE relative)
  string(REPLACE "../" "__/" relative "${relative}")
  set(output "${folder}/${relative}")
  foreach(name LANGUAGE COMPILE_DEFINITIONS COMPILE_FLAGS COMPILE_OPTIONS INCLUDE_DIRECTORIES OBJECT_DEPENDS
               SKIP_PRECOMPILE_HEADERS)
    get_property(value SOURCE "${input}" TARGET_DIRECTORY ${target} PROPERTY ${name})
    if(NOT "${value}" STREQUAL "")
      set_property(SOURCE "${output}" TARGET_DIRECTORY ${target} PROPERTY ${name} "${value}")
    endif()
  endforeach()
  set_source_files_properties("${output}" TARGET_DIRECTORY ${target}
    PROPERTIES GENERATED ON SKIP_UNITY_BUILD_INCLUSION ON)
  set(${output_variable} "${output}" PARENT_SCOPE)
endfunction()

cmake_policy(POP)
