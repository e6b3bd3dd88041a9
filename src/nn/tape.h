#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace temper::nn {

// Where a value's gradient gathers: empty until some op has contributed. Null if no gradient is wanted.
// The gradient is apart from the value so that a backward step keeps only the values that it reads.
using Gradient = std::shared_ptr<Tensor>;

// A gradient that the op which made it has also rounded to FP8. Holding it keeps it from changing in place.
struct RoundedGradient {
  Tensor exact;
  ops::Fp8Rows fp8;
};

// An activation, [tokens, width].
struct Var {
  Tensor value;
  Gradient gradient;
  ops::Fp8Rows fp8;  // optional: the value again, for the product that takes it next
  std::shared_ptr<RoundedGradient> rounded_gradient;  // there if an FP8 product will take the gradient
};

// A layer that is computed again for its backward pass can leave out what only leads to its result.
enum class Result { kWanted, kGradientOnly };

// Activations take room for `capacity` tokens however many there are, so that every batch up to that size
// lays out its memory as the dry run did. With a capacity of zero they take what they need, and every size
// needs a dry run.
struct ActivationLayout {
  int64_t capacity = 0;
  int64_t spare_columns = 0;          // after each row: see Tape::beside
  bool decode_ahead = false;          // a large product may first dequantise its weights into the workspace
  int64_t fp8_from_rows = INT64_MAX;  // frozen products with this many rows or more are in FP8

  int64_t rows_for(int64_t tokens) const { return capacity > 0 ? capacity : tokens; }
  int64_t stride_for(int64_t width) const;
};

// Records the backward steps of a forward pass, then runs them in reverse.
class Tape {
 public:
  Tape(Backend& backend, ActivationLayout layout, bool recording)
      : backend_(backend), layout_(layout), recording_(recording) {}

  Backend& backend() const { return backend_; }
  const ActivationLayout& layout() const { return layout_; }
  bool recording() const { return recording_; }
  void run(const ops::Op& op) { backend_.run(op); }

  Tensor activation(int64_t tokens, int64_t width);
  Tensor like(const Tensor& other) { return activation(other.rows, other.cols); }
  // A thin activation in the spare columns of a whole one, so that a product can take the two as one matrix.
  // Where they are too few, it is an activation of its own. Spare columns serve one user at a time.
  Tensor beside(const Tensor& whole, int64_t width);
  // A matrix with `each` rows for every token, and no spare columns.
  Tensor rows(DType type, int64_t tokens, int64_t width, int64_t each = 1);
  // [rows, tokens]: a number for each token, such as its id or its loss.
  Tensor per_token(DType type, int64_t rows, int64_t tokens);

  // A value, which gets a gradient if it depends on anything trained.
  Var result(Tensor value, bool trained) const;
  void record(std::function<void(Tape&)> step) { steps_.push_back(std::move(step)); }

  // Both at once, for an op's result. The backward step is step(tape, the result's gradient).
  template <class Step>
  Var result(Tensor value, bool trained, Step step) {
    Var out = result(std::move(value), trained);
    if (out.gradient) record([step = std::move(step), of_out = out.gradient](Tape& t) { step(t, of_out); });
    return out;
  }

  void add_gradient(const Gradient& gradient, Tensor contribution);
  // Takes a gradient out to be changed in place, copying it if another value's gradient shares its memory.
  Tensor take_exclusive(const Gradient& gradient);

  // Runs and forgets the steps, each of which releases what it kept.
  void backward();

  // For the rows that the forward pass has now, as in ops::DropoutMask. Empty if adapters are to drop
  // nothing.
  Tensor dropout_keys;

 private:
  Backend& backend_;
  ActivationLayout layout_;
  bool recording_;
  std::vector<std::function<void(Tape&)>> steps_;
};

// Takes a gradient out to be read.
inline Tensor take(const Gradient& gradient) { return std::exchange(*gradient, {}); }

// One of the matrices that lie side by side in an activation.
struct Columns {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  Tensor of(const Tensor& whole) const { return whole.slice_cols(first, count); }
};

}  // namespace temper::nn
