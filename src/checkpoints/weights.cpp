#include "checkpoints/weights.h"

#include <fmt/ranges.h>

#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoints/bitsandbytes.h"
#include "quant/quantize.h"

namespace temper {
namespace {

// Only linear layers inside the blocks compute with quantised weights.
bool is_projection(const std::string& name) { return name.ends_with("_proj.weight"); }

class StoredWeights final : public Weights {
 public:
  StoredWeights(TensorMap tensors, const Path& source)
      : tensors_(std::move(tensors)), source_(source.string()) {}

  DType type_of(const std::string& name) const override {
    if (const auto type = bitsandbytes_type(tensors_, name)) return is_projection(name) ? *type : DType::kF32;
    const auto found = tensors_.find(name);
    return found != tensors_.end() && is_float(found->second.type) ? found->second.type : DType::kBF16;
  }

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    if (shape.size() == 2 && (is_projection(name) || name == "lm_head.weight") &&
        bitsandbytes_type(tensors_, name))
      return take_quantized(name, shape[0], shape[1]);
    auto entry = tensors_.extract(name);
    if (!entry) fail("{}: the tensor {} is missing", source_, name);
    const HostTensor& tensor = entry.mapped();
    if (tensor.shape != shape || !is_float(tensor.type)) {
      fail("{}: the tensor {} is {}{}, but the configuration calls for floats of shape {}", source_, name,
           name_of(tensor.type), tensor.shape, shape);
    }
    return tensor;
  }

  void finish() override {
    const size_t frequencies =
        std::erase_if(tensors_, [](const auto& entry) { return entry.first.ends_with(".inv_freq"); });
    if (frequencies > 0)
      inform("{}: RoPE frequencies come from the configuration, not from the stored inv_freq", source_);
    if (tensors_.empty()) return;
    fail("{}: the model has no place for the tensor {}{}", source_, to_text(tensors_.begin()->first),
         tensors_.size() > 1 ? fmt::format(" and {} more", tensors_.size() - 1) : "");
  }

 private:
  HostTensor take_quantized(const std::string& name, int64_t rows, int64_t cols) {
    HostTensor matrix = naming(source_, [&] { return take_bitsandbytes(tensors_, name, rows, cols); });
    if (is_projection(name)) return matrix;
    inform("{}: {} is decoded while loading, so it saves no memory", source_, name);
    return decoded(matrix);
  }

  TensorMap tensors_;
  std::string source_;
};

}  // namespace

void check_modules(Weights& weights, const std::vector<Module>& modules) {
  for (const Module& module : modules) {
    release_pages(weights.take(module.name + ".weight", module.shape()));
    if (module.has_bias) weights.take(module.name + ".bias", {module.out});
  }
  weights.finish();
}

bool are_equal(const HostTensor& a, const HostTensor& b) {
  return a.type == b.type && a.shape == b.shape && std::memcmp(a.data, b.data, a.bytes()) == 0;
}

void decode_rows(const HostTensor& matrix, int64_t first, int64_t count, float* to) {
  const int64_t cols = matrix.shape[1];
  if (is_quantized(matrix.type))
    return dequantize(matrix.type, matrix.data, matrix.shape[0], cols, first, count, to);
  convert(matrix.type, static_cast<const char*>(matrix.data) + first * cols * size_of(matrix.type),
          DType::kF32, to, count * cols);
}

HostTensor decoded(const HostTensor& matrix) {
  if (is_float(matrix.type)) return matrix;
  std::vector<float> values(matrix.count());
  decode_rows(matrix, 0, matrix.shape[0], values.data());
  return HostTensor::from_floats(std::move(values), matrix.shape);
}

std::unique_ptr<Weights> stored_weights(TensorMap tensors, const Path& source) {
  return std::make_unique<StoredWeights>(std::move(tensors), source);
}

}  // namespace temper
