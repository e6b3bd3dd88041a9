#include "fuzzer.h"
#include "models/language/decoder_config.h"
#include "models/language/gguf/gguf_model.h"

void temper::fuzz(std::string_view input) {
  const Path file = as_file(input);
  const ModelSpec model = gguf_spec(read_gguf_config(file).decoder, file);
  for (const Module& module : all_modules(model.config))
    model.weights->take(module.name + ".weight", module.shape());
  rope_frequencies(model.config.rope, model.config.rotated_size());
}
