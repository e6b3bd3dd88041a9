# Checks with the vendors' own compilers, which `./run verify` installs and links from build/compilers.
set(installed ${PROJECT_BINARY_DIR}/compilers)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
test_program(compilers_test ${sources} USES temper_gpu)
target_compile_definitions(compilers_test PRIVATE MSL_FOLDER="${PROJECT_SOURCE_DIR}/tests/msl")

# compiler_test(NAME GTEST_FILTER [NAME=VALUE...]). They take longest, so their cost starts them first.
function(compiler_test name filter)
  add_test(NAME compilers_${name} COMMAND compilers_test --gtest_filter=${filter})
  set_tests_properties(
    compilers_${name} PROPERTIES LABELS verify COST 1000 TIMEOUT 3600 SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]"
                                 ENVIRONMENT "TEMPER_CACHE=${TEMPER_DEV_CACHE}/compilers;${ARGN}")
endfunction()

# conda's ROCm needs conda's C++ library. NVRTC is looked for under CUDA_HOME, then in any toolkit.
set(rocm TEMPER_ROCM=${installed}/rocm LD_LIBRARY_PATH=${installed}/rocm/lib)
compiler_test(hiprtc *Hiprtc* ${rocm})
compiler_test(budgets *Budgets* ${rocm})
compiler_test(clang *Clang*)
compiler_test(nvrtc *Nvrtc* CUDA_HOME=${installed}/nvrtc)
