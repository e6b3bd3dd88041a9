# Configured by fuzz.sh, which gives every source the sanitizers' and the fuzzer's instrumentation.
function(temper_fuzzer name layer)
  add_executable(${name}_fuzzer ${name}_fuzzer.cpp)
  target_link_libraries(${name}_fuzzer PRIVATE ${layer})
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
endfunction()

temper_fuzzer(parquet temper_parquet)
temper_fuzzer(safetensors temper_formats)
temper_fuzzer(pickle temper_formats)
temper_fuzzer(jinja temper_jinja)
temper_fuzzer(tokenizer temper_tokenizer)
target_compile_definitions(jinja_fuzzer PRIVATE TEMPER_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
