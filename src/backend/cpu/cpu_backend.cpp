#include "backend/cpu/cpu_backend.h"

#include <cstdlib>
#include <cstring>

#include "backend/cpu/cpu_ops.h"
#include "base/error.h"
#include "base/log.h"
#include "base/mapping_guard.h"
#include "system/cores.h"
#include "system/machine.h"

namespace temper {
namespace {

constexpr int kMaxThreads = 1024;

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(int threads) : context_(threads) {}

  const DeviceInfo& info() const override { return info_; }
  DType activation_type() const override { return DType::kF32; }
  int64_t available_bytes() const override { return cpu::usable_memory().available; }
  int64_t peak_bytes() const override { return cpu::peak_resident_bytes(); }
  void wait() override {}
  bool maps_weights() const override { return true; }

  Tensor load_weight(const HostTensor& matrix) override {
    TEMPER_ASSERT(matrix.shape.size() == 2);
    weight_files_.add(matrix.data, matrix.owner);
    std::shared_ptr<void> buffer(matrix.owner, const_cast<void*>(matrix.data));  // no op writes to a weight
    return {std::move(buffer), 0, matrix.type, matrix.shape[0], matrix.shape[1], matrix.shape[1]};
  }

  int64_t max_projected_rows() const override { return INT64_MAX; }

 protected:
  std::shared_ptr<void> allocate_buffer(int64_t bytes) override {
    // calloc gets a large block as untouched pages, which cost nothing until they are used.
    constexpr size_t kAlignment = 64;
    size_t space = bytes + kAlignment;
    void* start = std::calloc(space, 1);
    if (start == nullptr)
      fail(ErrorCode::kOutOfMemory, "out of memory: wanted {}, with {} available", format_bytes(bytes),
           format_bytes(available_bytes()));
    cpu::ask_for_huge_pages(start, bytes);
    std::shared_ptr<void> block(start, [](void* memory) { std::free(memory); });
    return {block, std::align(kAlignment, bytes, start, space)};
  }

  void write_bytes(void* buffer, int64_t offset, const void* from, int64_t bytes) override {
    std::memcpy(static_cast<char*>(buffer) + offset, from, bytes);
  }

  void read_bytes(void* buffer, int64_t offset, void* to, int64_t bytes) override {
    weight_files_.check();  // no result gets out of weights that have changed
    std::memcpy(to, static_cast<const char*>(buffer) + offset, bytes);
  }

  void execute(const ops::Op& op) override {
    std::visit([this](const auto& each) { cpu::reserve_for(each, context_); }, op);
    if (!in_dry_run()) std::visit([this](const auto& each) { cpu::run(each, context_); }, op);
  }

 private:
  DeviceInfo info_ = describe_cpu();
  cpu::Context context_;
  OverwriteWatch weight_files_;
};

}  // namespace

DeviceInfo describe_cpu() {
  return {
      .id = "cpu", .name = cpu::processor_name(), .memory_bytes = cpu::usable_memory().total, .is_cpu = true};
}

std::unique_ptr<Backend> open_cpu(int threads) {
  if (threads < 0 || threads > kMaxThreads) fail("wanted 1 to {} threads, got {}", kMaxThreads, threads);
  return std::make_unique<CpuBackend>(threads == 0 ? usable_cores() : threads);
}

}  // namespace temper
