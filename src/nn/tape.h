#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace temper::nn {

// Where a value's gradient gathers: empty until some op has contributed. Null if no gradient is wanted.
// It is apart from the value so that a backward step keeps only the values that it reads.
using Gradient = std::shared_ptr<Tensor>;

// An activation, [tokens, width].
struct Var {
  Tensor value;
  Gradient gradient;
};

// Records the backward steps of a forward pass, then runs them in reverse.
class Tape {
 public:
  // Activations take room for `capacity` tokens however many there are, so that every batch up to that size
  // lays out its memory as the rehearsal did.
  Tape(Backend& backend, int64_t capacity, bool recording)
      : backend_(backend), capacity_(capacity), recording_(recording) {}

  Backend& backend() const { return backend_; }
  int64_t capacity() const { return capacity_; }
  bool recording() const { return recording_; }
  void run(const ops::Op& op) { backend_.run(op); }

  Tensor activation(int64_t tokens, int64_t width);
  Tensor like(const Tensor& other) { return activation(other.rows, other.cols); }
  // [rows, tokens]: a number for each token, such as its id or its loss.
  Tensor per_token(DType type, int64_t rows, int64_t tokens);

  // The result of an op. If it depends on anything trained, it gets a gradient, and the op must record a
  // step.
  Var result(Tensor value, bool trained) const;
  void record(std::function<void(Tape&)> step) { steps_.push_back(std::move(step)); }

  void add_gradient(const Gradient& gradient, Tensor contribution);
  // Takes a gradient out to be changed in place, copying it if another value's gradient shares its memory.
  Tensor take_exclusive(const Gradient& gradient);

  // Runs and forgets the steps, each of which releases what it kept.
  void backward();

  // function(x), keeping only x: the backward pass calls the function again.
  Var recompute(const Var& x, const std::function<Var(Tape&, const Var&)>& function);

 private:
  Backend& backend_;
  int64_t capacity_;
  bool recording_;
  std::vector<std::function<void(Tape&)>> steps_;
};

// Takes a gradient out to be read.
inline Tensor take(const Gradient& gradient) { return std::exchange(*gradient, {}); }

}  // namespace temper::nn
