#pragma once

#include <cstdint>

namespace temper::cpu {

// The delta rule works on up to this many rows of a head's state, which stay in the first-level cache.
constexpr int64_t kDeltaRows = 32;

// One token of ops::DeltaRule, for some rows of one head's state.
struct DeltaToken {
  const float* q;  // normalised, like k
  const float* k;
  const float* v;  // a value for each row
  int64_t rows;    // a multiple of 4
  int64_t key_size;
  float beta, decay;
};

// What RecurrentKernels::retreat adds to.
struct DeltaTokenGradients {
  float* q;
  float* k;
  float* v;  // replaced
  float beta = 0, decay = 0;
};

struct RecurrentKernels {
  // out = start + the sum of `count` products of two rows of `n`. `start` may be null, and `out` one of the
  // rows.
  void (*sum_products)(const float* start, const float* const* a, const float* const* b, int64_t count,
                       float* out, int64_t n);
  // Takes the state past the token; `to` may be `from`. Gives each row's result, and its v - decay * S k.
  void (*advance)(const DeltaToken& token, const float* from, float* to, float* out, float* errors);
  // Takes the state's gradient back before the token, given the state there and advance's errors.
  void (*retreat)(const DeltaToken& token, const float* state, const float* errors, const float* grad_out,
                  float* grad_state, DeltaTokenGradients& grads);
};

// The loops for the best instruction set that this processor has.
const RecurrentKernels& recurrent_kernels();

}  // namespace temper::cpu
