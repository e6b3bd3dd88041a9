#pragma once

#include <functional>
#include <span>
#include <vector>

#include "checkpoints/lora_updates.h"
#include "models/blocks/token_block.h"

namespace temper {

using TokenIds = std::vector<int32_t>;

// A text model whose weights stay in their files, and come to the device a layer at a time.
struct TextEncoder {
  Path folder;
  TensorMap tensors;
  std::vector<Layer> layers;  // of TokenBlocks, with the last norm if that is applied
  HostTensor token_table;     // [vocabulary, width]
  HostTensor position_table;  // optional, [positions, width]
  // Optional: gives TokenPass::score_biases for sequences of up to `longest` tokens.
  std::function<std::vector<Tensor>(Backend&, int64_t longest)> load_score_biases;

  // Gives each sequence's last states, [tokens, width], to `take` in order. Sequences go through a layer one
  // by one, so none affects another's result.
  void encode(Backend& backend, std::span<const TokenIds> sequences,
              const std::function<void(size_t, HostTensor)>& take) const;
};

// Each of these reads a pipeline's subfolder, and checks every tensor's name and shape.

// The states are those before its last layer.
TextEncoder open_qwen3_encoder(const Path& folder, int64_t length);
TextEncoder open_t5_encoder(const Path& folder);

struct ClipEncoder {
  TextEncoder encoder;
  std::function<int64_t(const TokenIds&)> pooled_row;
};

// `updates` are by their modules' paths from "encoder" on, with underscores for dots.
ClipEncoder open_clip_encoder(const Path& folder, int64_t length, LoraUpdates updates);

}  // namespace temper
