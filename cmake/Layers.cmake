# temper_layer(NAME FOLDERS... [USES libraries...] [EMBEDS folder]): adds the folders' sources to the static library
# temper_NAME, which links the library that was declared before it, and so all earlier ones. Neighbouring layers share a
# library because each unit of a unity build spends seconds on instantiating the same templates.
function(temper_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" EMBEDS USES)
  list(TRANSFORM arg_UNPARSED_ARGUMENTS APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS ${arg_UNPARSED_ARGUMENTS})
  if(NOT TARGET temper_${name})
    add_library(temper_${name} STATIC)
    target_include_directories(temper_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
    target_link_libraries(temper_${name} PUBLIC ${library_below})
    set(library_below temper_${name} PARENT_SCOPE)
    share_precompiled_header(temper_base temper_${name} ${common_headers})
  endif()
  target_sources(temper_${name} PRIVATE ${sources})
  target_link_libraries(temper_${name} PUBLIC ${arg_USES})
  if(arg_EMBEDS)
    file(GLOB texts CONFIGURE_DEPENDS ${arg_EMBEDS}/*)
    temper_embed(temper_${name} ${texts})
    temper_embed_index(${arg_EMBEDS} ${texts})
  endif()
  # A source that includes itself for each of Highway's targets cannot share a unit with others.
  foreach(source ${sources})
    file(STRINGS ${source} dispatches REGEX HWY_TARGET_INCLUDE)
    if(dispatches)
      set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
endfunction()

add_custom_target(embedded_text) # all that sources need from the build, which is enough for the linter

# temper_embed(TARGET FILES...): makes each file available to TARGET as `#include "embedded/<path>.inc"`,
# which expands to one string literal.
function(temper_embed target)
  set(outputs)
  foreach(file ${ARGN})
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR}/src ${file})
    set(output ${PROJECT_BINARY_DIR}/embedded/${name}.inc)
    add_custom_command(
      OUTPUT ${output} DEPENDS ${file} VERBATIM
      COMMAND ${CMAKE_COMMAND} -DINPUT=${file} -DNAME=${name} -DOUTPUT=${output}
              -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
    list(APPEND outputs ${output})
  endforeach()
  string(MAKE_C_IDENTIFIER ${name} texts) # after the last file
  add_custom_target(${texts} DEPENDS ${outputs})
  add_dependencies(${target} ${texts})
  add_dependencies(embedded_text ${texts})
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR})
endfunction()

# temper_embed_index(FOLDER FILES...): makes `#include "embedded/<FOLDER>.inc"`, which expands to {"name", text},
# for each of the embedded files.
function(temper_embed_index folder)
  set(rows)
  foreach(file ${ARGN})
    cmake_path(GET file FILENAME name)
    string(APPEND rows "{\"${name}\",\n#include \"embedded/${folder}/${name}.inc\"\n},\n")
  endforeach()
  file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/embedded/${folder}.inc CONTENT "${rows}")
endfunction()
