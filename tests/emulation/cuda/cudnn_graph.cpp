// Runs a cuDNN graph on the host, an operation at a time, on only the rows that each batch entry really has.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "emulation/core/library_support.h"
#include "emulation/cuda/cudnn_descriptor.h"
#include "quant/dtype.h"

namespace temper::emulator::cudnn {
namespace {

// One batch entry of a tensor. Integers and booleans are floats here too.
struct Block {
  int64_t heads = 0, rows = 0, cols = 0;
  std::vector<float> values = std::vector<float>(heads * rows * cols);

  float& at(int64_t head, int64_t row, int64_t col) { return values[(head * rows + row) * cols + col]; }
  float at(int64_t head, int64_t row, int64_t col) const { return values[(head * rows + row) * cols + col]; }

  template <class Visit>
  void for_each(Visit visit) {
    float* value = values.data();
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t col = 0; col < cols; ++col) visit(*value++, head, row, col);
      }
    }
  }
};

Block transposed(const Block& in) {
  Block out{in.heads, in.cols, in.rows};
  out.for_each([&](float& value, int64_t head, int64_t row, int64_t col) { value = in.at(head, col, row); });
  return out;
}

float apply(int64_t mode, float x, float y, float predicate) {
  switch (mode) {
    case kAdd:
      return x + y;
    case kSubtract:
      return x - y;
    case kMultiply:
      return x * y;
    case kDivide:
      return x / y;
    case kExp:
      return std::exp(x);
    case kLog:
      return std::log(x);
    case kIdentity:
      return x;
    case kAbove:
      return x > y ? 1 : 0;
    case kAtLeast:
      return x >= y ? 1 : 0;
    case kBelow:
      return x < y ? 1 : 0;
    case kAnd:
      return x != 0 && y != 0 ? 1 : 0;
    case kSelect:
      return predicate != 0 ? x : y;
    default:
      fail("pointwise mode {} has no model", mode);
  }
}

int64_t element_bytes(const Descriptor& tensor) {
  const int64_t type = tensor.number(kTensorType);
  require(type != kBoolean, "booleans in memory have no model");
  return type == kBfloat16 ? 2 : type == kInt64 ? 8 : 4;
}

// A ragged tensor's tokens lie along its rows, or along its columns if it is transposed.
int token_axis(const Descriptor& tensor) { return tensor.strides()[3] > tensor.strides()[2] ? 3 : 2; }
int64_t token_stride(const Descriptor& tensor) { return tensor.strides().at(token_axis(tensor)); }

class Interpreter {
 public:
  Interpreter(const Descriptor& graph, const std::map<int64_t, void*>& addresses,
              const std::map<int64_t, float>& scalars, const DeviceMemory& memory)
      : addresses_(addresses), scalars_(scalars), memory_(memory) {
    for (const auto& [id, tensor] : tensors_of(graph)) {
      const Descriptor* offsets = tensor->part(kTensorOffsets);
      if (offsets == nullptr || !tensor->in_device_memory()) continue;
      int64_t& unit = offset_units_.try_emplace(offsets, INT64_MAX).first->second;
      unit = std::min(unit, token_stride(*tensor));
    }
  }

  void run(const Descriptor& operation) {
    const Descriptor& result = result_of(operation);
    for (batch_ = 0; batch_ < result.sizes()[0]; ++batch_) {
      switch (operation.kind) {
        case kPointwiseOp:
          store(result, pointwise(operation));
          break;
        case kMatmulOp:
          store(result, matmul(operation));
          break;
        case kReductionOp:
          store(result, reduction(operation));
          break;
        default:
          store(result, transposed(load(*operation.part(kReshapeOpIn))));
      }
    }
  }

 private:
  // Where a batch entry lies in device memory.
  struct Place {
    void* first;
    Dimensions sizes;
  };

  int64_t table_entry(const Descriptor& table, int64_t index) const {
    const char* entry = static_cast<char*>(addresses_.at(table.id())) + index * element_bytes(table);
    require(memory_.holds(entry, element_bytes(table)), "table {} leaves its buffer", table.id());
    return table.number(kTensorType) == kInt64 ? *reinterpret_cast<const int64_t*>(entry)
                                               : *reinterpret_cast<const int32_t*>(entry);
  }

