#include "formats/gguf/gguf.h"
#include "fuzzer.h"
#include "quant/quantize.h"

void temper::fuzz(std::string_view input) {
  for (const auto& [name, tensor] : read_gguf(as_file(input)).tensors) {
    std::vector<float> values(tensor.count());
    if (is_quantized(tensor.type)) {
      dequantize(tensor.type, tensor.data, tensor.rows(), tensor.shape.back(), 0, tensor.rows(),
                 values.data());
    } else {
      values = tensor.to_floats();
    }
  }
}
