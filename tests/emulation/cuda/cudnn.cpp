// Stands in for libcudnn.so.9's backend API: checks descriptors as they are set and finalized. It runs any
// graph of the operations that it knows, so it cannot tell whether cuDNN would recognise one as attention.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <set>
#include <string>

#include "emulation/core/library_support.h"
#include "emulation/cuda/cudnn_descriptor.h"

namespace temper::emulator::cudnn {
namespace {

constexpr int kBadParameter = 2000;  // CUDNN_STATUS_BAD_PARAM
constexpr int64_t kAnyCount = 0;

struct Attribute {
  int kind;  // of the descriptor that has it
  int name;
  int type;
  int part_kind = -1;  // for kAsDescriptor; negative for any kind of operation
  bool optional = false;
  int64_t count = 1;
};

// clang-format off
constexpr std::array kAttributes = std::to_array<Attribute>({
    {kTensor, kTensorAlignment, kAsInt64},
    {kTensor, kTensorType, kAsDataType},
    {.kind = kTensor, .name = kTensorSizes, .type = kAsInt64, .count = 4},
    {.kind = kTensor, .name = kTensorStrides, .type = kAsInt64, .count = 4},
    {kTensor, kTensorId, kAsInt64},
    {.kind = kTensor, .name = kTensorIsVirtual, .type = kAsBoolean, .optional = true},
    {.kind = kTensor, .name = kTensorIsByValue, .type = kAsBoolean, .optional = true},
    {kTensor, kTensorOffsets, kAsDescriptor, kTensor, true},
    {kPointwise, kPointwiseMode, kAsPointwiseMode},
    {kPointwise, kPointwisePrecision, kAsDataType},
    {.kind = kPointwise, .name = kPointwiseAxis, .type = kAsInt64, .optional = true},
    {kPointwiseOp, kPointwiseOpSettings, kAsDescriptor, kPointwise},
    {kPointwiseOp, kPointwiseOpFirst, kAsDescriptor, kTensor},
    {kPointwiseOp, kPointwiseOpSecond, kAsDescriptor, kTensor, true},
    {kPointwiseOp, kPointwiseOpThird, kAsDescriptor, kTensor, true},
    {kPointwiseOp, kPointwiseOpOut, kAsDescriptor, kTensor},
    {kMatmul, kMatmulPrecision, kAsDataType},
    {kMatmulOp, kMatmulOpSettings, kAsDescriptor, kMatmul},
    {kMatmulOp, kMatmulOpA, kAsDescriptor, kTensor},
    {kMatmulOp, kMatmulOpB, kAsDescriptor, kTensor},
    {kMatmulOp, kMatmulOpOut, kAsDescriptor, kTensor},
    {kMatmulOp, kMatmulOpM, kAsDescriptor, kTensor, true},
    {kMatmulOp, kMatmulOpN, kAsDescriptor, kTensor, true},
    {kMatmulOp, kMatmulOpK, kAsDescriptor, kTensor, true},
    {kReduction, kReductionMode, kAsReductionMode},
    {kReduction, kReductionPrecision, kAsDataType},
    {kReductionOp, kReductionOpSettings, kAsDescriptor, kReduction},
    {kReductionOp, kReductionOpIn, kAsDescriptor, kTensor},
    {kReductionOp, kReductionOpOut, kAsDescriptor, kTensor},
    {kReshapeOp, kReshapeOpIn, kAsDescriptor, kTensor},
    {kReshapeOp, kReshapeOpOut, kAsDescriptor, kTensor},
    {kGraph, kGraphHandle, kAsHandle},
    {.kind = kGraph, .name = kGraphOps, .type = kAsDescriptor, .count = kAnyCount},
    {kHeuristic, kHeuristicMode, kAsHeuristicMode},
    {kHeuristic, kHeuristicGraph, kAsDescriptor, kGraph},
    {kPlan, kPlanHandle, kAsHandle},
    {kPlan, kPlanConfig, kAsDescriptor, kEngineConfig},
    {.kind = kArguments, .name = kArgumentIds, .type = kAsInt64, .count = kAnyCount},
    {.kind = kArguments, .name = kArgumentAddresses, .type = kAsAddress, .count = kAnyCount},
    {kArguments, kArgumentWorkspace, kAsAddress},
});
// clang-format on

struct Handle {
  void* stream = nullptr;
};

Handles<Handle> handles("cuDNN's handles");
Handles<Descriptor> descriptors("cuDNN's descriptors");
thread_local std::string last_error;

int status_of(const std::function<void()>& call) {
  try {
    call();
    return 0;
  } catch (const Error& error) {
    last_error = error.what();
    return kBadParameter;
  }
}

void* as_address(int64_t number) { return std::bit_cast<void*>(number); }

int64_t number_at(const void* values, int type, int64_t index) {
  if (type == kAsBoolean) return static_cast<const bool*>(values)[index] ? 1 : 0;
  const bool wide = type == kAsInt64 || type == kAsAddress || type == kAsHandle || type == kAsDescriptor;
  if (!wide) return static_cast<const int32_t*>(values)[index];
  int64_t number = 0;
  std::memcpy(&number, static_cast<const char*>(values) + index * sizeof(number), sizeof(number));
  return number;
}

// For ragged offsets and for a product's extents.
void check_table(const Descriptor* table, int64_t entries, std::initializer_list<int64_t> types) {
  if (table == nullptr) return;
  require(table->sizes() == Dimensions{entries, 1, 1, 1} && table->in_device_memory() &&
              std::ranges::count(types, table->number(kTensorType)) == 1,
          "tensor {} is not a table of {} integers on the device", table->id(), entries);
}

void check_tensor(const Descriptor& tensor) {
  const Dimensions sizes = tensor.sizes(), strides = tensor.strides();
  require(std::ranges::min(sizes) > 0 && std::ranges::min(strides) > 0 && tensor.number(kTensorAlignment) > 0,
          "tensor {} has a size, stride or alignment that is not positive", tensor.id());
  check_table(tensor.part(kTensorOffsets), sizes[0] + 1, {kInt32, kInt64});
  if (tensor.number(kTensorIsByValue) != 0) {
    require(sizes == Dimensions{1, 1, 1, 1} && tensor.number(kTensorType) == kFloat &&
                tensor.number(kTensorIsVirtual) == 0,
            "tensor {} is passed by value, but is not one float", tensor.id());
  }
  if (tensor.in_device_memory() && tensor.number(kTensorType) == kBfloat16) {
    require(std::ranges::count(strides, 1) == 1 &&
                std::ranges::all_of(strides, [](int64_t stride) { return stride == 1 || stride % 8 == 0; }),
            "tensor {} needs one contiguous axis, and other strides that are multiples of 16 bytes",
            tensor.id());
  }
}

void check_pointwise(const Descriptor& operation) {
  const int64_t mode = operation.part(kPointwiseOpSettings)->number(kPointwiseMode);
  const bool unary = mode == kExp || mode == kLog || mode == kIdentity || mode == kIndex;
  require((operation.part(kPointwiseOpSecond) == nullptr) == unary &&
              (operation.part(kPointwiseOpThird) != nullptr) == (mode == kSelect),
          "pointwise mode {} has the wrong number of inputs", mode);
  const Dimensions out = result_of(operation).sizes();
  for (const int port : {kPointwiseOpFirst, kPointwiseOpSecond, kPointwiseOpThird}) {
    const Descriptor* input = operation.part(port);
    for (size_t axis = 0; input != nullptr && axis < out.size(); ++axis) {
      require(input->sizes()[axis] == out[axis] || input->sizes()[axis] == 1,
              "tensor {} does not broadcast to the result", input->id());
    }
  }
}

void check_matmul(const Descriptor& operation) {
  const Dimensions a = operation.part(kMatmulOpA)->sizes(), b = operation.part(kMatmulOpB)->sizes();
  require(a[0] == b[0] && a[1] % b[1] == 0 && a[3] == b[2] &&
              result_of(operation).sizes() == Dimensions{a[0], a[1], a[2], b[3]},
          "the sizes of the product that gives tensor {} do not agree", result_of(operation).id());
  for (const int extent : {kMatmulOpM, kMatmulOpN, kMatmulOpK})
    check_table(operation.part(extent), a[0], {kInt32});
}

void check_reduction(const Descriptor& operation) {
  const Dimensions in = operation.part(kReductionOpIn)->sizes(), out = result_of(operation).sizes();
  require(in[0] == out[0] && in[1] % out[1] == 0 && in[2] == out[2] && (in[3] == out[3] || out[3] == 1),
          "only reductions over columns and over groups of heads have a model");
}

void check_reshape(const Descriptor& operation) {
  for (const int attribute : {kTensorSizes, kTensorStrides}) {
    Dimensions in = operation.part(kReshapeOpIn)->dimensions(attribute);
    std::swap(in[2], in[3]);
    require(result_of(operation).dimensions(attribute) == in, "only a reshape that transposes has a model");
  }
}

void check_graph(const Descriptor& graph) {
  handles.at(as_address(graph.number(kGraphHandle)));
  std::set<int64_t> written;
  for (const auto& operation : graph.parts.at(kGraphOps))
    require(written.insert(result_of(*operation).id()).second, "a tensor is written twice");
  for (const auto& [id, tensor] : tensors_of(graph))
    require(tensor->number(kTensorIsVirtual) == 0 || written.contains(id), "tensor {} is never written", id);
}

void finalize(Descriptor& descriptor) {
  for (const Attribute& each : kAttributes) {
    require(each.kind != descriptor.kind || each.optional || descriptor.numbers.contains(each.name),
            "attribute {} was not set", each.name);
  }
  if (descriptor.kind == kTensor) check_tensor(descriptor);
  if (descriptor.kind == kPointwiseOp) check_pointwise(descriptor);
  if (descriptor.kind == kMatmulOp) check_matmul(descriptor);
  if (descriptor.kind == kReductionOp) check_reduction(descriptor);
  if (descriptor.kind == kReshapeOp) check_reshape(descriptor);
  if (descriptor.kind == kGraph) check_graph(descriptor);
  if (descriptor.kind == kPlan) require_context();  // it loads a kernel
  if (descriptor.kind == kArguments) {
    require(descriptor.numbers[kArgumentIds].size() == descriptor.numbers[kArgumentAddresses].size(),
            "there are not as many addresses as ids");
  }
  descriptor.finalized = true;
}

const Descriptor& graph_of(const Descriptor& plan) { return *plan.part(kPlanConfig)->part(kHeuristicGraph); }

// What cuDNN's attention was measured to take at most, beside the gradients of grouped heads.
int64_t workspace_bytes(const Descriptor& plan) {
  return 20000 + 500 * result_of(*graph_of(plan).part(kGraphOps)).sizes()[0];
}

void execute(const Handle& handle, const std::shared_ptr<const Descriptor>& plan,
             const Descriptor& arguments) {
  require(plan->kind == kPlan && plan->finalized && arguments.kind == kArguments && arguments.finalized,
          "it takes a finalized plan and variant pack");
  std::map<int64_t, void*> addresses;
  const std::vector<int64_t>& ids = arguments.numbers.at(kArgumentIds);
  for (size_t i = 0; i < ids.size(); ++i)
    addresses[ids[i]] = as_address(arguments.numbers.at(kArgumentAddresses)[i]);
  std::map<int64_t, float> scalars;  // read now, as a kernel's arguments are
  for (const auto& [id, tensor] : tensors_of(graph_of(*plan))) {
    if (tensor->number(kTensorIsVirtual) != 0) continue;
    require(addresses[id] != nullptr, "tensor {} has no address", id);
    if (tensor->in_device_memory()) {
      require_aligned(fmt::format("tensor {}", id), addresses[id], tensor->number(kTensorAlignment));
    } else {
      scalars[id] = *static_cast<const float*>(addresses[id]);
    }
  }
  void* workspace = as_address(arguments.number(kArgumentWorkspace));
  require_aligned("the workspace", workspace, 16);
  launch_library_kernel(handle.stream, [=](const DeviceMemory& memory) {
    require(memory.holds(workspace, workspace_bytes(*plan)), "the workspace leaves its buffer");
    std::memset(workspace, 0xff, workspace_bytes(*plan));
    run_graph(graph_of(*plan), addresses, scalars, memory);
  });
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return 91400; }
size_t cudnnGetCudartVersion() { return 13000; }
const char* cudnnGetErrorString(int /*status*/) { return "CUDNN_STATUS_BAD_PARAM"; }
void cudnnGetLastErrorString(char* text, size_t size) { std::snprintf(text, size, "%s", last_error.c_str()); }

int cudnnCreate(void** handle) {
  return status_of([&] {
    require_context();
    handles.create(handle, {});
  });
}

int cudnnDestroy(void* handle) {
  return status_of([&] { handles.destroy(handle); });
}

int cudnnSetStream(void* handle, void* stream) {
  return status_of([&] { handles.at(handle)->stream = stream; });
}

int cudnnBackendCreateDescriptor(int kind, void** descriptor) {
  return status_of([&] {
    require(kind == kEngineConfig || std::ranges::count(kAttributes, kind, &Attribute::kind) > 0,
            "descriptors of kind {} have no model", kind);
    descriptors.create(descriptor, {kind});
  });
}

int cudnnBackendDestroyDescriptor(void* descriptor) {
  return status_of([&] { descriptors.destroy(descriptor); });
}

int cudnnBackendSetAttribute(void* handle, int name, int type, int64_t count, const void* values) {
  return status_of([&] {
    Descriptor& descriptor = *descriptors.at(handle);
    require(!descriptor.finalized, "attribute {} is set after finalizing", name);
    const auto* attribute = std::ranges::find(kAttributes, name, &Attribute::name);
    require(attribute != kAttributes.end() && attribute->kind == descriptor.kind,
            "a descriptor of kind {} has no attribute {}", descriptor.kind, name);
    require(
        type == attribute->type && count > 0 && (count == attribute->count || attribute->count == kAnyCount),
        "attribute {} cannot be {} of type {}", name, count, type);
    descriptor.numbers.erase(name);
    descriptor.parts.erase(name);
    for (int64_t i = 0; i < count; ++i) {
      descriptor.numbers[name].push_back(number_at(values, type, i));
      if (type != kAsDescriptor) continue;
      const auto part = descriptors.at(as_address(descriptor.numbers[name].back()));
      require(part->finalized && (attribute->part_kind < 0 || part->kind == attribute->part_kind),
              "attribute {} is given a descriptor that is of another kind or not finalized", name);
      descriptor.parts[name].push_back(part);
    }
  });
}

int cudnnBackendGetAttribute(void* handle, int name, int type, int64_t room, int64_t* count, void* values) {
  return status_of([&] {
    const Descriptor& descriptor = *descriptors.at(handle);
    require(descriptor.finalized && room > 0, "attribute {} is read before finalizing, or into nothing",
            name);
    if (descriptor.kind == kPlan && name == kPlanWorkspace && type == kAsInt64) {
      *static_cast<int64_t*>(values) = workspace_bytes(descriptor);
    } else {
      require(descriptor.kind == kHeuristic && name == kHeuristicResults && type == kAsDescriptor,
              "reading attribute {} as type {} has no model", name, type);
      Descriptor& config = *descriptors.at(*static_cast<void**>(values));
      require(config.kind == kEngineConfig, "the heuristic's results are engine configurations");
      config.parts = descriptor.parts;
      config.finalized = true;
    }
    if (count != nullptr) *count = 1;
  });
}

int cudnnBackendFinalize(void* descriptor) {
  return status_of([&] { finalize(*descriptors.at(descriptor)); });
}

int cudnnBackendExecute(void* handle, void* plan, void* arguments) {
  return status_of([&] { execute(*handles.at(handle), descriptors.at(plan), *descriptors.at(arguments)); });
}

}  // extern "C"

}  // namespace temper::emulator::cudnn