  Place place_of(const Descriptor& tensor) const {
    Dimensions sizes = tensor.sizes();
    const Dimensions strides = tensor.strides();
    int64_t first = sizes[0] == 1 ? 0 : batch_ * strides[0];
    if (const Descriptor* offsets = tensor.part(kTensorOffsets)) {
      const int64_t unit = offset_units_.at(offsets);
      const int64_t start = table_entry(*offsets, batch_), end = table_entry(*offsets, batch_ + 1);
      int64_t& tokens = sizes.at(token_axis(tensor));
      require(start % unit == 0 && end % unit == 0 && start <= end && (end - start) / unit <= tokens,
              "offsets {} and {} do not suit tensor {}", start, end, tensor.id());
      tokens = (end - start) / unit;
      first = start / unit * token_stride(tensor);
    }
    int64_t extent = 1;
    for (int axis = 1; axis < 4; ++axis) extent += (sizes.at(axis) - 1) * strides.at(axis);
    char* address = static_cast<char*>(addresses_.at(tensor.id())) + first * element_bytes(tensor);
    require(sizes[2] * sizes[3] == 0 || memory_.holds(address, extent * element_bytes(tensor)),
            "tensor {} leaves its buffer", tensor.id());
    return {address, sizes};
  }

  Block load(const Descriptor& tensor) const {
    if (tensor.number(kTensorIsByValue) != 0) return {1, 1, 1, {scalars_.at(tensor.id())}};
    if (!tensor.in_device_memory()) {
      const auto found = virtuals_.find({tensor.id(), batch_});
      require(found != virtuals_.end(), "tensor {} is read before it is written", tensor.id());
      return found->second;
    }
    const Place place = place_of(tensor);
    const Dimensions strides = tensor.strides();
    const int64_t type = tensor.number(kTensorType);
    Block block{place.sizes[1], place.sizes[2], place.sizes[3]};
    block.for_each([&](float& value, int64_t head, int64_t row, int64_t col) {
      const int64_t at = head * strides[1] + row * strides[2] + col * strides[3];
      value = type == kBfloat16 ? bf16_to_float(static_cast<uint16_t*>(place.first)[at])
              : type == kInt32  ? static_cast<float>(static_cast<int32_t*>(place.first)[at])
                                : static_cast<float*>(place.first)[at];
    });
    return block;
  }

  void store(const Descriptor& tensor, Block block) {
    const bool narrow = tensor.number(kTensorType) == kBfloat16;
    if (!tensor.in_device_memory()) {
      if (narrow) {
        for (float& value : block.values) value = bf16_to_float(float_to_bf16(value));
      }
      virtuals_[{tensor.id(), batch_}] = std::move(block);
      return;
    }
    require(narrow || tensor.number(kTensorType) == kFloat, "writing integers has no model");
    const Place place = place_of(tensor);
    const Dimensions strides = tensor.strides();
    require(block.rows <= place.sizes[2] && block.cols <= place.sizes[3],
            "tensor {} is written beyond its batch entry", tensor.id());
    block.for_each([&](float value, int64_t head, int64_t row, int64_t col) {
      const int64_t at = head * strides[1] + row * strides[2] + col * strides[3];
      if (narrow) {
        static_cast<uint16_t*>(place.first)[at] = float_to_bf16(value);
      } else {
        static_cast<float*>(place.first)[at] = value;
      }
    });
  }

  Block pointwise(const Descriptor& operation) const {
    const Descriptor& settings = *operation.part(kPointwiseOpSettings);
    const int64_t mode = settings.number(kPointwiseMode), axis = settings.number(kPointwiseAxis);
    const Block x = load(*operation.part(kPointwiseOpFirst));
    // The first input has the result's shape, and the others are broadcast to it.
    const auto broadcast = [&](int port) {
      const Descriptor* tensor = operation.part(port);
      Block wide{x.heads, x.rows, x.cols};
      if (tensor == nullptr) return wide;
      const Block block = load(*tensor);
      const Dimensions sizes = tensor->sizes();
      require((sizes[1] == 1 || block.heads == x.heads) && (sizes[2] == 1 || block.rows == x.rows) &&
                  (sizes[3] == 1 || block.cols == x.cols),
              "tensor {} has other extents than the first input", tensor->id());
      wide.for_each([&](float& value, int64_t head, int64_t row, int64_t col) {
        value = block.at(sizes[1] == 1 ? 0 : head, sizes[2] == 1 ? 0 : row, sizes[3] == 1 ? 0 : col);
      });
      return wide;
    };
    const Block y = broadcast(kPointwiseOpSecond), predicate = broadcast(kPointwiseOpThird);
    Block out{x.heads, x.rows, x.cols};
    out.for_each([&](float& value, int64_t head, int64_t row, int64_t col) {
      value = mode == kIndex
                  ? static_cast<float>(Dimensions{batch_, head, row, col}.at(axis))
                  : apply(mode, x.at(head, row, col), y.at(head, row, col), predicate.at(head, row, col));
    });
    return out;
  }

