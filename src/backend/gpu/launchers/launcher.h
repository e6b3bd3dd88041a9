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

void launch(Queue& queue, const ops::Op& op);

// The same for each op.
void launch_op(Queue& queue, const ops::Copy& op);
void launch_op(Queue& queue, const ops::Clear& op);
void launch_op(Queue& queue, const ops::GatherRows& op);
void launch_op(Queue& queue, const ops::GatherRowsBackward& op);
void launch_op(Queue& queue, const ops::Matmul& op);
void launch_op(Queue& queue, const ops::RmsNorm& op);
void launch_op(Queue& queue, const ops::RmsNormBackward& op);
void launch_op(Queue& queue, const ops::Rope& op);
void launch_op(Queue& queue, const ops::Attention& op);
void launch_op(Queue& queue, const ops::AttentionBackward& op);
void launch_op(Queue& queue, const ops::LoraBackward& op);
void launch_op(Queue& queue, const ops::SwiGlu& op);
void launch_op(Queue& queue, const ops::SwiGluBackward& op);
void launch_op(Queue& queue, const ops::CrossEntropy& op);
void launch_op(Queue& queue, const ops::SumOfSquares& op);
void launch_op(Queue& queue, const ops::AdamW& op);
void launch_op(Queue& queue, const ops::HeadNorm& op);
void launch_op(Queue& queue, const ops::HeadNormBackward& op);
void launch_op(Queue& queue, const ops::ScaleBiasCap& op);
void launch_op(Queue& queue, const ops::Dropout& op);
void launch_op(Queue& queue, const ops::Project& op);
void launch_op(Queue& queue, const ops::StoreKeys& op);
void launch_op(Queue& queue, const ops::CachedAttention& op);
void launch_op(Queue& queue, const ops::LogitPenalty& op);
void launch_op(Queue& queue, const ops::Sample& op);
void launch_op(Queue& queue, const ops::Modulate& op);
void launch_op(Queue& queue, const ops::ModulateBackward& op);
void launch_op(Queue& queue, const ops::Activate& op);
void launch_op(Queue& queue, const ops::ActivateBackward& op);
void launch_op(Queue& queue, const ops::Softmax& op);
void launch_op(Queue& queue, const ops::GroupNorm& op);

void launch_dequantize(Queue& queue, const ops::Copy& op);
void launch_gather_quantized(Queue& queue, const ops::GatherRows& op);

// op.to (+)= scale * the sum of the `slices` matrices that lie one under the other in op.from. With no
// slices, it only asks for the kernel.
void launch_sum_of_slices(Queue& queue, const ops::Copy& op, int64_t slices, float scale);

}  // namespace temper::gpu
