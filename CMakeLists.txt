cmake_minimum_required(VERSION 3.22)
project(temper VERSION 0.1.0 LANGUAGES C CXX)

option(TEMPER_TESTS "Build the tests and the GPU emulator" ON)
option(TEMPER_FUZZ "Build the libFuzzer targets; ./run fuzz sets this" OFF)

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

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(GNUInstallDirs)
include(Dependencies)
include(Layers)

add_subdirectory(src)

install(TARGETS temper RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})
install(FILES README.md LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY docs examples DESTINATION ${CMAKE_INSTALL_DOCDIR})

if(TEMPER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TEMPER_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
