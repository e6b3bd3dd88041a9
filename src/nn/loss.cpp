#include "nn/loss.h"

#include <algorithm>

namespace temper::nn {
namespace {

// Fills `logits` and `tokens`. The choice is made in f32, as in generation: bf16 would tie too many.
void find_logits_and_likeliest(Tape& tape, const Tensor& rows, const Tensor& head, int64_t chunk,
                               const Tensor& logits, const Tensor& tokens) {
  const auto scratch = [&](int64_t cols) {
    return tape.backend().scratch(DType::kF32, chunk, cols).slice_rows(0, rows.rows);
  };
  const Tensor exact = logits.type == DType::kF32 ? logits : scratch(logits.cols);
  const Tensor greedy = scratch(ops::kSampleSettings);
  tape.run(ops::Matmul{.a = rows, .b = head, .out = exact});
  tape.run(ops::Clear{greedy});  // a temperature of 0
  tape.run(ops::Sample{exact, greedy, tokens});
  if (logits.type != DType::kF32) tape.run(ops::Copy{exact, logits});
}

}  // namespace

void cross_entropy_of_head(Tape& tape, const Var& hidden, const Parameter& head, float soft_cap,
                           const Targets& targets) {
  const bool trained = hidden.gradient != nullptr;
  const Tensor grad = trained ? tape.like(hidden.value) : Tensor();
  const Tensor room = tape.backend().scratch(hidden.value.type, targets.chunk, head.working.rows);
  for (int64_t first = 0; first < hidden.value.rows; first += targets.chunk) {
    const Columns part{first, std::min(targets.chunk, hidden.value.rows - first)};
    const Tensor logits = room.slice_rows(0, part.count);
    const Tensor rows = hidden.value.slice_rows(first, part.count);
    if (targets.likeliest) {
      find_logits_and_likeliest(tape, rows, head.working, targets.chunk, logits, part.of(targets.likeliest));
    } else {
      tape.run(ops::Matmul{.a = rows, .b = head.working, .out = logits});
    }
    tape.run(ops::CrossEntropy{logits, part.of(targets.labels), part.of(targets.losses),
                               trained ? part.of(targets.gradient_scales) : Tensor(), soft_cap});
    if (!trained) continue;
    tape.run(ops::Matmul{.layout = ops::Layout::kNN,
                         .a = logits,
                         .b = head.working,
                         .out = grad.slice_rows(first, part.count)});
    if (head.grad)
      tape.run(ops::Matmul{
          .layout = ops::Layout::kTN, .a = logits, .b = rows, .out = head.grad, .accumulate = true});
  }
  tape.add_gradient(hidden.gradient, grad);
}

}  // namespace temper::nn
