#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "formats/safetensors.h"
#include "models/image/lora_file.h"
#include "nn/tape.h"

namespace temper {

using TokenIds = std::vector<int32_t>;

// A text model whose weights stay in their files, and come to the device a layer at a time. Making one reads
// its configuration and checks every tensor's name and shape.
class TextEncoder {
 public:
  virtual ~TextEncoder() = default;

  // Gives each sequence's last states, [tokens, width], to `take` in order. Sequences go through a layer one
  // by one, so none affects another's result.
  void encode(Backend& backend, std::span<const TokenIds> sequences,
              const std::function<void(size_t, HostTensor)>& take) const;

 protected:
  // It holds its weights, and maps one sequence's states to the next ones.
  using Layer = std::function<Tensor(nn::Tape& tape, const Tensor& x)>;
  // It holds what all layers share.
  using LayerLoader = std::function<Layer(int64_t index)>;

  explicit TextEncoder(Path folder) : folder_(std::move(folder)) {}
  // For sequences of up to `longest` tokens.
  virtual LayerLoader start(Backend& backend, int64_t longest) const = 0;

  Path folder_;
  TensorMap tensors_;
  HostTensor token_table_;     // [vocabulary, width]
  HostTensor position_table_;  // optional, [positions, width]
  int64_t layers_ = 0;         // with the last norm, if that is applied

 private:
  std::vector<float> embed(const TokenIds& ids) const;
  std::vector<Tensor> encode_group(Backend& backend, const LayerLoader& load,
                                   std::span<const TokenIds> group) const;
};

// Each takes a pipeline's subfolder. Qwen3's states are those before its last layer.
std::unique_ptr<TextEncoder> open_qwen3_encoder(const Path& folder, int64_t length);
std::unique_ptr<TextEncoder> open_t5_encoder(const Path& folder);

struct ClipEncoder {
  std::unique_ptr<TextEncoder> encoder;
  std::function<int64_t(const TokenIds&)> pooled_row;
};

// `updates` are as in TextLoras.
ClipEncoder open_clip_encoder(const Path& folder, int64_t length, const LoraUpdates& updates);

// What the encoders share.

Tensor load_vector(Backend& backend, const HostTensor& values);  // f32 [1, n]
Tensor load_integers(Backend& backend, int64_t count,
                     const std::function<int64_t(int64_t)>& value_at);  // i32 [1, count]
// x weight^T + bias + addend, of which the last two are optional.
Tensor apply_linear(nn::Tape& tape, const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                    const Tensor& addend = {});

}  // namespace temper
