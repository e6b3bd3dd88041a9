emulator_library(emulated_amdgcn libamdgcn.so matrix.cpp)
target_compile_options(emulated_amdgcn PRIVATE -O3)
emulator_library(emulated_hip libamdhip64.so.7 libamdhip64.cpp)
emulator_library(emulated_hiprtc libhiprtc.so.7 hiprtc.cpp)
target_compile_definitions(emulated_hiprtc PRIVATE MATRIX_LIBRARY="$<TARGET_FILE:emulated_amdgcn>")
add_dependencies(emulated_hiprtc emulated_amdgcn)
emulator_library(emulated_hipblaslt libhipblaslt.so.1 hipblaslt.cpp ../blaslt/blaslt.cpp)
target_compile_definitions(emulated_hipblaslt PRIVATE BLASLT_PREFIX=hipblasLt)
target_link_libraries(emulated_hipblaslt PRIVATE emulated_hip)

test_program(hip_driver_test driver_test.cpp hipblaslt_test.cpp USES temper_gpu)
emulator_test(hip_driver gfx942 hip_driver_test ENVIRONMENT
              TEMPER_EMULATED_AMD_GPUS=gfx1036,gfx1100,gfx1201,gfx942,gfx9999)

emulator_test(gpu_gfx942 gfx942 gpu_test)
# The doctor runs the table on gfx1100, in tests/verify/test_emulation.py, and gfx90a has the code of gfx942.
foreach(chip gfx90a gfx1100)
  emulator_test(gpu_${chip} ${chip} gpu_test VERIFY FILTER -Gpu.AgreesWithTheCpu*)
endforeach()
foreach(chip gfx908 gfx950 gfx1030 gfx1201)
  variant_test(${chip} ${chip})
endforeach()
variant_test(gfx942_plain gfx942 TEMPER_TEST_PLAIN_TILES=1)
