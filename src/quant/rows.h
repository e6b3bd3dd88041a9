#pragma once

#include <span>

#include "quant/host_tensor.h"

// Makes a matrix from the rows of others, of floats or of any quantised type, with exactly their values.
// NF4's blocks cannot be cut: where one would be, the result is an Error, which the caller prefixes with the
// tensor's name.
namespace temper {

// The type of the results. NF4's groups of scales span rows, so kNF4 becomes kNF4Single.
constexpr DType stacked_type(DType type) { return type == DType::kNF4 ? DType::kNF4Single : type; }

// One matrix under the other. An Error unless they have one stacked_type() and one width.
HostTensor stack_rows(std::span<const HostTensor> matrices);

// These rows of a matrix, in this order. They may repeat.
HostTensor select_rows(const HostTensor& matrix, std::span<const int64_t> rows);

}  // namespace temper
