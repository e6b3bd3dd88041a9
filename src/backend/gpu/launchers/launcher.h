#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <span>

#include "backend/gpu/compile/kernel_text.h"
#include "base/integers.h"
#include "ops/ops.h"

// Launchers turn an op into kernel launches, for every vendor.
namespace temper::gpu {

struct Gpu;

struct Argument {
  const Tensor* tensor;
  bool written;
};

inline Argument in(const Tensor& tensor) { return {&tensor, false}; }
inline Argument out(const Tensor& tensor) { return {&tensor, true}; }

// Every slot needs a buffer, so an absent optional tensor lends its slot to one of the same type.
inline const Tensor& either(const Tensor& optional, const Tensor& stand_in) {
  return optional ? optional : stand_in;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

inline Tensor retyped(Tensor tensor, DType type) {
  tensor.type = type;
  return tensor;
}

// As either(), for an op that has no other f32 tensor to lend: the kernel must not read the stand-in.
inline Tensor floats_or_unread(const Tensor& optional, const Tensor& stand_in) {
  return optional ? optional : retyped(stand_in, DType::kF32);
}

inline bool starts_at(const Tensor& a, const Tensor& b) {
  return a.buffer == b.buffer && a.offset == b.offset;
}

struct Dispatch {
  KernelSpec kernel;
  Grid grid;
  int64_t operations;  // as in Launch
};

// Grids for ops bound by memory, whose threads each take a Vec8 or whose groups each take a row.
constexpr int kThreads = 256;

inline Dispatch over_threads(std::string_view file, std::string_view function, int64_t threads,
                             std::vector<Constant> constants = {}) {
  return {{file, function, kThreads, std::move(constants)}, {ceil_div(threads, kThreads)}, 64 * threads};
}

inline Dispatch over_vecs(std::string_view file, std::string_view function, const Tensor& shape,
                          std::vector<Constant> constants = {}) {
  return over_threads(file, function, shape.rows * ceil_div(shape.cols, 8), std::move(constants));
}

inline Constant constant_for(ops::Activation activation) {
  return {"ACTIVATION", static_cast<int>(activation)};
}

// Narrow rows get a single wave of the widest kind.
inline Dispatch over_rows(std::string_view file, std::string_view function, const Tensor& shape) {
  return {{file, function, shape.cols <= 1024 ? 64 : kThreads}, {shape.rows}, 8 * shape.rows * shape.cols};
}

// What a launcher is given.
struct Queue {
  const Chip& chip;
  // Takes each launch, with the bytes of its scalars, to run it or only to note it.
  std::function<void(Dispatch, std::span<const std::byte>, std::initializer_list<Argument>)> submit;
  bool plain_tiles = false;
  Backend* workspace = nullptr;   // without one, scratch has no memory
  Gpu* gpu = nullptr;             // for a launcher that times its choices; null where nothing is going to run
  std::optional<size_t> shape{};  // the one to take wherever there is a choice

  // The dry run of the largest and the smallest batch must cover those between. So a launcher's kernels do
  // not depend on the token count, and it takes one scratch block at most, which never grows as that count
  // falls. An empty grid asks for a kernel without running it.
  Tensor scratch(DType type, int64_t rows, int64_t cols) const {
    return workspace != nullptr ? workspace->scratch(type, rows, cols)
                                : Tensor{nullptr, 0, type, rows, cols, cols};
  }

  template <class Params>
  void launch(Dispatch dispatch, const Params& params, std::initializer_list<Argument> arguments) const {
    KernelSpec& spec = dispatch.kernel;
    spec.buffers.reserve(arguments.size());
    for (const Argument& argument : arguments)
      spec.buffers.push_back({argument.tensor->type, argument.written});
    spec.plain_tiles = plain_tiles && uses_tiles(spec);
    submit(std::move(dispatch), std::as_bytes(std::span(&params, 1)), arguments);
  }
};

// Each op's launcher, in the file of its family.
#define TEMPER_DECLARE_LAUNCHER(Name) void launch_op(Queue& queue, const ops::Name& op);
TEMPER_ALL_OPS(TEMPER_DECLARE_LAUNCHER)

inline void launch(Queue& queue, const ops::Op& op) {
  std::visit([&](const auto& each) { launch_op(queue, each); }, op);
}

void launch_with_lora(Queue& queue, const ops::SwiGlu& op);
// Works in place: grad_gate and grad_up must hold the values of gate and up.
void launch_with_lora(Queue& queue, const ops::SwiGluBackward& op);

// op.to (+)= scale * the sum of the `slices` matrices that lie one under the other in op.from. With no
// slices, it only asks for the kernel.
void launch_sum_of_slices(Queue& queue, const ops::Copy& op, int64_t slices, float scale);

}  // namespace temper::gpu
