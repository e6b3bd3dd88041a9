#pragma once

#include <optional>

#include "models/block.h"
#include "models/blocks/rope_table.h"

namespace temper {

struct AttentionOptions {
  Module norm;
  Module q_norm, k_norm, v_norm;  // optional, on each head
  Module output_norm;             // optional
  Module sinks;                   // optional, as in ops::AddSinks
  // Three projections, or one that gives all three. With two, the values start as the keys do; and a block
  // that takes shared keys has only the queries'.
  std::vector<Module> qkv;
  Module out;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  float epsilon = 0;
  float scale = 1;                   // of the scores
  float soft_cap = 0;                // of the scores, or 0
  int64_t window = 0;                // as in PassNeeds
  std::optional<Rotation> rotation;  // its growth is only the queries'
  bool gated = false;  // a gate follows each head of the queries, and its sigmoid scales the result

  // Later layers may use this one's keys and values. Those that do have the same `shared_keys`, from 0 up.
  enum class Sharing { kNone, kGives, kTakes };
  Sharing sharing = Sharing::kNone;
  size_t shared_keys = 0;
};

// Causal self-attention with grouped queries, whose state is its keys and values.
std::shared_ptr<const Block> attention_block(AttentionOptions options);

}  // namespace temper
