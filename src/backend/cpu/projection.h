#pragma once

#include <algorithm>
#include <atomic>
#include <span>

#include "backend/cpu/cpu_ops.h"

// What ops::Project and ops::ExpertProject are made of. A task finds a tile of y in its thread's scratch
// memory, and finishes it from there. No sum's order depends on the tiles.
namespace temper::cpu {

constexpr int64_t kMostTileRows = 768;

// What the weights are multiplied by: the same rows in up to three forms.
struct ProjectedInput {
  Matrix exact;
  RoundedGroup* groups;  // null unless a weight needs them
  float* reordered;      // likewise

  // Makes room in the context for the forms that these weights need of so many rows, in so many inputs.
  static void reserve(Context& context, std::span<const Tensor> weights, int64_t rows, int64_t inputs);
  // The input number `index` of those, which has the rows from `first` on.
  static ProjectedInput in(Context& context, std::span<const Tensor> weights, const Matrix& exact,
                           int64_t first = 0, int64_t index = 0);

  // Makes the other forms of a row.
  void prepare(int64_t row) const;
  void multiply(Range rows, const Matrix& weight, const Matrix& out, PackedBlock& packed) const;

 private:
  RoundedRows rounded(int64_t row) const;
};

struct Projection {
  struct Part {
    Matrix weight;
    Matrix lora_down, lora_b;  // without rows if there is no LoRA
  };

  ProjectedInput input;
  std::array<Part, 3> parts;
  const float* bias = nullptr;
  float lora_scale = 1;
  std::optional<ops::Activation> gate;
  Matrix addend, out;
  const int32_t* out_rows = nullptr;  // where the input's rows go, if they are not in order

  void finish_tile(Range rows, Range cols, ThreadScratch& scratch) const;

 private:
  void find_tile(Range rows, int64_t first, const Matrix& tile, ThreadScratch& scratch) const;
};

// As wide as can be, but with enough tiles that the threads finish together.
int64_t projected_tile_cols(int64_t cols, int64_t threads);

// Calls visit(tile, scratch) for each. Memory is fastest in long streams, so a thread takes a run of tiles,
// and the runs shrink towards the end.
template <class Visit>
void for_each_tile(Context& context, int64_t tiles, int64_t operations, const Visit& visit) {
  const int64_t threads = operations < kSmallProduct ? 1 : std::min<int64_t>(tiles, context.pool.size());
  std::atomic<int64_t> claimed = 0;
  context.pool.for_each(threads, [&](int64_t /*task*/, int thread) {
    while (true) {
      const int64_t count = std::max<int64_t>(1, (tiles - claimed) / (2 * threads)),
                    first = claimed.fetch_add(count);
      if (first >= tiles) return;
      for (int64_t tile = first; tile < std::min(tiles, first + count); ++tile)
        visit(tile, context.scratch[thread]);
    }
  });
}

}  // namespace temper::cpu
