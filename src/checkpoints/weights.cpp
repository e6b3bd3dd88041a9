#include "checkpoints/weights.h"

#include <fmt/ranges.h>

#include <array>
#include <cstring>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoints/bitsandbytes.h"
#include "checkpoints/fp8.h"
#include "checkpoints/mlx_weights.h"
#include "checkpoints/mxfp4.h"
#include "quant/quantize.h"

namespace temper {
namespace {

// A way to store a quantised weight as several tensors.
struct PartsReader {
  std::optional<DType> (*type)(const TensorMap& tensors, const std::string& name);
  HostTensor (*take)(TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape);
};

constexpr std::array kPartsReaders{PartsReader{bitsandbytes_type, take_bitsandbytes},
                                   PartsReader{mxfp4_type, take_mxfp4}, PartsReader{fp8_type, take_fp8},
                                   PartsReader{mlx_type, take_mlx}};

// Null for a tensor that is missing or has no parts, and for an adapter's.
const PartsReader* reader_of(const TensorMap& tensors, const std::string& name) {
  if (name.starts_with("base_model.") || name.find(".lora_") != std::string::npos) return nullptr;
  for (const PartsReader& reader : kPartsReaders) {
    if (reader.type(tensors, name)) return &reader;
  }
  return nullptr;
}

// The embeddings and the head are read a row at a time, which a planar type does not allow.
bool is_decoded(const std::string& name, DType stored) {
  const auto is_of = [&](const char* module) { return name == std::string(module) + ".weight"; };
  return !is_gguf_type(stored) && (is_of(kEmbeddingModule) || is_of(kHeadModule));
}

class StoredWeights final : public Weights {
 public:
  StoredWeights(TensorMap tensors, const Path& source)
      : tensors_(std::move(tensors)), source_(source.string()) {}

  bool has(const std::string& name) const override {
    return tensors_.contains(name) || taken_.contains(name) || reader_of(tensors_, name) != nullptr;
  }

  DType type_of(const std::string& name) const override {
    if (const PartsReader* reader = reader_of(tensors_, name)) {
      const DType type = reader->type(tensors_, name).value();
      return is_decoded(name, type) ? DType::kF32 : type;
    }
    const auto found = tensors_.find(name);
    return found != tensors_.end() && is_float(found->second.type) ? found->second.type : DType::kBF16;
  }

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    const PartsReader* reader = shape.size() == 2 || shape.size() == 3 ? reader_of(tensors_, name) : nullptr;
    HostTensor tensor = reader != nullptr ? take_quantized(*reader, name, shape) : take_plain(name, shape);
    taken_.insert(name);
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
  HostTensor take_plain(const std::string& name, const std::vector<int64_t>& shape) {
    auto entry = tensors_.extract(name);
    if (!entry) fail("{}: the tensor {} is missing", source_, name);
    const HostTensor& tensor = entry.mapped();
    if (tensor.shape != shape || !is_float(tensor.type)) {
      fail("{}: the tensor {} is {}{}, but the configuration calls for floats of shape {}", source_, name,
           name_of(tensor.type), tensor.shape, shape);
    }
    return tensor;
  }

  HostTensor take_quantized(const PartsReader& reader, const std::string& name,
                            const std::vector<int64_t>& shape) {
    HostTensor matrix = naming(source_, [&] { return reader.take(tensors_, name, shape); });
    if (is_float(matrix.type) && !std::exchange(told_of_f32_scales_, true))
      inform("{}: weights whose scales are f32 are decoded while loading, so they save no memory", source_);
    if (is_float(matrix.type) || !is_decoded(name, matrix.type)) return matrix;
    inform("{}: {} is decoded while loading, so it saves no memory", source_, name);
    return decoded(matrix);
  }

  TensorMap tensors_;
  std::set<std::string> taken_;
  std::string source_;
  bool told_of_f32_scales_ = false;
};

}  // namespace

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

bool has_repacked_weights(const TensorMap& tensors) {
  return std::ranges::any_of(tensors, [](const auto& entry) {
    return entry.second.type == DType::kU32 || entry.first.ends_with("_blocks");
  });
}

std::unique_ptr<Weights> stored_weights(TensorMap tensors, const Path& source) {
  return std::make_unique<StoredWeights>(std::move(tensors), source);
}

}  // namespace temper
