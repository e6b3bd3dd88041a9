#include "backend/reference_backend.h"

#include <cstring>
#include <new>

#include "backend/reference/loops.h"

namespace temper {

using reference::element;

double get(const Tensor& tensor, int64_t row, int64_t col) {
  if (tensor.type == DType::kBF16) return bf16_to_float(element<uint16_t>(tensor, row, col));
  if (tensor.type == DType::kI32) return element<int32_t>(tensor, row, col);
  if (tensor.type == DType::kU8) return element<uint8_t>(tensor, row, col);
  return element<float>(tensor, row, col);
}

void set(const Tensor& tensor, int64_t row, int64_t col, double value) {
  if (tensor.type == DType::kBF16) {
    element<uint16_t>(tensor, row, col) = float_to_bf16(static_cast<float>(value));
  } else if (tensor.type == DType::kI32) {
    element<int32_t>(tensor, row, col) = static_cast<int32_t>(value);
  } else if (tensor.type == DType::kU8) {
    element<uint8_t>(tensor, row, col) = static_cast<uint8_t>(value);
  } else {
    element<float>(tensor, row, col) = static_cast<float>(value);
  }
}

std::shared_ptr<void> ReferenceBackend::allocate_buffer(int64_t bytes) {
  constexpr std::align_val_t kAlignment{64};
  return {std::memset(operator new(bytes, kAlignment), 0, bytes),
          [](void* memory) { operator delete(memory, kAlignment); }};
}

void ReferenceBackend::write_bytes(void* buffer, int64_t offset, const void* from, int64_t bytes) {
  std::memcpy(static_cast<char*>(buffer) + offset, from, bytes);
}

void ReferenceBackend::read_bytes(void* buffer, int64_t offset, void* to, int64_t bytes) {
  std::memcpy(to, static_cast<const char*>(buffer) + offset, bytes);
}

void ReferenceBackend::execute(const ops::Op& op) {
  if (in_dry_run()) return;
  ops::Op changed = op, original = op;
  if (before_op) before_op(changed);
  std::visit([](const auto& each) { reference::run_op(each); }, changed);
  if (after_op) after_op(original);
}

}  // namespace temper
