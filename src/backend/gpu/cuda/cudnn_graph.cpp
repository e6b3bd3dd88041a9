#include "backend/gpu/cuda/cudnn_graph.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace temper::gpu::cuda::cudnn {

void check(const Api& api, int status, std::string_view action) {
  if (status == 0) return;
  std::array<char, 256> text{};
  api.last_error(text.data(), text.size() - 1);
  const std::string_view detail = text.data();
  fail("cuDNN cannot {}: {} {}", action, api.status_text(status), detail.substr(0, detail.find('\n')));
}

Descriptor::Descriptor(const Api& api, int kind) {
  void* handle = nullptr;
  check(api, api.create_descriptor(kind, &handle), "make a descriptor");
  state_ = std::make_shared<State>(State{api, {}, {handle, api.destroy_descriptor}});
}

Descriptor& Descriptor::set(int attribute, int type, int64_t count, const void* values) {
  check(state_->api, state_->api.set(get(), attribute, type, count, values), "take an attribute");
  return *this;
}

Descriptor& Descriptor::set(int attribute, const std::vector<Descriptor>& parts) {
  std::vector<void*> handles;
  for (const Descriptor& part : parts) {
    handles.push_back(part.get());
    state_->parts.push_back(part);
  }
  return set(attribute, kAsDescriptor, std::ssize(handles), static_cast<const void*>(handles.data()));
}

Descriptor& Descriptor::set(int attribute, const Descriptor& part) {
  return part.state_ ? set(attribute, std::vector{part}) : *this;
}

Descriptor& Descriptor::finish() {
  check(state_->api, state_->api.finalize(get()), "build its plan");
  return *this;
}

void Plan::run(void* handle, std::span<const void* const> addresses, void* workspace) const {
  std::vector<const void*> used;
  used.reserve(slots.size());
  for (const int64_t slot : slots) used.push_back(addresses[slot]);
  Descriptor arguments(*api, kArguments);
  arguments.set(kArgumentIds, kAsInt64, std::ssize(slots), slots.data())
      .set(kArgumentAddresses, kAsAddress, std::ssize(used), static_cast<const void*>(used.data()))
      .set(kArgumentWorkspace, kAsAddress, workspace)
      .finish();
  check(*api, api->execute(handle, descriptor.get(), arguments.get()), "run");
}

Value Graph::tensor(Value value) {
  const bool is_virtual = value.slot == Value::kVirtual;
  if (!is_virtual) slots_.push_back(value.slot);
  value.descriptor = Descriptor(api_, kTensor)
                         .set(kTensorType, kAsDataType, value.type)
                         .set(kTensorSizes, kAsInt64, std::ssize(value.sizes), value.sizes.data())
                         .set(kTensorStrides, kAsInt64, std::ssize(value.strides), value.strides.data())
                         .set(kTensorId, kAsInt64, is_virtual ? next_virtual_id_++ : int64_t{value.slot})
                         .set(kTensorAlignment, kAsInt64, int64_t{16})
                         .set(kTensorIsVirtual, kAsBoolean, is_virtual)
                         .set(kTensorIsByValue, kAsBoolean, value.on_host)
                         .set(kTensorOffsets, value.offsets)
                         .finish();
  return value;
}

Value Graph::pointwise(int mode, const std::vector<Value>& inputs, const Value& out, int precision,
                       std::optional<int64_t> axis) {
  Descriptor settings(api_, kPointwise);
  settings.set(kPointwiseMode, kAsPointwiseMode, mode).set(kPointwisePrecision, kAsDataType, precision);
  if (axis) settings.set(kPointwiseAxis, kAsInt64, *axis);
  constexpr std::array kPorts{kPointwiseOpFirst, kPointwiseOpSecond, kPointwiseOpThird};
  Value result = tensor(out);
  Descriptor operation(api_, kPointwiseOp);
  operation.set(kPointwiseOpSettings, settings.finish()).set(kPointwiseOpOut, result.descriptor);
  for (size_t i = 0; i < inputs.size(); ++i) operation.set(kPorts.at(i), inputs[i].descriptor);
  operations_.push_back(operation.finish());
  return result;
}

Value Graph::matmul(const Value& a, const Value& b, const Extents& extents, const Value& out) {
  Value result = tensor(out);
  operations_.push_back(
      Descriptor(api_, kMatmulOp)
          .set(kMatmulOpSettings,
               Descriptor(api_, kMatmul).set(kMatmulPrecision, kAsDataType, kFloat).finish())
          .set(kMatmulOpA, a.descriptor)
          .set(kMatmulOpB, b.descriptor)
          .set(kMatmulOpOut, result.descriptor)
          .set(kMatmulOpM, extents.m)
          .set(kMatmulOpN, extents.n)
          .set(kMatmulOpK, extents.k)
          .finish());
  return result;
}

Value Graph::reduce(int mode, const Value& in, const Value& out) {
  Value result = tensor(out);
  Descriptor settings(api_, kReduction);
  settings.set(kReductionPrecision, kAsDataType, kFloat).set(kReductionMode, kAsReductionMode, mode).finish();
  operations_.push_back(Descriptor(api_, kReductionOp)
                            .set(kReductionOpSettings, settings)
                            .set(kReductionOpIn, in.descriptor)
                            .set(kReductionOpOut, result.descriptor)
                            .finish());
  return result;
}

Value Graph::transpose(const Value& in, int type) {
  Value out{.type = type, .sizes = in.sizes, .strides = in.strides, .offsets = in.offsets};
  std::swap(out.sizes[2], out.sizes[3]);
  std::swap(out.strides[2], out.strides[3]);
  Value result = tensor(out);
  operations_.push_back(Descriptor(api_, kReshapeOp)
                            .set(kReshapeOpIn, in.descriptor)
                            .set(kReshapeOpOut, result.descriptor)
                            .finish());
  return result;
}

Plan Graph::plan(void* handle, int64_t max_workspace_bytes) const {
  Descriptor graph(api_, kGraph);
  graph.set(kGraphOps, operations_).set(kGraphHandle, kAsHandle, handle).finish();
  Descriptor heuristic(api_, kHeuristic);
  heuristic.set(kHeuristicGraph, graph).set(kHeuristicMode, kAsHeuristicMode, kQuickHeuristic).finish();

  constexpr int kSuggestions = 4;
  std::array<Descriptor, kSuggestions> configs;
  std::array<void*, kSuggestions> handles{};
  for (int i = 0; i < kSuggestions; ++i) {
    configs[i] = Descriptor(api_, kEngineConfig);
    handles[i] = configs[i].get();
  }
  int64_t count = 0;
  check(api_,
        api_.get(heuristic.get(), kHeuristicResults, kAsDescriptor, kSuggestions, &count,
                 static_cast<void*>(handles.data())),
        "suggest a kernel");

  std::string problem = "cuDNN has no kernel for it";
  for (int64_t i = 0; i < std::min<int64_t>(count, kSuggestions); ++i) {
    try {
      Descriptor built(api_, kPlan);
      built.set(kPlanHandle, kAsHandle, handle).set(kPlanConfig, configs[i]).finish();
      int64_t bytes = 0;
      check(api_, api_.get(built.get(), kPlanWorkspace, kAsInt64, 1, nullptr, &bytes), "size its workspace");
      if (bytes <= max_workspace_bytes) return {&api_, built, slots_};
      fail("cuDNN wants a workspace of {} bytes, where {} were planned", bytes, max_workspace_bytes);
    } catch (const Error& error) {
      if (i == 0) problem = error.what();
    }
  }
  throw Error(problem);
}

}  // namespace temper::gpu::cuda::cudnn
