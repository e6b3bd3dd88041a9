#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "backend/gpu/cuda/cudnn_api.h"

// Graphs of cuDNN's operations, and the plans that it compiles from them. Failures are Errors.
namespace temper::gpu::cuda::cudnn {

void check(const Api& api, int status, std::string_view action);

// A cuDNN descriptor, which keeps its parts alive.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Api& api, int kind);

  void* get() const { return state_ ? state_->handle.get() : nullptr; }

  template <class Value>
  Descriptor& set(int attribute, int type, Value value) {
    return set(attribute, type, 1, static_cast<const void*>(&value));
  }
  Descriptor& set(int attribute, int type, int64_t count, const void* values);
  Descriptor& set(int attribute, const std::vector<Descriptor>& parts);
  Descriptor& set(int attribute, const Descriptor& part);  // does nothing if `part` is empty
  Descriptor& finish();

 private:
  struct State {
    const Api& api;
    std::vector<Descriptor> parts;
    std::unique_ptr<void, int (*)(void*)> handle;
  };

  std::shared_ptr<State> state_;
};

using Sizes = std::array<int64_t, 4>;  // [segments, heads, rows, columns]

// A tensor in a graph.
struct Value {
  static constexpr int kVirtual = -1;

  int type = kFloat;
  Sizes sizes{};
  Sizes strides{sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1};  // packed
  int slot = kVirtual;   // indexes Plan::run's addresses; kVirtual never reaches memory
  bool on_host = false;  // a scalar
  Descriptor offsets;    // optional: each segment's first element, in place of the first stride
  Descriptor descriptor;
};

struct Plan {
  const Api* api;
  Descriptor descriptor;
  std::vector<int64_t> slots;  // also the ids of the tensors in memory

  void run(void* handle, std::span<const void* const> addresses, void* workspace) const;
};

// Each operation takes a description of its result, and returns the tensor.
class Graph {
 public:
  // Each segment's true m, n and k, where they are below the tensors' sizes.
  struct Extents {
    Descriptor m, n, k;
  };

  explicit Graph(const Api& api) : api_(api) {}

  Value tensor(Value value);
  // Up to three inputs. The arithmetic is in `precision`. Only kIndex has an axis.
  Value pointwise(int mode, const std::vector<Value>& inputs, const Value& out, int precision = kFloat,
                  std::optional<int64_t> axis = {});
  Value matmul(const Value& a, const Value& b, const Extents& extents, const Value& out);
  Value reduce(int mode, const Value& in, const Value& out);
  Value transpose(const Value& in, int type);

  // The first of cuDNN's suggestions that compiles and fits the workspace.
  Plan plan(void* handle, int64_t max_workspace_bytes) const;

 private:
  const Api& api_;
  std::vector<Descriptor> operations_;
  std::vector<int64_t> slots_;
  int64_t next_virtual_id_ = 1000;  // above any slot
};

}  // namespace temper::gpu::cuda::cudnn
