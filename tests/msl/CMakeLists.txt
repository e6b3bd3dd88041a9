find_program(TEMPER_MSL_CLANG_QUERY NAMES clang-query-19 clang-query REQUIRED)

add_executable(msl_test msl_check.cpp msl_test.cpp)
target_compile_options(msl_test PRIVATE -O0)
target_compile_definitions(
  msl_test PRIVATE MSL_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}" MSL_CLANG_QUERY="${TEMPER_MSL_CLANG_QUERY}")
target_link_libraries(msl_test PRIVATE test_support kernel_list temper_metal)
add_test(NAME msl COMMAND msl_test)
