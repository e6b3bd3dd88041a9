#pragma once

#include <optional>
#include <string>

#include "base/error.h"
#include "quant/host_tensor.h"

namespace temper {

// A module's LoRA matrices, in floating point. Those of experts lie one under the other.
struct LoraPair {
  HostTensor a;  // [rank, in]
  HostTensor b;  // [out, rank]
};

// What a 16-bit type must keep of a tensor.
enum class Fidelity {
  kLargeValues,  // no value overflows
  kSmallValues,  // nor is the mean magnitude among f16's subnormals, where f16 is coarser than bf16
  kEveryBit,     // no value is rounded
};

// A type cannot hold a tensor as its Fidelity asks.
class NarrowTypeError : public Error {
 public:
  using Error::Error;
};

// The tensor `factor * (base + scale * B A + addend)`, which is worked out a few rows at a time.
struct MergedTensor {
  std::string name;  // for messages, and the seed of stochastic rounding
  HostTensor base;   // of any type
  std::optional<LoraPair> lora;
  float scale = 1;
  float addend = 0;
  float factor = 1;
  bool stochastic = false;  // round to f16 or bf16 stochastically, instead of to nearest
  Fidelity fidelity = Fidelity::kLargeValues;
  // If given, the result is a matrix of these rows, and has the columns in this order.
  std::vector<int64_t> rows, columns;

  // The sums are in f32, and rounded to `type` once. A value that is not finite is an Error. The bytes
  // do not depend on `threads`, where 0 means one for each core.
  HostTensor as(DType type, int threads) const;
};

}  // namespace temper
