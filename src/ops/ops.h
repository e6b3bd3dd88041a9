#pragma once

#include <variant>

#include "ops/attention.h"
#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/experts.h"
#include "ops/fp8.h"
#include "ops/heads.h"
#include "ops/lora.h"
#include "ops/matmul.h"
#include "ops/norm.h"
#include "ops/optimizer.h"
#include "ops/project.h"
#include "ops/recurrent.h"
#include "ops/routing.h"
#include "ops/sample.h"
#include "ops/softmax.h"
#include "ops/swiglu.h"

// Gives X(Name) for each op, from which each backend declares what it must define. A family has the same file
// name here, in backend/cpu, gpu/kernels, gpu/launchers and check, and in the tests' reference.
// clang-format off
#define TEMPER_ALL_OPS(X) \
  TEMPER_COPY_OPS(X) TEMPER_MATMUL_OPS(X) TEMPER_NORM_OPS(X) TEMPER_HEADS_OPS(X) \
  TEMPER_ATTENTION_OPS(X) TEMPER_LORA_OPS(X) TEMPER_ELEMENTWISE_OPS(X) TEMPER_SWIGLU_OPS(X) \
  TEMPER_SOFTMAX_OPS(X) TEMPER_OPTIMIZER_OPS(X) TEMPER_PROJECT_OPS(X) TEMPER_SAMPLE_OPS(X) \
  TEMPER_ROUTING_OPS(X) TEMPER_EXPERTS_OPS(X) TEMPER_RECURRENT_OPS(X) TEMPER_FP8_OPS(X)
// clang-format on

namespace temper::ops {

template <class Ignored, class... Ops>
using VariantOf = std::variant<Ops...>;
#define TEMPER_AFTER_COMMA(Name) , Name
using Op = VariantOf<void TEMPER_ALL_OPS(TEMPER_AFTER_COMMA)>;

const OpInfo& info_of(const Op& op);
inline std::string_view name_of(const Op& op) { return info_of(op).name; }
std::string kind_of(const Op& op);  // "rope", "matmul nt n=4096 k=14336 nf4"
Cost cost_of(const Op& op, const ReadIntegers& read);

// The tensors of a valid op, for code that treats all ops alike.
std::vector<Operand> operands_of(Op& op);

// Throws an Error unless the op's shapes and types are right, and its operands are on the device.
void check(const Op& op, DType activation);

}  // namespace temper::ops
