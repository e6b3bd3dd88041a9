#include "nn/loss.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace temper::nn {
namespace {

// The head's rows as products take them. A vendor's library is seven times slower on a vocabulary that is no
// multiple of kRowAlignment, so there the last few go by themselves, and first.
std::vector<Columns> parts_of(const Tape& tape, const Tensor& head) {
  const int64_t rest = head.rows % kRowAlignment, even = head.rows - rest;
  if (rest == 0 || even == 0 || is_quantized(head.type) || !tape.backend().has_matmul_library())
    return {{0, head.rows}};
  return {{even, rest}, {0, even}};
}

Tensor rows_of(const Tensor& head, Columns part) {
  return part.count == head.rows ? head : head.slice_rows(part.first, part.count);
}

void find_logits(Tape& tape, const Tensor& rows, const Tensor& head, const Tensor& logits) {
  for (const Columns part : parts_of(tape, head))
    tape.run(ops::Matmul{.a = rows, .b = rows_of(head, part), .out = part.of(logits)});
}

// From the logits' gradient to that of the rows, and of the head if it is trained.
void multiply_back(Tape& tape, const Tensor& rows, const Parameter& head, const Tensor& grad_logits,
                   const Tensor& grad_rows) {
  bool accumulate = false;
  for (const Columns part : parts_of(tape, head.working)) {
    tape.run(ops::Matmul{.layout = ops::Layout::kNN,
                         .a = part.of(grad_logits),
                         .b = rows_of(head.working, part),
                         .out = grad_rows,
                         .accumulate = std::exchange(accumulate, true)});
    if (head.grad)
      tape.run(ops::Matmul{.layout = ops::Layout::kTN,
                           .a = part.of(grad_logits),
                           .b = rows,
                           .out = rows_of(head.grad, part),
                           .accumulate = true});
  }
}

// Fills `logits`, and `tokens` with their argmax. The choice is made in f32, as in generation: bf16 would tie
// too many.
void find_logits_and_likeliest(Tape& tape, const Tensor& rows, const Tensor& head, int64_t chunk,
                               const Tensor& logits, const Tensor& tokens) {
  const auto scratch = [&](int64_t cols) {
    return tape.backend().scratch(DType::kF32, chunk, cols).slice_rows(0, rows.rows);
  };
  const Tensor exact = logits.type == DType::kF32 ? logits : scratch(logits.cols);
  const Tensor greedy = scratch(ops::kSampleSettings);
  find_logits(tape, rows, head, exact);
  tape.run(ops::Clear{greedy});  // a temperature of 0
  tape.run(ops::Sample{exact, greedy, tokens});
  if (logits.type != DType::kF32) tape.run(ops::Copy{exact, logits});
}

// Fills in the losses. With gradient scales, it returns the gradient of `hidden` and adds to the head's.
Tensor cross_entropy(Tape& tape, const Tensor& hidden, const Parameter& head, float soft_cap,
                     const Targets& targets) {
  const bool trained = static_cast<bool>(targets.gradient_scales);
  Tensor grad = trained ? tape.like(hidden) : Tensor();
  const Tensor room = tape.backend().scratch(hidden.type, targets.chunk, head.working.rows);
  for (int64_t first = 0; first < hidden.rows; first += targets.chunk) {
    const Columns part{first, std::min(targets.chunk, hidden.rows - first)};
    const Tensor logits = room.slice_rows(0, part.count);
    const Tensor rows = hidden.slice_rows(first, part.count);
    if (targets.likeliest) {
      find_logits_and_likeliest(tape, rows, head.working, targets.chunk, logits, part.of(targets.likeliest));
    } else {
      find_logits(tape, rows, head.working, logits);
    }
    tape.run(ops::CrossEntropy{logits, part.of(targets.labels), part.of(targets.losses),
                               trained ? part.of(targets.gradient_scales) : Tensor(), soft_cap});
    if (trained) multiply_back(tape, rows, head, logits, grad.slice_rows(first, part.count));
  }
  return grad;
}

template <class Number>
Tensor per_token_copy(Tape& tape, DType type, const std::vector<Number>& values) {
  Tensor copy = tape.per_token(type, 1, std::ssize(values));
  tape.backend().write(copy, values);
  return copy;
}

// x[i] *= scales[i] in one op: RoPE by an angle of zero, from a table whose cosines are the scales.
void scale_rows(Tape& tape, const Tensor& x, const std::vector<float>& scales) {
  const int64_t head_size = std::gcd(x.cols, kRowAlignment);
  std::vector<float> entries(x.rows * head_size);
  for (int64_t i = 0; i < x.rows; ++i) std::fill_n(&entries[i * head_size], head_size / 2, scales[i]);
  std::vector<int32_t> positions(x.rows);
  std::iota(positions.begin(), positions.end(), 0);
  const Tensor table =
      tape.backend().scratch(DType::kF32, tape.layout().rows_for(x.rows), head_size).slice_rows(0, x.rows);
  tape.backend().write(table, entries);
  tape.run(
      ops::Rope{x, table, per_token_copy(tape, DType::kI32, positions), head_size, ops::Pairing::kAdjacent});
}

}  // namespace

std::vector<float> TokenLogProbs::read(Backend& backend) const {
  std::vector<float> values = backend.read_floats(negated);
  for (float& value : values) value = -value;
  return values;
}

TokenLogProbs token_log_probs(Tape& tape, const Var& hidden, const Parameter& head, float soft_cap,
                              Targets targets) {
  if (!hidden.gradient || targets.gradient_scales) {
    tape.add_gradient(hidden.gradient, cross_entropy(tape, hidden.value, head, soft_cap, targets));
    return {targets.losses};
  }
  const auto scales = std::make_shared<std::vector<float>>();
  if (!head.grad)
    targets.gradient_scales = per_token_copy(tape, DType::kF32, std::vector(hidden.value.rows, 1.0F));
  tape.record([=, unscaled = cross_entropy(tape, hidden.value, head, soft_cap, targets),
               input = head.grad ? hidden.value : Tensor(), of_hidden = hidden.gradient](Tape& t) mutable {
    TEMPER_ASSERT(std::ssize(*scales) == targets.labels.cols);
    if (unscaled) {
      scale_rows(t, unscaled, *scales);
      return t.add_gradient(of_hidden, unscaled);
    }
    targets.gradient_scales = per_token_copy(t, DType::kF32, *scales);
    t.add_gradient(of_hidden, cross_entropy(t, input, head, soft_cap, targets));
  });
  return {targets.losses, scales};
}

}  // namespace temper::nn
