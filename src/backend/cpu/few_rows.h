#pragma once

#include "backend/cpu/gemm.h"

namespace temper::cpu {

// gemm() for at most kFewRows rows, where a's rows and b's columns are adjacent in memory. This reads b once,
// as it lies, and adds in gemm()'s order. It does as many of the first columns as suit its vectors, and
// returns their number: none, unless b is f32, NF4 or Int8.
int64_t multiply_few_rows(const Product& product);

}  // namespace temper::cpu
