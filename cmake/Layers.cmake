# temper_layer(NAME FOLDERS... [USES targets...]): the static library temper_NAME, from the folders' sources.
function(temper_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" USES)
  list(TRANSFORM arg_UNPARSED_ARGUMENTS APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS ${arg_UNPARSED_ARGUMENTS})
  add_library(temper_${name} STATIC ${sources})
  target_include_directories(temper_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(temper_${name} PUBLIC ${arg_USES})
endfunction()

# temper_embed(TARGET FILES...): makes each file available to TARGET as `#include "embedded/<path>.inc"`,
# which expands to one string literal.
function(temper_embed target)
  foreach(file ${ARGN})
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR}/src ${file})
    set(output ${PROJECT_BINARY_DIR}/embedded/${name}.inc)
    add_custom_command(
      OUTPUT ${output} DEPENDS ${file} VERBATIM
      COMMAND ${CMAKE_COMMAND} -DINPUT=${file} -DNAME=${name} -DOUTPUT=${output}
              -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
    target_sources(${target} PRIVATE ${output})
  endforeach()
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR})
endfunction()
