#pragma once

#include <functional>

#include "backend/backend.h"

namespace temper {

// Every op as plain loops in double precision, rounded once when stored. With bf16 activations it also rounds
// where a GPU does, and so stands in for a correct one.
class ReferenceBackend : public Backend {
 public:
  explicit ReferenceBackend(DType activation = DType::kF32) : activation_(activation) {}

  // Hooks for planting faults: one may change the op before it runs, the other its results afterwards.
  std::function<void(ops::Op&)> before_op;
  std::function<void(ops::Op&)> after_op;
  int64_t buffer_limit = INT64_MAX;

  const DeviceInfo& info() const override { return info_; }
  DType activation_type() const override { return activation_; }
  int64_t available_bytes() const override { return INT64_MAX; }
  int64_t peak_bytes() const override { return 0; }
  void wait() override {}

 protected:
  std::shared_ptr<void> allocate_buffer(int64_t bytes) override;
  int64_t max_buffer_bytes() const override { return buffer_limit; }
  void write_bytes(void* buffer, int64_t offset, const void* from, int64_t bytes) override;
  void read_bytes(void* buffer, int64_t offset, void* to, int64_t bytes) override;
  void execute(const ops::Op& op) override;

 private:
  DeviceInfo info_{"reference", "plain loops"};
  DType activation_;
};

// Elements of an f32, bf16, i32 or u8 tensor in host memory. Positions outside the view reach its
// surroundings.
double get(const Tensor& tensor, int64_t row, int64_t col);
void set(const Tensor& tensor, int64_t row, int64_t col, double value);

}  // namespace temper
