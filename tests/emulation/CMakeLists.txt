if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  message(STATUS "The GPU emulator needs Linux, and is left out. `temper doctor` checks this machine's own GPU.")
  return()
endif()

set(CMAKE_UNITY_BUILD OFF) # the emulator reads chains of frames, which inlining across files would change

find_package(Boost REQUIRED CONFIG COMPONENTS context)
find_program(TEMPER_EMULATOR_CLANG NAMES clang++-19 clang++ REQUIRED)

add_custom_target(stand_ins) # the libraries
add_custom_target(emulator)
add_dependencies(emulator stand_ins temper)

# stand_in(TARGET SOURCES...): a shared library, and the copy of its sources that names `emulate`'s kernel cache.
function(stand_in target)
  add_library(${target} SHARED ${ARGN})
  add_custom_command(TARGET ${target} POST_BUILD COMMAND cat ${ARGN} > ${CMAKE_CURRENT_BINARY_DIR}/${target}.sources
                     WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  add_dependencies(stand_ins ${target})
endfunction()

file(GLOB core_sources CONFIGURE_DEPENDS core/*.cpp)
stand_in(temper_emulator ${core_sources})
target_include_directories(temper_emulator PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(temper_emulator PUBLIC temper_quant PRIVATE Boost::context)
# Threads are at the same place if their chains of frames are the same.
target_compile_options(temper_emulator PUBLIC -fno-omit-frame-pointer PRIVATE -fno-semantic-interposition)
target_compile_definitions(
  temper_emulator PRIVATE EMULATOR_CLANG="${TEMPER_EMULATOR_CLANG}" EMULATOR_INCLUDE="${PROJECT_SOURCE_DIR}/tests"
                          EMULATOR_LIBRARY="$<TARGET_FILE:temper_emulator>")

configure_file(emulate.in emulate @ONLY FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ
               GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(emulate ${CMAKE_CURRENT_BINARY_DIR}/emulate)

# emulator_library(TARGET FILE_NAME SOURCES...): a shared library in the folder that `emulate` puts on the
# library path for the calling vendor's chips.
function(emulator_library target file_name)
  stand_in(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE temper_emulator)
  set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${file_name}
                                             LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/lib)
endfunction()

# emulator_test(NAME CHIP PROGRAM_TARGET [VERIFY] [NO_SKIPS] [FILTER GTEST_FILTER] [ENVIRONMENT NAME=VALUE...]): a test
# that runs the program as that chip. VERIFY gives it the label `verify`, and with NO_SKIPS a skipped case fails it.
function(emulator_test name chip program)
  cmake_parse_arguments(PARSE_ARGV 3 arg "VERIFY;NO_SKIPS" FILTER ENVIRONMENT)
  list(TRANSFORM arg_FILTER PREPEND --gtest_filter=)
  add_test(NAME ${name} COMMAND ${emulate} ${chip} --exec $<TARGET_FILE:${program}> ${arg_FILTER})
  set(failures "Running 0 tests")
  if(arg_NO_SKIPS)
    list(APPEND failures "\\[  SKIPPED \\]")
  endif()
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${arg_ENVIRONMENT}" FAIL_REGULAR_EXPRESSION "${failures}")
  if(arg_VERIFY)
    set_tests_properties(${name} PROPERTIES LABELS verify)
  endif()
endfunction()

# variant_test(NAME CHIP [NAME=VALUE...]): gpu_test on a chip that differs from a fully tested one in its tiles.
function(variant_test name chip)
  emulator_test(gpu_${name} ${chip} gpu_test VERIFY ENVIRONMENT TEMPER_TEST_TILED_CASES=1 ${ARGN})
endfunction()

test_program(emulator_faults_test faults_test.cpp USES temper_emulator)
add_test(NAME emulator_faults COMMAND emulator_faults_test)

add_subdirectory(cuda)
add_subdirectory(hip)
add_subdirectory(metal)
add_subdirectory(machines)
add_subdirectory(nccl)

test_program(emulated_streams_test streams_test.cpp USES temper_gpu)
emulator_test(streams_nvidia nvidia emulated_streams_test)
emulator_test(streams_gfx942 gfx942 emulated_streams_test)

# Whole models, at both wave widths.
foreach(program models train infer)
  emulator_test(${program}_nvidia nvidia ${program}_test)
endforeach()
emulator_test(train_gfx942 gfx942 train_test)
foreach(chip gfx942 apple)
  emulator_test(families_${chip} ${chip} models_test VERIFY FILTER Families.*)
endforeach()
emulator_test(self_check nvidia devices_test)
# Emulated nvidia has just run this, and gfx1100 gets the whole command in tests/verify/test_emulation.py.
foreach(chip apple m5 gfx908 gfx90a gfx1030 gfx1201)
  emulator_test(doctor_${chip} ${chip} devices_test VERIFY NO_SKIPS FILTER Doctor.*)
endforeach()
foreach(chip nvidia gfx942 apple)
  emulator_test(wide_offsets_${chip} ${chip} gpu_test VERIFY NO_SKIPS FILTER WideOffsets.*
                ENVIRONMENT TEMPER_EMULATED_MEMORY=20000000000)
endforeach()
