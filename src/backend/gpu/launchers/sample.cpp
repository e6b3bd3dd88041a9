#include "backend/gpu/kernels/sample.h"
#include "backend/gpu/launchers/launcher.h"
#include "base/error.h"

namespace temper::gpu {

void launch_op(Queue& queue, const ops::LogitPenalty& op) {
  queue.launch(over_threads("sample.h", "logit_penalty", op.ids.cols), LogitPenaltyParams{op.ids.cols},
               {out(op.logits), in(op.ids), in(op.divisors), in(op.shifts)});
}

void launch_op(Queue& queue, const ops::Sample& op) {
  constexpr int64_t kMaxVocabulary = 1 << 24;  // the kernel compares ids as floats
  if (op.logits.cols > kMaxVocabulary)
    fail("sample: a GPU takes a vocabulary of up to {}, but got {}", kMaxVocabulary, op.logits.cols);
  const int64_t rows = op.logits.rows;
  const SampleParams params{op.logits.stride, op.settings.stride, static_cast<int>(op.logits.cols),
                            static_cast<int>(ceil_div(op.logits.cols, 8 * kThreads))};
  const Tensor summaries = queue.scratch(DType::kF32, 1, 4 * rows * params.summaries);
  // summarize has no use for histograms or lists, so they are as small as can be.
  queue.launch({{"sample.h", "summarize", kThreads, {{"BIN_BITS", 0}, {"LISTED", 0}}},
                {params.summaries, rows},
                8 * rows * op.logits.cols},
               params, {in(op.logits), out(summaries)});

  // A thread takes 4 bytes for each bin and 8 for each listed token and one more: 112 KB in all, or 30.
  const bool roomy = queue.chip.group_memory > 112 * kKiB;
  const KernelSpec kernel{
      "sample.h", "sample", roomy ? 512 : 256, {{"BIN_BITS", roomy ? 5 : 4}, {"LISTED", roomy ? 11 : 6}}};
  queue.launch({kernel, {rows}, 256 * rows * op.logits.cols}, params,
               {in(op.logits), in(op.settings), in(summaries), out(op.tokens)});
}

}  // namespace temper::gpu