  Block matmul(const Descriptor& operation) const {
    const Descriptor &a_tensor = *operation.part(kMatmulOpA), &b_tensor = *operation.part(kMatmulOpB);
    const Block a = load(a_tensor), b = transposed(load(b_tensor));
    const auto extent = [&](int override, int64_t size) {
      return operation.part(override) != nullptr ? table_entry(*operation.part(override), batch_) : size;
    };
    const int64_t k = extent(kMatmulOpK, a_tensor.sizes()[3]);
    const int64_t m = extent(kMatmulOpM, a_tensor.sizes()[2]), n = extent(kMatmulOpN, b_tensor.sizes()[3]);
    require(std::min({m, n, k}) >= 0 && m <= a.rows && n <= b.rows && k <= std::min(a.cols, b.cols),
            "the product that gives tensor {} reads beyond its batch entry", result_of(operation).id());
    Block out{a.heads, m, n};
    out.for_each([&](float& value, int64_t head, int64_t row, int64_t col) {
      const float* left = a.values.data() + (head * a.rows + row) * a.cols;
      const float* right = b.values.data() + (head / (a.heads / b.heads) * b.rows + col) * b.cols;
      value = std::transform_reduce(left, left + k, right, 0.0F);
    });
    return out;
  }

  Block reduction(const Descriptor& operation) const {
    const int64_t mode = operation.part(kReductionOpSettings)->number(kReductionMode);
    require(mode == kSum || mode == kMaximum, "reduction {} has no model", mode);
    Block in = load(*operation.part(kReductionOpIn));
    const Dimensions sizes = result_of(operation).sizes();
    Block out{sizes[1], in.rows, sizes[3] == 1 ? 1 : in.cols};
    if (mode == kMaximum) std::ranges::fill(out.values, -std::numeric_limits<float>::infinity());
    in.for_each([&](float value, int64_t head, int64_t row, int64_t col) {
      float& total = out.at(head / (in.heads / out.heads), row, sizes[3] == 1 ? 0 : col);
      total = mode == kSum ? total + value : std::max(total, value);
    });
    return out;
  }

  const std::map<int64_t, void*>& addresses_;
  const std::map<int64_t, float>& scalars_;
  const DeviceMemory& memory_;
  // The elements that a table of offsets counts for each token. Tensors that share a table have the same
  // tokens: cuDNN scales a key's offsets for its gradients by query head, whose rows are wider.
  std::map<const Descriptor*, int64_t> offset_units_;
  std::map<std::pair<int64_t, int64_t>, Block> virtuals_;  // by id and batch entry
  int64_t batch_ = 0;
};

void add_tensors(const Descriptor& owner, std::map<int64_t, const Descriptor*>& tensors) {
  if (owner.kind == kTensor)
    require(tensors.try_emplace(owner.id(), &owner).first->second == &owner, "two tensors have id {}",
            owner.id());
  for (const auto& [attribute, parts] : owner.parts) {
    for (const auto& part : parts) add_tensors(*part, tensors);
  }
}

}  // namespace

std::map<int64_t, const Descriptor*> tensors_of(const Descriptor& graph) {
  std::map<int64_t, const Descriptor*> tensors;
  add_tensors(graph, tensors);
  return tensors;
}

const Descriptor& result_of(const Descriptor& operation) {
  for (const int port : {kPointwiseOpOut, kMatmulOpOut, kReductionOpOut, kReshapeOpOut}) {
    if (const Descriptor* result = operation.part(port)) return *result;
  }
  fail("a descriptor of kind {} is not an operation", operation.kind);
}

void run_graph(const Descriptor& graph, const std::map<int64_t, void*>& addresses,
               const std::map<int64_t, float>& scalars, const DeviceMemory& memory) {
  Interpreter interpreter(graph, addresses, scalars, memory);
  for (const auto& operation : graph.parts.at(kGraphOps)) interpreter.run(*operation);
}

}  // namespace temper::emulator::cudnn
