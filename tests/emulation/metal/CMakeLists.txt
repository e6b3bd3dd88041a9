emulator_library(emulated_simdgroup libsimdgroup.so simdgroup.cpp)
target_compile_options(emulated_simdgroup PRIVATE -O3)
emulator_library(emulated_objc libobjc.A.dylib runtime.cpp)
emulator_library(emulated_iokit IOKit iokit.cpp)
emulator_library(emulated_core_graphics CoreGraphics core_graphics.cpp)
emulator_library(emulated_metal Metal commands.cpp device.cpp foundation.cpp residency.cpp shader_compiler.cpp)
target_link_libraries(emulated_metal PRIVATE emulated_objc emulated_simdgroup temper_gpu)
target_compile_options(emulated_metal PRIVATE -O1)
target_compile_definitions(emulated_metal PRIVATE METAL_INCLUDE="${CMAKE_CURRENT_SOURCE_DIR}/include"
                                                  SIMDGROUP_LIBRARY="$<TARGET_FILE:emulated_simdgroup>")

emulator_test(gpu_apple apple gpu_test)
variant_test(m5 m5)

test_program(emulated_metal_test metal_test.cpp residency_test.cpp USES temper_gpu emulated_metal emulated_objc
             emulated_simdgroup)
emulator_test(emulated_metal apple emulated_metal_test)
