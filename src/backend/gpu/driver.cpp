#include "backend/gpu/driver.h"

#include <algorithm>

#include "base/error.h"
#include "base/integers.h"
#include "base/stopwatch.h"

namespace temper::gpu {

void Driver::load(BufferView to, int64_t bytes, const Fill& fill) {
  constexpr int64_t kPartBytes = 16 * kMiB;
  std::vector<char> part;
  for (int64_t first = 0; first < bytes; first += kPartBytes) {
    part.resize(std::min(kPartBytes, bytes - first));
    fill(first, part);
    write({to.buffer, to.offset + first}, part.data(), std::ssize(part));
  }
}

void Driver::start_transfer(Direction direction, BufferView device, void* host, int64_t bytes) {
  if (direction == Direction::kToDevice) return write(device, host, bytes);
  read(device, host, bytes);
}

Timing Driver::time(const std::function<void()>& work) {
  wait();
  const Stopwatch stopwatch;
  work();
  wait();
  return [seconds = stopwatch.seconds()] { return seconds; };
}

std::function<void()> Driver::record(const std::function<void()>& /*work*/) {
  fail("{} cannot record launches", info().id);
}

}  // namespace temper::gpu
