find_program(TEMPER_MSL_CLANG_QUERY NAMES clang-query-19 clang-query REQUIRED)

test_program(msl_test msl_check.cpp msl_test.cpp USES temper_gpu)
target_compile_definitions(
  msl_test PRIVATE MSL_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}" MSL_CLANG_QUERY="${TEMPER_MSL_CLANG_QUERY}")
add_test(NAME msl COMMAND msl_test)
