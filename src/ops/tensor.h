#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "quant/dtype.h"

namespace temper {

// A view of a row-major matrix in a backend's memory; a vector is one row. Copying a Tensor copies the view,
// and the memory lives as long as any view of it. Elements of a row are always adjacent.
struct Tensor {
  std::shared_ptr<void> buffer;  // the backend's handle, which on the CPU is the address
  int64_t offset = 0;            // bytes from the start of the buffer
  DType type = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;    // elements from one row to the next; `cols` for a quantised type
  bool on_host = false;  // from Backend::allocate_on_host: no op may use it

  explicit operator bool() const { return rows > 0; }

  Tensor slice_rows(int64_t first, int64_t count) const;
  Tensor slice_cols(int64_t first, int64_t count) const;

  // Bytes from the first element to the end of the last.
  int64_t extent() const;
  std::string describe() const;  // "bf16[3, 4]"
};

// Backends start every row on a multiple of this many elements, so that GPU kernels can load 16 bytes at a
// time whatever the width. A GPU refuses a matrix whose rows start elsewhere.
constexpr int64_t kRowAlignment = 8;

}  // namespace temper
