#include "emulation/core/worker.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "base/integers.h"

namespace temper::emulator {
namespace {

using boost::context::detail::transfer_t;

constexpr size_t kStackBytes = 256 * kKiB;
constexpr int kNan = 0xff;  // in every byte, a NaN of any width

// Leaves the running context in `saved`.
[[gnu::always_inline]] inline void switch_to(Context next, Context* saved) {
  const transfer_t from = boost::context::detail::jump_fcontext(next, static_cast<void*>(saved));
  *static_cast<Context*>(from.data) = from.fctx;
}

struct Frame {
  const Frame* caller;
  uint64_t return_address;
};

uint64_t place_of(const void* innermost, const Fiber& fiber) {
  uint64_t place = 0;
  for (const auto* frame = static_cast<const Frame*>(innermost); frame != fiber.first_frame;
       frame = frame->caller)
    place = std::rotl(place, 17) * 0x9e3779b97f4a7c15U + frame->return_address;
  return place;
}

std::string describe_divergence(Stop own, Stop other, unsigned other_thread) {
  constexpr std::array kNames{"a wave operation", "a barrier", "the kernel's end"};
  const auto name = [&](Stop stop) { return kNames.at(static_cast<size_t>(stop.kind)); };
  if (own.kind == other.kind)
    return fmt::format("is at {}, but thread {} is at a different one", name(own), other_thread);
  return fmt::format("is at {}, but thread {} is at {}", name(own), other_thread, name(other));
}

struct Shuffled {
  unsigned value;
  int source;
  unsigned result;
};

void shuffle_model(void* const* deposits, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) {
    auto& own = *static_cast<Shuffled*>(deposits[lane]);
    if (own.source < 0 || own.source >= lanes)
      fault("is in a shuffle where lane %d reads lane %d of %d", lane, own.source, lanes);
    own.result = static_cast<Shuffled*>(deposits[own.source])->value;
  }
}

}  // namespace

Worker::Worker() : group_memory_(kMaxGroupBytes), signal_stack_(kStackBytes) {}

std::optional<Fault> Worker::run_group(const Job& job, std::array<unsigned, 3> group, uint64_t order) {
  job_ = &job;
  fault_.reset();
  prepare_fibers(group);
  current_ = this;
  run_waves(order);
  current_ = nullptr;
  return fault_;
}

void Worker::prepare_fibers(std::array<unsigned, 3> group) {
  const LaunchShape& shape = job_->shape;
  while (stacks_.size() < shape.threads) {
    stacks_.push_back(std::make_unique<GuardedBytes>(kStackBytes));
    fibers_.emplace_back();
  }
  const size_t group_bytes = round_up(shape.group_bytes, 16);
  unsigned char* memory = group_memory_.data() + group_memory_.size() - group_bytes;
  std::memset(memory, kNan, group_bytes);
  for (unsigned index = 0; index < shape.threads; ++index) {
    Fiber& fiber = fibers_[index];
    fiber.position = {index,
                      index % shape.wave,
                      index / shape.wave,
                      shape.threads,
                      shape.wave,
                      {group[0], group[1], group[2]},
                      {shape.grid[0], shape.grid[1], shape.grid[2]},
                      memory,
                      shape.group_bytes};
    fiber.copies.clear();
    fiber.closed_batches = 0;
    // Stacks that all ended on a page would compete for the same few sets of the cache.
    const size_t size = kStackBytes - index % 64 * 320;
    fiber.context = boost::context::detail::make_fcontext(stacks_[index]->data() + size, size, start_fiber);
  }
}

// Every wave goes to its next barrier, then every wave to the one after, and so on.
void Worker::run_waves(uint64_t order) {
  const unsigned lanes = job_->shape.wave;
  const unsigned waves = job_->shape.threads / lanes;
  const bool backwards = order % 2 != 0;
  for (Stop common{}; common.kind != Stop::Kind::kEnd;) {
    unsigned leader = 0;
    for (unsigned turn = 0; turn < waves; ++turn) {
      const unsigned wave = ((backwards ? waves - 1 - turn : turn) + order / 2) % waves;
      first_ = &fibers_[wave * lanes];
      last_ = first_ + lanes - 1;
      if (backwards) std::swap(first_, last_);
      fiber_ = first_;
      switch_to(fiber_->context, &scheduler_);
      if (fault_) return;
      if (turn == 0) {
        common = first_stop_;
        leader = first_->position.index;
      } else if (first_stop_ != common) {
        return record_fault(Fault::Kind::kOther, describe_divergence(first_stop_, common, leader).c_str());
      }
    }
  }
}

