#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace temper {

// Sequences packed end to end, with no padding. Each token sees only itself and the earlier ones of its
// sequence.
struct TokenBatch {
  std::vector<int32_t> ids;
  std::vector<int32_t> positions;
  std::vector<int32_t> key_begin;  // as in ops::Attention
  std::vector<int32_t> key_end;
  std::vector<int32_t> starts;         // of the sequences
  std::vector<int32_t> outputs;        // the tokens whose predictions are wanted
  std::vector<int32_t> labels;         // for a loss: what should follow each of those
  std::vector<float> gradient_scales;  // and how much each counts in the gradient

  int64_t size() const { return std::ssize(ids); }

  // `cached` is the number of the sequence's earlier tokens that a KV cache holds. Such a sequence is alone.
  void add_sequence(std::span<const int32_t> tokens, int64_t cached = 0) {
    const auto first_key = static_cast<int32_t>(size());
    starts.push_back(first_key);
    auto position = static_cast<int32_t>(cached);
    for (const int32_t id : tokens) {
      ids.push_back(id);
      positions.push_back(position++);
      key_begin.push_back(first_key);
      key_end.push_back(first_key + position);
    }
  }
};

}  // namespace temper
