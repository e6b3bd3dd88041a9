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
temper_fuzzer(tokenizer_model temper_tokenizer)
temper_fuzzer(gguf temper_formats)
temper_fuzzer(gguf_config temper_formats)
# The whole layer would bring the CPU backend with it.
foreach(name bitsandbytes decoder_config families gguf_config gguf_model json_fields meta_checkpoint rope_config
        rope_table tensor_names weights)
  target_sources(gguf_config_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/src/models/${name}.cpp)
endforeach()
temper_fuzzer(gguf_text temper_text)
target_compile_definitions(jinja_fuzzer PRIVATE TEMPER_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
