# Unity builds, precompiled headers and ccache. Most of a source's time would go to reading libraries' headers.
option(CMAKE_UNITY_BUILD "Compile each target's sources as one unit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# GCC ignores a precompiled header whose flags differ. Clang refuses it, and libraries bring flags of their own.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()
set(common_headers <algorithm> <array> <chrono> <filesystem> <functional> <map> <memory> <optional> <set> <span>
                   <string> <variant> <vector> <fmt/format.h> <nlohmann/json.hpp>)

# share_precompiled_header(OWNER TARGET HEADERS...): OWNER compiles the headers, and other targets reuse them.
function(share_precompiled_header owner target)
  if(CMAKE_DISABLE_PRECOMPILE_HEADERS)
    return()
  elseif(target STREQUAL owner)
    target_precompile_headers(${owner} PRIVATE ${ARGN})
  else()
    target_precompile_headers(${target} REUSE_FROM ${owner})
  endif()
endfunction()

# optimize_lightly(TARGETS...): for code that only sets work up. It compiles in two thirds of the time.
function(optimize_lightly)
  foreach(target ${ARGN})
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  endforeach()
endfunction()

find_program(TEMPER_CCACHE ccache)
if(TEMPER_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER AND NOT SKBUILD)
  # With a base directory, ccache hashes relative paths. The rest is what it needs for precompiled headers.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_DIR=${TEMPER_DEV_CACHE}/ccache CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${TEMPER_CCACHE})
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    add_compile_options(-fpch-preprocess)
  endif()
endif()
