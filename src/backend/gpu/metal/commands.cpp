#include "backend/gpu/metal/commands.h"

#include <algorithm>

#include "backend/gpu/metal/api.h"
#include "base/error.h"
#include "base/integers.h"

namespace temper::gpu::metal {
namespace {

// A core of an M1 peaks at 160 billion multiply-adds a second, so this is some 20 ms of a matrix product.
constexpr int64_t kOperationsPerCore = int64_t{1} << 31;
// Command buffers run one after another, and a core needs several groups at a time to be busy.
constexpr int64_t kLeastGroupsPerCore = 8;
// Small kernels start running while later ones are still being encoded.
constexpr int kMaxDispatches = 64;
// Once the host has waited for everything, as it does for each token, the GPU is idle until the next commit.
constexpr int kMaxDispatchesWhenIdle = 8;
// Enough to keep the GPU busy, and few enough that a failure or an interrupt is noticed soon.
constexpr int64_t kMaxUnfinished = 8;

constexpr size_t kMaxParamsBytes = 4096;
constexpr Integer kFirstXSlot = 30;  // Metal's last, as in ENTRY

std::string explain_failure(Id error) {
  std::string reason = describe_error(error);
  std::replace(reason.begin(), reason.end(), '\n', ' ');
  const Integer code = NSError::kCode(error);
  // The watchdog's own error has the general code for internal errors.
  if (code == kCommandBufferErrorTimeout || reason.find("Interactivity") != std::string::npos) {
    return fmt::format(
        "macOS stopped the GPU's work to keep the display responsive ({}): turn the display off while Temper "
        "runs (`pmset displaysleepnow`) or lower --micro-batch-tokens",
        reason);
  }
  if (code == kCommandBufferErrorOutOfMemory) {
    return fmt::format("the GPU ran out of memory ({}): close other programs or set a lower --memory-limit",
                       reason);
  }
  return fmt::format(
      "the GPU's work failed ({}): if it happens again, report it with what `temper doctor` prints", reason);
}

}  // namespace

Commands::Commands(Id device, const Chip& chip)
    : max_operations_(kOperationsPerCore * chip.compute_units),
      least_groups_(kLeastGroupsPerCore * chip.compute_units) {
  const Pool pool;
  queue_.reset(MTLDevice::kNewQueue(device));
  if (!queue_) fail("Metal cannot make a command queue");
}

// Nobody is left to read the results, so what is not yet committed is dropped.
// NOLINTNEXTLINE(bugprone-exception-escape): only loading the runtime throws, which the constructor has done
Commands::~Commands() {
  const Pool pool;
  if (encoder_) {
    MTLCommandEncoder::kEndEncoding(encoder_.get());
    unfinished_.pop_back();
  }
  for (const Owned& commands : unfinished_) MTLCommandBuffer::kWait(commands.get());
}

// Groups are independent, so a launch that is too long for one command buffer is spread over several.
void Commands::launch(Id pipeline, const Launch& launch) {
  TEMPER_ASSERT(launch.params.size() <= kMaxParamsBytes && std::ssize(launch.buffers) < kFirstXSlot);
  TEMPER_ASSERT(launch.grid.x > 0 && launch.grid.y > 0 && launch.grid.z > 0);
  if (!failure_.empty()) throw Error(failure_);
  const int64_t per_x = std::max<int64_t>(1, ceil_div(launch.operations, launch.grid.x));
  const int64_t most_x = std::max<int64_t>(1, max_operations_ / per_x);
  const int64_t least_x = ceil_div(least_groups_, launch.grid.y * launch.grid.z);
  const int64_t parts = std::clamp<int64_t>(launch.grid.x / least_x, 1, ceil_div(launch.grid.x, most_x));
  for (int64_t part = 0; part < parts; ++part) {
    const Pool pool;
    const int64_t first = launch.grid.x * part / parts;
    const int64_t count = launch.grid.x * (part + 1) / parts - first;
    if (encoder_ && operations_ + count * per_x > max_operations_) commit();
    if (!encoder_) start();
    encode(pipeline, launch, first, count);
    operations_ += count * per_x;
    if (++dispatches_ >= (unfinished_.size() == 1 ? kMaxDispatchesWhenIdle : kMaxDispatches)) commit();
  }
}

// The encoder is serial, and Metal tracks the buffers from one command buffer to the next.
void Commands::start() {
  finish(started_ - kMaxUnfinished + 1);
  Owned commands = retained(MTLCommandQueue::kCommandBuffer(queue_.get()));
  encoder_ = retained(MTLCommandBuffer::kComputeEncoder(commands.get()));
  if (!encoder_) fail("Metal cannot make a command buffer");
  unfinished_.push_back(std::move(commands));
  ++started_;
  operations_ = 0;
  dispatches_ = 0;
}

void Commands::encode(Id pipeline, const Launch& launch, int64_t first_x, int64_t count_x) {
  using namespace MTLComputeCommandEncoder;
  Id encoder = encoder_.get();
  kSetPipeline(encoder, pipeline);
  kSetBytes(encoder, launch.params.data(), std::ssize(launch.params), 0);
  Integer slot = 1;
  for (const BufferView& view : launch.buffers) {
    auto& buffer = *static_cast<Buffer*>(view.buffer);
    buffer.last_use = started_;
    kSetBuffer(encoder, buffer.handle.get(), view.offset, slot++);
  }
  const auto first = static_cast<uint32_t>(first_x);
  kSetBytes(encoder, &first, sizeof(first), kFirstXSlot);
  kDispatch(encoder, {count_x, launch.grid.y, launch.grid.z}, {launch.threads, 1, 1});
}

void Commands::commit() {
  MTLCommandEncoder::kEndEncoding(encoder_.get());
  encoder_.reset();
  MTLCommandBuffer::kCommit(unfinished_.back().get());
}

void Commands::finish(int64_t number) {
  while (failure_.empty() && finished_ < number) {
    const Pool pool;
    if (encoder_ && number == started_) commit();
    Id oldest = unfinished_.front().get();
    MTLCommandBuffer::kWait(oldest);
    if (MTLCommandBuffer::kStatus(oldest) != kCommandBufferStatusCompleted)
      failure_ = explain_failure(MTLCommandBuffer::kError(oldest));
    unfinished_.pop_front();
    ++finished_;
  }
  if (!failure_.empty()) throw Error(failure_);
}

}  // namespace temper::gpu::metal
