#pragma once

#include "backend/backend.h"

namespace temper::nn {

// One trained matrix.
struct Parameter {
  Tensor value;    // f32
  Tensor working;  // the same in the activation type, which is what products read
  Tensor grad;     // f32; empty unless it is being trained

  Parameter slice_rows(int64_t first, int64_t count) const;
};

// All trained matrices, end to end in one vector, so that the optimiser is a single op. The padding between
// rows has zero gradients, and so stays zero.
class Parameters {
 public:
  Parameters() = default;
  // `size` is the sum of room_for() over the matrices.
  Parameters(Backend& backend, int64_t size, bool trained);

  static int64_t room_for(int64_t rows, int64_t cols);
  Parameter take(int64_t rows, int64_t cols);

  const Parameter& all() const { return all_; }  // [1, size]
  bool has_working_copy() const { return all_.working.type != all_.value.type; }
  // Call after writing to the values.
  void refresh_working_copy(Backend& backend) const;

 private:
  Parameter all_;
  int64_t taken_ = 0;
};

}  // namespace temper::nn
