#pragma once

#include "backend/check/case_parts.h"

// Cases of the ops that serve generation.
namespace temper::cases {

struct ProjectCase {
  struct Weight {
    DType stored;
    int64_t out;
    int64_t rank = 0;
  };

  int64_t rows, in;
  std::vector<Weight> weights;
  bool norm = false, bias = false, addend = false, f32 = false;
  std::optional<ops::Activation> gate;

  ops::Op make(CaseTensors& t) const;
};

// q, k and v lie side by side in one matrix.
struct StoreKeysCase {
  int64_t rows, heads, kv_heads, head_size;
  int64_t pairs;  // 0 for no rotation
  bool norm = false;

  ops::Op make(CaseTensors& t) const;
};

// The sequences lie in the cache in no order, with NaN between them: what one holds must not reach another.
struct CachedAttentionCase {
  std::vector<int32_t> lengths;  // one for each query; a negative one is the start of the previous range
  int64_t heads, kv_heads, head_size;
  float soft_cap = 0;
  float sharpness = 6;  // as in AttentionCase

  ops::Op make(CaseTensors& t) const;
};

struct LogitPenaltyCase {
  int64_t vocabulary, count;

  ops::Op make(CaseTensors& t) const;
};

// A row for each filter, for all together, and for each kind of logit that is not finite. Thresholds are put
// well between tokens, so that every correct backend makes the same choice.
struct SampleCase {
  int64_t vocabulary;
  int64_t likely;     // tokens, from 16 to a few thousand, that hold most of the weight
  bool tied = false;  // logits take few values, with zeros of both signs among the likely ones
  int64_t rows = 16;  // the first so many

  ops::Op make(CaseTensors& t) const;
};

}  // namespace temper::cases
