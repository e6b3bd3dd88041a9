#pragma once

#include <string>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace temper::nn {

// A matrix that may be trained. A frozen one may have only its working copy.
struct Parameter {
  Tensor value;    // f32
  Tensor working;  // the value in the activation type, which is what products read
  Tensor grad;     // f32; empty unless the matrix is being trained

  Parameter slice_rows(int64_t first, int64_t count) const;
  Parameter slice_cols(int64_t first, int64_t count) const;
};

// Matrices end to end in one vector, so that the optimiser updates them in a single op. The padding between
// rows has zero gradients, and so stays zero.
class ParameterGroup {
 public:
  // `size` is the sum of room_for() over the matrices.
  ParameterGroup(Backend& backend, int64_t size, bool trained);

  static int64_t room_for(int64_t rows, int64_t cols);
  Parameter take(int64_t rows, int64_t cols);
  // Gives a part of what has been taken, without padding, its key in files.
  void name(std::string key, Parameter matrix) { named_.emplace_back(std::move(key), std::move(matrix)); }

  const Parameter& all() const { return all_; }  // [1, size]
  const std::vector<std::pair<std::string, Parameter>>& named() const { return named_; }
  int64_t first_element(const Parameter& matrix) const;  // its index in all()
  // The view of `matrix` in an f32 vector that is laid out like all().
  Tensor view_in(const Tensor& vector, const Parameter& matrix) const;

  bool has_working_copy() const { return all_.working.type != all_.value.type; }
  // Call after writing to the values.
  void refresh_working_copy(Backend& backend) const;

 private:
  Parameter all_;
  int64_t taken_ = 0;
  std::vector<std::pair<std::string, Parameter>> named_;
};

}  // namespace temper::nn
