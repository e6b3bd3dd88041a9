emulator_library(emulated_ptx libptx.so ptx.cpp)
target_compile_options(emulated_ptx PRIVATE -O3)
emulator_library(emulated_cuda libcuda.so.1 libcuda.cpp)
emulator_library(emulated_nvml libnvidia-ml.so.1 nvml.cpp)
emulator_library(emulated_nvrtc libnvrtc.so.13 nvrtc.cpp inline_ptx.cpp)
target_compile_definitions(emulated_nvrtc PRIVATE PTX_LIBRARY="$<TARGET_FILE:emulated_ptx>")
add_dependencies(emulated_nvrtc emulated_ptx)
emulator_library(emulated_cublaslt libcublasLt.so.13 cublaslt.cpp ../blaslt/blaslt.cpp)
target_compile_definitions(emulated_cublaslt PRIVATE BLASLT_PREFIX=cublasLt)
emulator_library(emulated_cudnn libcudnn.so.9 cudnn.cpp cudnn_graph.cpp)
target_link_libraries(emulated_cublaslt PRIVATE emulated_cuda)
target_link_libraries(emulated_cudnn PRIVATE emulated_cuda)

emulator_test(gpu_nvidia nvidia gpu_test)
variant_test(nvidia_sm86 nvidia TEMPER_EMULATED_SM=86)
emulator_test(gpu_nvidia_apple_shapes nvidia gpu_test VERIFY FILTER Gpu.EveryShape* ENVIRONMENT TEMPER_TEST_APPLE_SHAPES=1)
variant_test(nvidia_sm75 nvidia TEMPER_EMULATED_SM=75)
emulator_test(gpu_nvidia_libraries nvidia gpu_test NO_SKIPS FILTER *VendorsLibrar*
              ENVIRONMENT TEMPER_EMULATED_LIBRARIES=1 TEMPER_TEST_TILED_CASES=1)
set_tests_properties(gpu_nvidia_libraries PROPERTIES DEPENDS gpu_nvidia) # which has compiled the kernels

test_program(emulated_cuda_test cuda_test.cpp libraries_test.cpp USES temper_gpu)
emulator_test(emulated_cuda nvidia emulated_cuda_test)