void Worker::start_fiber(transfer_t from) {
  *static_cast<Context*>(from.data) = from.fctx;
  Worker& worker = *current_;
  worker.fiber_->first_frame = __builtin_frame_address(0);
  worker.job_->entry.call(worker.job_->arguments);
  worker.stop_at({Stop::Kind::kEnd, 0}, nullptr, nullptr);
}

// Hands over to the next lane. The last one runs a collective's model, or else returns to run_waves.
[[gnu::always_inline]] inline void Worker::stop_at(Stop stop, Model model, void* deposit) {
  Fiber* const self = fiber_;
  if (self == first_) {
    first_stop_ = stop;
  } else if (stop != first_stop_) [[unlikely]] {
    record_fault(Fault::Kind::kOther, describe_divergence(stop, first_stop_, first_->position.index).c_str());
    switch_to(scheduler_, &self->context);
  }
  deposits_[self->position.lane] = deposit;
  Context next = scheduler_;
  if (self != last_) {
    fiber_ += first_ < last_ ? 1 : -1;
    next = fiber_->context;
  } else if (model != nullptr) {
    model(deposits_.data(), static_cast<int>(self->position.wave_lanes));
    fiber_ = first_;
    next = fiber_->context;
  }
  switch_to(next, &self->context);
}

void Worker::record_fault(Fault::Kind kind, const char* what) {
  const Position& at = fiber_->position;
  fault_ = {kind, fmt::format("{}: thread {} of group ({}, {}, {}) {}", job_->entry.name, at.index,
                              at.group[0], at.group[1], at.group[2], what)};
}

void Worker::abandon(Fault::Kind kind, const char* what) {
  record_fault(kind, what);
  switch_to(scheduler_, &fiber_->context);
  __builtin_unreachable();
}

const Position& position() { return Worker::current()->fiber().position; }

void group_barrier() {
  Worker& worker = *Worker::current();
  worker.stop_at({Stop::Kind::kBarrier, place_of(__builtin_frame_address(0), worker.fiber())}, nullptr,
                 nullptr);
}

void collective(Model model, void* deposit) {
  Worker& worker = *Worker::current();
  worker.stop_at({Stop::Kind::kCollective, place_of(__builtin_frame_address(0), worker.fiber())}, model,
                 deposit);
}

unsigned shuffle(unsigned value, int source) {
  Shuffled deposit{value, source, 0};
  collective(shuffle_model, &deposit);
  return deposit.result;
}

void start_copy(void* to, const void* from, unsigned bytes, unsigned size) {
  check_group_access(to, size, size);
  if (bytes > size) fault("copies %u bytes into %u", bytes, size);
  if (reinterpret_cast<uintptr_t>(from) % size != 0)
    Worker::current()->abandon(Fault::Kind::kMisaligned, "copies from a misaligned address");
  std::memset(to, kNan, size);
  Fiber& fiber = Worker::current()->fiber();
  fiber.copies.push_back({to, from, bytes, size, fiber.closed_batches});
}

void close_batch() { ++Worker::current()->fiber().closed_batches; }

void wait_for_batches(unsigned left_pending) {
  Fiber& fiber = Worker::current()->fiber();
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->batch + left_pending < fiber.closed_batches; ++copy) {
    std::memset(copy->to, 0, copy->size);
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

void fault(const char* format, ...) {
  std::array<char, 256> what{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(what.data(), what.size(), format, arguments);
  va_end(arguments);
  Worker::current()->abandon(Fault::Kind::kOther, what.data());
}

void check_group_access(const void* address, unsigned long bytes, unsigned alignment) {
  Worker& worker = *Worker::current();
  const Position& at = worker.fiber().position;
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(at.group_memory);
  if (offset > at.group_bytes || bytes > at.group_bytes - offset)
    worker.abandon(Fault::Kind::kAddress, "goes outside group memory");
  if ((offset & (alignment - 1)) != 0)
    worker.abandon(Fault::Kind::kMisaligned, "makes a misaligned access to group memory");
}

}  // namespace temper::emulator
