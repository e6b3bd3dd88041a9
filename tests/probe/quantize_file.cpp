// quantize_file IN OUT: for comparison with bitsandbytes, writes each matrix of a safetensors file as the
// bytes of base/quantized.h, under "<name>.nf4" and "<name>.int8".

#include "base/error.h"
#include "base/log.h"
#include "base/quantize.h"
#include "formats/safetensors.h"

int main(int argc, char** argv) try {
  using namespace temper;
  if (argc != 3) fail("usage: quantize_file IN OUT");
  TensorMap results;
  for (const auto& [name, matrix] : read_safetensors(argv[1])) {
    if (matrix.shape.size() != 2) continue;
    for (const DType type : {DType::kNF4, DType::kInt8}) {
      const HostTensor result = quantize(matrix, type);
      results[fmt::format("{}.{}", name, name_of(type))] = {
          DType::kU8, {result.bytes()}, result.data, result.owner};
    }
  }
  write_safetensors(argv[2], results);
  return 0;
} catch (const std::exception& error) {
  temper::log_line(error.what());
  return 1;
}
