emulator_library(emulated_ptx libptx.so ptx.cpp)
target_compile_options(emulated_ptx PRIVATE -O3)
emulator_library(emulated_cuda libcuda.so.1 libcuda.cpp)
emulator_library(emulated_nvml libnvidia-ml.so.1 nvml.cpp)
emulator_library(emulated_nvrtc libnvrtc.so.13 nvrtc.cpp inline_ptx.cpp)
target_compile_definitions(emulated_nvrtc PRIVATE PTX_LIBRARY="$<TARGET_FILE:emulated_ptx>")
add_dependencies(emulated_nvrtc emulated_ptx)

emulator_test(gpu_nvidia nvidia gpu_test)
emulator_test(gpu_nvidia_sm86 nvidia gpu_test VERIFY ENVIRONMENT TEMPER_EMULATED_SM=86)
emulator_test(gpu_nvidia_sm75 nvidia gpu_test VERIFY ENVIRONMENT TEMPER_EMULATED_SM=75)

test_program(emulated_cuda_test cuda_test.cpp USES temper_cuda temper_check temper_cpu)
emulator_test(emulated_cuda nvidia emulated_cuda_test)
