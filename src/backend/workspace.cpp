#include "backend/workspace.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"

namespace temper {
namespace {

constexpr int64_t kBlockAlignment = 256;

int64_t aligned_slab(int64_t slab_bytes) { return slab_bytes / kBlockAlignment * kBlockAlignment; }

}  // namespace

Workspace::Block Workspace::take(int64_t bytes, int64_t slab_bytes) {
  const int64_t slab = aligned_slab(slab_bytes);
  bytes = round_up(bytes, kBlockAlignment);
  if (bytes > slab) {
    fail(
        "an activation of {} exceeds the device's largest buffer, {}: lower --micro-batch-tokens or "
        "--max-length",
        format_bytes(bytes), format_bytes(slab));
  }
  const auto within_slab = [&](int64_t at) { return at % slab + bytes <= slab ? at : at - at % slab + slab; };

  int64_t start = 0;  // first fit
  for (const auto& [taken_start, taken_end] : taken_) {
    if (start + bytes <= taken_start) break;
    start = std::max(start, within_slab(taken_end));
  }
  taken_[start] = start + bytes;
  high_water_ = std::max(high_water_, start + bytes);

  void* handle = start + bytes <= reserved_ ? slabs_[start / slab].get() : nullptr;
  return {std::shared_ptr<void>(handle, [this, start](void*) { taken_.erase(start); }), start % slab};
}

int64_t Workspace::take_high_water() { return std::exchange(high_water_, 0); }

void Workspace::release() {
  TEMPER_ASSERT(taken_.empty());
  slabs_.clear();
  reserved_ = 0;
}

void Workspace::reserve(int64_t bytes, int64_t slab_bytes,
                        const std::function<std::shared_ptr<void>(int64_t)>& allocate) {
  TEMPER_ASSERT(taken_.empty());
  if (bytes <= reserved_) return;
  release();
  while (reserved_ < bytes) {
    const int64_t size = std::min(bytes - reserved_, aligned_slab(slab_bytes));
    slabs_.push_back(allocate(size));
    reserved_ += size;
  }
}

}  // namespace temper
