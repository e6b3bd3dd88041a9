cmake_minimum_required(VERSION 3.22)
if(SKBUILD)
  include(cmake/Prerequisites.cmake)
endif()
if(NOT DEFINED ENV{MACOSX_DEPLOYMENT_TARGET}) # or else the program would need the macOS that built it
  set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS that the program runs on")
endif()
project(temper VERSION 0.1.0 LANGUAGES C CXX)

option(TEMPER_TESTS "Build the tests and the GPU emulator" ON)
option(TEMPER_FUZZ "Build the libFuzzer targets; ./run fuzz sets this" OFF)

# What checkouts share: tools, compiled kernels and objects. scripts/setup.sh names the same folder.
if("$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(TEMPER_DEV_CACHE $ENV{HOME}/.cache/temper-dev)
else()
  set(TEMPER_DEV_CACHE $ENV{XDG_CACHE_HOME}/temper-dev)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
# Option structs are filled by designated initialisers that leave the defaults alone.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
# Assertions need not name the checkout, and objects that do not can be shared between checkouts.
add_compile_options(-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(GNUInstallDirs)
include(Dependencies)
include(FastBuild)
include(Layers)

add_subdirectory(src)

install(TARGETS temper RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})
if(NOT SKBUILD)
  install(FILES README.md CHANGELOG.md LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})
  install(DIRECTORY docs examples DESTINATION ${CMAKE_INSTALL_DOCDIR} PATTERN __pycache__ EXCLUDE)
endif()

if(TEMPER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TEMPER_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
