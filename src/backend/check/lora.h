#pragma once

#include "backend/check/family.h"

namespace temper::cases {

// A size at which fused LoRA products sum across groups both ways.
constexpr int64_t kLoraRows = 270;
constexpr int64_t kLoraCols = 556;

// Of the products whose operands' names start with `name`.
void add_lora_errors(ErrorModel& m, const std::string& name, const ops::LoraOutputGradient& lora,
                     const Inexact& dy);

}  // namespace temper::cases
