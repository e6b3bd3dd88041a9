#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backend/cpu/gemm.h"
#include "backend/cpu/integer_product.h"
#include "ops/ops.h"
#include "system/thread_pool.h"

// The ops on the CPU. Each has passed ops::check, and has finished when it returns. No result depends on
// timing.
namespace temper::cpu {

// Waking other threads costs more than this many multiply-adds.
constexpr int64_t kSmallProduct = 1 << 16;

// Attention works on tiles of at most this many queries and keys.
constexpr int64_t kTileQueries = 8 * kGemmRows;
constexpr int64_t kTileKeys = 4 * kGemmCols;
// Not a power of two, at which the elements of a column would compete for a few sets of the cache.
constexpr int64_t kTileStride = kTileKeys + 16;

// Uninitialised memory that only grows, so only what is used becomes resident.
template <class Value>
class Scratch {
 public:
  // What it held may be lost.
  void reserve(int64_t count) {
    if (count <= size_) return;
    values_.reset(new Value[count]);
    size_ = count;
  }

  Value* data() const { return values_.get(); }

 private:
  std::unique_ptr<Value[]> values_;
  int64_t size_ = 0;
};

struct ThreadScratch {
  PackedBlock packed;
  alignas(64) std::array<float, kTileQueries * kTileStride> scores;
  alignas(64) std::array<float, kTileQueries * kTileStride> score_grads;
  Scratch<float> values;  // for the ops of generation
  Scratch<int32_t> ids;
};

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// Consecutive queries that share no key with any others: a segment, usually.
struct AttentionGroup {
  Range queries;
  Range keys;
};

// Some of a group's queries, or of its keys.
struct AttentionStrip {
  AttentionGroup group;
  Range part;
};

struct Context {
  explicit Context(int threads) : pool(threads), scratch(new ThreadScratch[threads]) {}

  ThreadPool pool;
  std::unique_ptr<ThreadScratch[]> scratch;  // uninitialised, so only what is used becomes resident

  // How the current attention op is divided. See reserve_for().
  std::vector<AttentionGroup> groups;
  std::vector<AttentionStrip> strips;

  Scratch<int32_t> routes;        // ExpertProject's, sorted
  Scratch<float> chunk;           // see for_each_chunk()
  Scratch<float> widened;         // Fp8Matmul's left factor
  Scratch<float> normed;          // Project's input
  Scratch<RoundedGroup> rounded;  // Project's input, for GGUF's types
  Scratch<float> reordered;       // Project's input, for floating-point weights
  Scratch<float> columns;         // the norms' values for each column
};

inline void reserve_on_each_thread(Context& context, int64_t values, int64_t ids = 0) {
  for (int thread = 0; thread < context.pool.size(); ++thread) {
    context.scratch[thread].values.reserve(values);
    context.scratch[thread].ids.reserve(ids);
  }
}

// Each family's file defines run() for its ops.
#define TEMPER_DECLARE_CPU_OP(Name) void run(const ops::Name& op, Context& context);
TEMPER_ALL_OPS(TEMPER_DECLARE_CPU_OP)

// Comes before run(), and makes so much room in the context that running an op of that shape allocates
// nothing.
template <class Op>
void reserve_for(const Op& /*op*/, Context& /*context*/) {}
void reserve_for(const ops::ExpertLoraGradient& op, Context& context);
void reserve_for(const ops::ExpertMatmul& op, Context& context);
void reserve_for(const ops::ExpertProject& op, Context& context);
void reserve_for(const ops::Attention& op, Context& context);
void reserve_for(const ops::AttentionBackward& op, Context& context);
void reserve_for(const ops::CachedAttention& op, Context& context);
void reserve_for(const ops::GroupNorm& op, Context& context);
void reserve_for(const ops::Modulate& op, Context& context);
void reserve_for(const ops::ModulateBackward& op, Context& context);
void reserve_for(const ops::Project& op, Context& context);
void reserve_for(const ops::Sample& op, Context& context);
void reserve_for(const ops::LoraDown& op, Context& context);
void reserve_for(const ops::LoraDownBackward& op, Context& context);
void reserve_for(const ops::DroppedProduct& op, Context& context);
void reserve_for(const ops::Fp8Matmul& op, Context& context);
void reserve_for(const ops::SwiGlu& op, Context& context);
void reserve_for(const ops::SwiGluBackward& op, Context& context);
void reserve_for(const ops::DeltaRule& op, Context& context);
void reserve_for(const ops::DeltaRuleBackward& op, Context& context);
void reserve_for(const ops::DeltaNetStep& op, Context& context);

Product product_of(const ops::Matmul& op);  // without the extra one; an addend must be in `out` already

inline float* floats(const Tensor& tensor, int64_t row = 0, int64_t col = 0) {
  return Matrix::of(tensor).floats(row, col);
}

inline const int32_t* integers(const Tensor& tensor) {
  return reinterpret_cast<const int32_t*>(Matrix::of(tensor).data);
}

}  // namespace temper::cpu
