#pragma once

#include <initializer_list>
#include <span>

#include "backend/gpu/kernel_text.h"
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
  return optional ? optional : stand_in;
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

// What a launcher is given.
class Queue {
 public:
  virtual ~Queue() = default;

  virtual const Chip& chip() const = 0;
  virtual bool plain_tiles() const = 0;
  // The device, for a launcher that times its choices. Null where nothing is going to run.
  virtual std::shared_ptr<Gpu> gpu() const { return nullptr; }
  // The dry run of the largest and the smallest batch must cover those between. So a launcher's kernels do
  // not depend on the token count, and it takes one scratch block at most, which never grows as that count
  // falls. An empty grid asks for a kernel without running it.
  virtual Tensor scratch(DType type, int64_t rows, int64_t cols) = 0;

  template <class Params>
  void launch(Dispatch dispatch, const Params& params, std::initializer_list<Argument> arguments) {
    submit(std::move(dispatch), std::as_bytes(std::span(&params, 1)), arguments);
  }

 protected:
  virtual void submit(Dispatch dispatch, std::span<const std::byte> params,
                      std::initializer_list<Argument> arguments) = 0;
};

// Each op's launcher, in the file of its family.
#define TEMPER_DECLARE_LAUNCHER(Name) void launch_op(Queue& queue, const ops::Name& op);
TEMPER_ALL_OPS(TEMPER_DECLARE_LAUNCHER)

inline void launch(Queue& queue, const ops::Op& op) {
  std::visit([&](const auto& each) { launch_op(queue, each); }, op);
}

void launch_dequantize(Queue& queue, const ops::Copy& op);
void launch_gather_quantized(Queue& queue, const ops::GatherRows& op);

// op.to (+)= scale * the sum of the `slices` matrices that lie one under the other in op.from. With no
// slices, it only asks for the kernel.
void launch_sum_of_slices(Queue& queue, const ops::Copy& op, int64_t slices, float scale);

}  // namespace temper::gpu
