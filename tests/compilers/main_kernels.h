#pragma once

#include <vector>

#include "compilers/targets.h"
#include "ops/ops.h"

// The kernels that a model of today spends its time in, as its ops would launch them in their default shapes.
namespace temper {

using Texts = std::vector<gpu::KernelText>;

Texts product_kernel(const Target& target, ops::Layout layout, DType weight);
Texts attention_kernel(const Target& target, int64_t head_size);
Texts attention_backward_kernels(const Target& target, int64_t head_size);
Texts decoding_kernel(const Target& target, DType weight, int64_t rows = 1);
Texts cached_attention_kernel(const Target& target, int64_t head_size);  // for four heads to a KV head

// A launcher's constant, or THREADS.
int constant_of(const gpu::KernelText& text, const std::string& name);

}  // namespace temper
