#include "models/language/gguf/gguf_model.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>

#include "base/digest.h"
#include "base/error.h"
#include "base/log.h"

namespace temper {
namespace {

// Another architecture is the likelier reason for tensors that cannot be read, so it is looked at first.
GgufFile read_gguf_model(const Path& file) {
  try {
    return read_gguf(file);
  } catch (const Error&) {
    const GgufMetadata metadata = read_gguf_metadata(file);
    naming(file.string(), [&] { gguf_family(metadata); });
    throw;
  }
}

// Every tensor is matched with its place at once, so that a misfit is found before anything is loaded.
class GgufWeights final : public Weights {
 public:
  GgufWeights(TensorMap tensors, const DecoderConfig& config, std::string source)
      : source_(std::move(source)) {
    if (const auto is_unused = config.family.is_unused)
      std::erase_if(tensors, [&](const auto& entry) { return is_unused(config, entry.first); });
    for (const Module& module : gguf_modules(config)) {
      const auto claim = [&](const std::string& name, const std::vector<int64_t>& stored_shape,
                             const std::vector<int64_t>& shape) {
        auto entry = tensors.extract(name);
        if (!entry) fail("{}: the tensor {} is missing", source_, name);
        if (entry.mapped().shape != stored_shape && entry.mapped().shape != shape) {
          fail("{}: the tensor {} has the shape {}, but the metadata calls for {}", source_, name,
               entry.mapped().shape, stored_shape);
        }
        entry.mapped().shape = shape;
        return Entry{std::move(entry.mapped()), module.gguf.adjacent_head_size, module.offset,
                     module.gguf.negative_exponential};
      };
      entries_[module.weight_name()] = claim(module.gguf_weight_name(), module.gguf_shape(), module.shape());
      if (module.has_bias)
        entries_[module.bias_name()] =
            claim(module.gguf_name + ".bias", module.bias_shape(), module.bias_shape());
    }
    if (tensors.empty()) return;
    fail("{}: the model has no place for the tensor {:?}{}", source_, tensors.begin()->first,
         tensors.size() > 1 ? fmt::format(" and {} more", tensors.size() - 1) : "");
  }

  bool has(const std::string& name) const override { return entries_.contains(name); }

  DType type_of(const std::string& name) const override {
    const auto found = entries_.find(name);
    return found == entries_.end() || found->second.offset != 0 ? DType::kF32 : found->second.tensor.type;
  }

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    const auto found = entries_.find(name);
    if (found == entries_.end() || found->second.tensor.shape != shape)
      fail("{}: it has no tensor of shape {} for {}", source_, shape, name);
    const Entry& entry = found->second;
    if (entry.adjacent_head_size > 0) {
      HostTensor copy = reordered(entry.tensor, entry.adjacent_head_size, RowOrderOf::kHuggingFace);
      release_pages(entry.tensor);
      return copy;
    }
    if (is_quantized(entry.tensor.type) && entry.offset == 0)
      return {entry.tensor.type, {entry.tensor.rows(), shape.back()}, entry.tensor.data, entry.tensor.owner};
    if (entry.offset == 0 && !entry.negative_exponential) return entry.tensor;
    std::vector<float> values = entry.tensor.to_floats();
    for (float& value : values) value = entry.negative_exponential ? std::log(-value) : value - entry.offset;
    return HostTensor::from_floats(std::move(values), shape);
  }

 private:
  struct Entry {
    HostTensor tensor;
    int64_t adjacent_head_size = 0;
    float offset = 0;
    bool negative_exponential = false;
  };

  std::map<std::string, Entry> entries_;
  std::string source_;
};

}  // namespace

GgufConfig read_gguf_config(const Path& file) { return read_gguf_config(read_gguf_model(file), file); }

std::optional<int64_t> gguf_stated_context(const Path& file) {
  const GgufMetadata metadata = read_gguf_metadata(file);
  const std::optional<int64_t> context = naming(file.string(), [&] {
    return metadata.whole_number(metadata.at<std::string>("general.architecture") + ".context_length");
  });
  return context > 0 ? context : std::nullopt;
}

std::string gguf_fingerprint(const Path& file) {
  const GgufFile model = read_gguf_model(file);
  std::string facts = read_gguf_config(model, file).fingerprinted;
  for (const auto& [name, tensor] : model.tensors) {
    facts += fmt::format(" {} {} ", name, name_of(tensor.type));
    facts += tensor.view().substr(0, kKiB);
  }
  return digest(facts);
}

ModelSpec gguf_spec(const DecoderConfig& config, const Path& file) {
  GgufFile model = read_gguf_model(file);
  const GgufConfig stated = read_gguf_config(model, file);
  if (!stated.remark.empty()) inform("{}: {}", file, stated.remark);
  for (const std::string& name : stated.tensors) model.tensors.erase(name);
  // Reordered rows are copies, which a memory plan cannot count on dropping.
  return {config, std::make_unique<GgufWeights>(std::move(model.tensors), config, file), std::nullopt,
          !config.family.gguf.adjacent_rope};
}

std::vector<Module> gguf_parts_of(const DecoderConfig& config, const Module& module) {
  return module.is_gate_up() && !config.family.gguf.fused_experts ? module.halves() : std::vector{module};
}

std::vector<Module> gguf_modules(const DecoderConfig& config) {
  std::vector<Module> parts;
  for (const Module& module : all_modules(config))
    std::ranges::copy(gguf_parts_of(config, module), std::back_inserter(parts));
  return parts;
}

HostTensor reordered(const HostTensor& tensor, int64_t head_size, RowOrderOf wanted) {
  if (head_size == 0) return tensor;
  const int64_t row_bytes = tensor.bytes() / tensor.shape[0];
  const std::shared_ptr<char[]> bytes(new char[tensor.bytes()]);
  for (int64_t row = 0; row < tensor.shape[0]; ++row) {
    const int64_t in_halves = row_in_halves(row, head_size);
    const auto [to, from] =
        wanted == RowOrderOf::kGguf ? std::pair(row, in_halves) : std::pair(in_halves, row);
    std::memcpy(bytes.get() + to * row_bytes, static_cast<const char*>(tensor.data) + from * row_bytes,
                row_bytes);
  }
  return {tensor.type, tensor.shape, bytes.get(), bytes};
}

}  // namespace temper
