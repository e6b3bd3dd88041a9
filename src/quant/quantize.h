#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/random.h"
#include "quant/dtype.h"
#include "quant/host_tensor.h"

// Encodes and decodes the matrices that quant/quantized.h lays out. docs/quantisation.md compares the results
// with bitsandbytes' own.
namespace temper {

// `matrix` holds floats, at any alignment, and `type` is any quantised one. The bytes do not depend on
// `threads`, where 0 means one for each core. A weight that is not finite, or a width that is not whole
// blocks of a GGUF type, is an Error, which the caller prefixes with the tensor's name.
HostTensor quantize(const HostTensor& matrix, DType type, int threads = 0);

// Writes `row_count` rows of the [rows, cols] matrix at `data`, from `first_row` on, with no gaps.
void dequantize(DType type, const void* data, int64_t rows, int64_t cols, int64_t first_row,
                int64_t row_count, float* to);

// bitsandbytes' "dynamic" 8-bit code, in ascending order. Both forms hold 0 and 1; the signed one lacks -1.
const std::array<float, 256>& dynamic_code_values(bool is_signed);

// A quantised matrix that is still to be filled in. Everything but its codes starts as zero.
struct QuantizedBuffer {
  QuantizedBuffer(DType type, int64_t rows, int64_t cols);

  float* floats_at(int64_t offset) const { return reinterpret_cast<float*>(bytes + offset); }

  QuantizedLayout layout;
  HostTensor tensor;  // owns `bytes`
  uint8_t* bytes;
};

// Moves each value to one of its two neighbours in `type`, which is f16 or bf16, with the odds that keep its
// mean. So a change far below a step survives on average, where rounding to nearest erases it. A value that
// `type` holds stays as it is, and so does one beyond its range.
void round_stochastically(DType type, std::span<float> values, Random random);

}  // namespace temper
