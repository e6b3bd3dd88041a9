// wanted_tensors CONFIG: for comparison with Transformers, prints as JSON the shape of each tensor that a
// language model of that configuration reads, by its name. It needs no weights, so any size will do.

#include "base/json.h"
#include "base/log.h"
#include "models/language/files/model_source.h"

int main(int argc, char** argv) try {
  using namespace temper;
  if (argc != 2) throw std::runtime_error("usage: wanted_tensors CONFIG");
  Json shapes;
  for (const Module& module : all_modules(read_decoder_config(argv[1]))) {
    shapes[module.weight_name()] = module.shape();
    if (module.has_bias) shapes[module.bias_name()] = module.bias_shape();
  }
  fmt::print("{}\n", to_text(shapes));
  return 0;
} catch (const std::exception& error) {
  temper::log_line(error.what());
  return 1;
}
