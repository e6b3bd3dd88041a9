#include "backend/gpu/metal/residency.h"

#include <algorithm>
#include <utility>

#include "backend/gpu/metal/api.h"
#include "base/files.h"
#include "base/integers.h"
#include "base/log.h"

namespace temper::gpu::metal {
namespace {

constexpr int kFirstMacosWithResidency = 15;
// macOS may wire a set again as a whole, so each is a small part of the working set. A queue takes 32.
constexpr int64_t kSetsInWorkingSet = 20;

bool uses_residency(Id device) {
  if (environment("TEMPER_METAL_RESIDENCY") == "off") return false;
  const Pool pool;
  if (is_macos_at_least(kFirstMacosWithResidency))
    return MTLDevice::kSupportsFamily(device, kGPUFamilyMetal3);
  warn(
      "macOS 14 cannot keep the GPU's memory resident, which slows large models and each answer after a "
      "pause: update to macOS 15 or later");
  return false;
}

// Wiring all of the working set has frozen Macs of 16 GB.
int64_t most_wired(int64_t working_set) {
  return working_set - std::max(working_set / 10, std::min(2 * kGiB, working_set / 2));
}

}  // namespace

Residency::Residency(Id device, Id queue, int64_t working_set, int64_t free_bytes)
    : device_(device),
      queue_(queue),
      set_bytes_(ceil_div(working_set, kSetsInWorkingSet)),
      room_(uses_residency(device) ? std::min(most_wired(working_set), free_bytes) : 0) {}

Residency::~Residency() {  // NOLINT(bugprone-exception-escape): as for ~Commands
  const Pool pool;
  for (const Set& set : sets_) {
    MTLCommandQueue::kRemoveResidencySet(queue_, set.handle.get());
    MTLResidencySet::kEnd(set.handle.get());
  }
}

std::shared_ptr<void> Residency::track(Id buffer, int64_t bytes) {
  const auto place = tracked_.insert(tracked_.end(), {buffer, bytes});
  return {nullptr, [this, place](void*) {
            if (place->set != nullptr) unwire(*place);
            tracked_.erase(place);
          }};
}

void Residency::wire() {
  const Pool pool;
  for (Tracked& tracked : tracked_) {
    if (tracked.set != nullptr || tracked.bytes > room_) continue;
    tracked.set = set_with_room();
    if (tracked.set == nullptr) break;
    MTLResidencySet::kAdd(tracked.set->handle.get(), tracked.buffer);
    tracked.set->bytes += tracked.bytes;
    tracked.set->changed = true;
    room_ -= tracked.bytes;
  }
  for (Set& set : sets_) {
    if (!std::exchange(set.changed, false)) continue;
    MTLResidencySet::kCommit(set.handle.get());
    MTLResidencySet::kRequest(set.handle.get());
  }
}

// Null if Metal makes no more.
Residency::Set* Residency::set_with_room() {
  for (Set& set : sets_) {
    if (set.bytes < set_bytes_) return &set;
  }
  const Owned descriptor(NSObject::kInit(NSObject::kAlloc(class_named("MTLResidencySetDescriptor"))));
  Id error = nullptr;
  Owned handle(MTLDevice::kNewResidencySet(device_, descriptor.get(), &error));
  if (!handle) {
    warn("Metal cannot keep the GPU's memory resident, so work may be slower: {}", describe_error(error));
    room_ = 0;
    return nullptr;
  }
  MTLCommandQueue::kAddResidencySet(queue_, handle.get());
  sets_.push_back({std::move(handle)});
  return &sets_.back();
}

// A set holds on to a buffer until its removal is committed.
void Residency::unwire(const Tracked& tracked) {
  const Pool pool;
  MTLResidencySet::kRemove(tracked.set->handle.get(), tracked.buffer);
  MTLResidencySet::kCommit(tracked.set->handle.get());
  tracked.set->bytes -= tracked.bytes;
  room_ += tracked.bytes;
}

}  // namespace temper::gpu::metal
