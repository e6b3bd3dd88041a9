#pragma once

#include "backend/cpu/cpu_ops.h"

namespace temper::cpu {

inline int32_t* integer_row(const Tensor& tensor, int64_t row) {
  return reinterpret_cast<int32_t*>(Matrix::of(tensor).address(row));
}

// Fills `starts` as ops::SortRoutes does, and gives each row's route, as i * k + j. A choice that is no
// expert's number is an Error.
void sort_by_expert(const Tensor& choices, int64_t experts, int32_t* starts, int32_t* routes);

}  // namespace temper::cpu
