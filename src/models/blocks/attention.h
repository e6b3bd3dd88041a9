#pragma once

#include <optional>

#include "models/block.h"
#include "models/blocks/rope_table.h"

namespace temper {

struct AttentionOptions {
  Module norm;
  Module q_norm, k_norm, output_norm;  // optional; the first two act on each head
  std::vector<Module> qkv;             // three projections, or one that gives all three
  Module out;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  float epsilon = 0;
  float scale = 1;     // of the scores
  float soft_cap = 0;  // of the scores, or 0
  int64_t window = 0;  // as in PassNeeds
  std::optional<Rotation> rotation;
};

// Causal self-attention with grouped queries, whose state is its keys and values.
std::shared_ptr<const Block> attention_block(AttentionOptions options);

}  // namespace temper
