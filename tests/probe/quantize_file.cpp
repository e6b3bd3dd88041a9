// quantize_file IN OUT: for comparison with bitsandbytes, writes each matrix of a safetensors file as the
// bytes of quant/quantized.h, under "<name>.nf4" and "<name>.int8". If OUT is named *.gguf, it is such a file
// instead, with each matrix in each of GGUF's quantised types that Temper writes.

#include "base/error.h"
#include "base/log.h"
#include "formats/gguf/gguf.h"
#include "quant/quantize.h"

namespace temper {
namespace {

void write_gguf_types(const TensorMap& matrices, const Path& file) {
  using enum DType;
  constexpr std::array kTypes{kQ80, kQ40, kQ41, kQ50, kQ51, kQ2K, kQ3K, kQ4K, kQ5K, kQ6K, kMxfp4};
  std::vector<GgufTensorInfo> infos;
  for (const auto& [name, matrix] : matrices) {
    for (const DType type : kTypes)
      infos.push_back({fmt::format("{}.{}", name, name_of(type)), type, matrix.shape});
  }
  GgufWriter writer(file, {}, infos);
  for (const auto& [name, matrix] : matrices) {
    for (const DType type : kTypes) writer.write(quantize(matrix, type));
  }
  writer.commit();
}

}  // namespace
}  // namespace temper

int main(int argc, char** argv) try {
  using namespace temper;
  if (argc != 3) fail("usage: quantize_file IN OUT");
  if (Path(argv[2]).extension() == ".gguf") {
    write_gguf_types(read_safetensors(argv[1]), argv[2]);
    return 0;
  }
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
