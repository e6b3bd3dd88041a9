#include "checkpoints/parts.h"

#include <fmt/ranges.h>

#include <cmath>

#include "base/error.h"

namespace temper {

std::string sibling(const std::string& weight, const char* leaf) {
  return weight.substr(0, weight.rfind('.') + 1) + leaf;
}

HostTensor take_part(TensorMap& tensors, const std::string& name) {
  auto entry = tensors.extract(name);
  if (!entry) fail("the tensor {} is missing", name);
  return std::move(entry.mapped());
}

HostTensor take_part(TensorMap& tensors, const std::string& name, DType type,
                     const std::vector<int64_t>& shape) {
  HostTensor part = take_part(tensors, name);
  if (part.type != type || part.shape != shape)
    reject_part(name, part, fmt::format("{}{}", name_of(type), shape));
  return part;
}

void reject_part(const std::string& name, const HostTensor& part, std::string_view wanted) {
  fail("the tensor {} is {}{}, but should be {}", name, name_of(part.type), part.shape, wanted);
}

std::vector<float> finite_values(const std::string& name, const HostTensor& part) {
  std::vector<float> values = part.to_floats();
  release_pages(part);
  for (const float value : values) {
    if (!std::isfinite(value)) fail("the tensor {} should hold finite numbers, but has {}", name, value);
  }
  return values;
}

std::vector<int64_t> with_last(std::vector<int64_t> shape, std::initializer_list<int64_t> extents) {
  shape.pop_back();
  shape.insert(shape.end(), extents);
  return shape;
}

}  // namespace temper
