#include "compilers/main_kernels.h"

#include "backend/gpu/launchers/launcher.h"

namespace temper {
namespace {

constexpr int64_t kSide = 4096;

Tensor square(DType type = DType::kBF16, int64_t rows = kSide, int64_t cols = kSide) {
  return {nullptr, 0, type, rows, cols, cols};
}

Texts texts_of(const Target& target, const ops::Op& op, std::string_view prefix) {
  Texts texts;
  gpu::Queue queue{target.chip,
                   [&](const gpu::Dispatch& dispatch, auto...) {
                     if (dispatch.kernel.function.starts_with(prefix))
                       texts.push_back(gpu::kernel_text(dispatch.kernel, target.chip, target.prelude));
                   },
                   !target.chip.matrix_unit};
  launch(queue, op);
  return texts;
}

ops::Attention attention_of(int64_t head_size) {
  const Tensor keys = square(DType::kI32, 1);
  return {.q = square(),
          .k = square(),
          .v = square(),
          .key_begin = keys,
          .key_end = keys,
          .out = square(),
          .log_sum_exp = square(DType::kF32),
          .head_size = head_size};
}

}  // namespace

Texts product_kernel(const Target& target, ops::Layout layout, DType weight) {
  return texts_of(target, ops::Matmul{.layout = layout, .a = square(), .b = square(weight), .out = square()},
                  "matmul");
}

Texts attention_kernel(const Target& target, int64_t head_size) {
  return texts_of(target, attention_of(head_size), "attention");
}

Texts attention_backward_kernels(const Target& target, int64_t head_size) {
  return texts_of(target,
                  ops::AttentionBackward{attention_of(head_size), square(), square(), square(), square()},
                  "attention");
}

Texts decoding_kernel(const Target& target, DType weight, int64_t rows) {
  const Tensor few = square(DType::kBF16, rows);
  return texts_of(target, ops::Project{.x = few, .weights = {square(weight)}, .out = few}, "project");
}

Texts cached_attention_kernel(const Target& target, int64_t head_size) {
  const Tensor row = square(DType::kBF16, 1), cache = square(DType::kBF16, kSide, kSide / 4),
               keys = square(DType::kI32, 1, 1);
  return texts_of(target,
                  ops::CachedAttention{.q = row,
                                       .keys = cache,
                                       .values = cache,
                                       .key_begin = keys,
                                       .key_end = keys,
                                       .out = row,
                                       .head_size = head_size},
                  "cached_attention");
}

int constant_of(const gpu::KernelText& text, const std::string& name) {
  const std::string definition = "#define " + name + " ";
  return std::stoi(text.source.substr(text.source.find(definition) + definition.size(), 12));
}

}  // namespace temper
