#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "backend/gpu/cuda/cudnn_api.h"
#include "emulation/core/memory.h"

// The descriptors of the stand-in for cuDNN, and what it computes from them.
namespace temper::emulator::cudnn {

using namespace gpu::cuda::cudnn;

using Dimensions = std::array<int64_t, 4>;  // [batch, heads, rows, columns]

struct Descriptor {
  int kind;
  bool finalized = false;
  // By attribute. Numbers are also enums, booleans and addresses.
  std::map<int, std::vector<int64_t>> numbers;
  std::map<int, std::vector<std::shared_ptr<const Descriptor>>> parts;

  // Zero or null for an optional attribute that was not set.
  int64_t number(int attribute) const { return numbers.contains(attribute) ? numbers.at(attribute)[0] : 0; }
  const Descriptor* part(int attribute) const {
    return parts.contains(attribute) ? parts.at(attribute)[0].get() : nullptr;
  }

  Dimensions dimensions(int attribute) const {
    const std::vector<int64_t>& values = numbers.at(attribute);
    return {values[0], values[1], values[2], values[3]};
  }
  Dimensions sizes() const { return dimensions(kTensorSizes); }
  Dimensions strides() const { return dimensions(kTensorStrides); }
  int64_t id() const { return number(kTensorId); }
  bool in_device_memory() const { return number(kTensorIsVirtual) == 0 && number(kTensorIsByValue) == 0; }
};

// Every tensor that a graph's operations name, by id.
std::map<int64_t, const Descriptor*> tensors_of(const Descriptor& graph);

// The tensor that an operation writes.
const Descriptor& result_of(const Descriptor& operation);

// Runs the graph's operations in their order. The maps are by id.
void run_graph(const Descriptor& graph, const std::map<int64_t, void*>& addresses,
               const std::map<int64_t, float>& scalars, const DeviceMemory& memory);

}  // namespace temper::emulator::cudnn
