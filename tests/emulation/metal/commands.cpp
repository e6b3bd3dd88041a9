// MTLCommandQueue, MTLCommandBuffer and MTLComputeCommandEncoder. Work runs as late as Metal allows: when a
// committed command buffer is waited for. A host that touches a buffer sooner therefore gets wrong numbers.

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <utility>

#include "base/files.h"
#include "emulation/core/launch.h"
#include "emulation/metal/objects.h"

namespace temper::emulator::objc {
namespace {

// MTLCommandBufferStatus and MTLCommandBufferError.
enum Status : UInteger { kNotEnqueued = 0, kCommitted = 2, kCompleted = 4, kFailed = 5 };
enum Code : UInteger { kInternal = 1, kPageFault = 3, kOutOfMemory = 8 };

constexpr UInteger kMaxBytesSet = 4096;
constexpr int kMaxUnfinished = 64;
constexpr size_t kMaxResidencySets = 32;

struct Size {
  UInteger width, height, depth;
};

struct Binding {
  std::shared_ptr<void> owner;
  unsigned char* address = nullptr;
  UInteger bytes = 0;
};

struct Dispatch {
  std::shared_ptr<Pipeline> pipeline;
  std::array<Binding, kBufferSlots> bindings;
  LaunchShape shape;
};

struct Failure {
  UInteger code;
  std::string text;
};

std::optional<Failure> injected_failure(int number) {
  const auto wanted = environment("TEMPER_EMULATED_FAILURE");
  if (!wanted) return std::nullopt;
  const std::map<std::string, Failure> failures{
      {"watchdog",
       {kInternal,
        "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)"}},
      {"memory",
       {kOutOfMemory, "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"}},
      {"fault",
       {kPageFault, "Caused GPU Address Fault Error (0000000b:kIOGPUCommandBufferCallbackErrorPageFault)"}}};
  const std::string kind = wanted->substr(0, wanted->find(':'));
  require(failures.contains(kind) && kind != *wanted,
          "TEMPER_EMULATED_FAILURE: wanted watchdog:N, memory:N or fault:N, got {}", *wanted);
  if (*wanted != fmt::format("{}:{}", kind, number)) return std::nullopt;
  return failures.at(kind);
}

struct CommandBuffer;

struct Queue : Object {
  CommandBuffer* command_buffer();

  void add_set(ResidencySet* set) {
    require(sets.size() < kMaxResidencySets, "a queue takes {} residency sets", kMaxResidencySets);
    require(sets.insert(hold(set)).second, "a residency set is added to a queue twice");
    ++set->queues;
  }

  void remove_set(ResidencySet* set) {
    require(sets.erase(hold(set)) == 1, "a residency set is removed from a queue that lacks it");
    --set->queues;
  }

  std::set<std::shared_ptr<ResidencySet>> sets;
  std::deque<std::shared_ptr<CommandBuffer>> committed;
  int unfinished = 0;  // committed or not
  int run = 0;
};

struct CommandBuffer : Object {
  explicit CommandBuffer(Queue* from) : queue(hold(from)) { ++queue->unfinished; }
  ~CommandBuffer() override { queue->unfinished -= state == kNotEnqueued; }

  Object* compute_encoder();

  void commit() {
    require(state == kNotEnqueued, "a command buffer is committed twice");
    require(!encoding, "a command buffer is committed before its encoder's endEncoding");
    for (const auto& set : queue->sets)
      require(set->staged == set->committed, "work is committed before a change to its residency set is");
    state = kCommitted;
    queue->committed.push_back(hold(this));
    statistics().most_unfinished = std::max(statistics().most_unfinished, queue->committed.size());
  }

  void wait() {
    require(state != kNotEnqueued,
            "waitUntilCompleted never returns for a command buffer that is not committed");
    while (state == kCommitted) {
      queue->committed.front()->run();
      queue->committed.pop_front();
    }
  }

  UInteger status() {
    if (state >= kCompleted && !std::exchange(status_read, true)) --statistics().unread_statuses;
    return state;
  }

  NSError* error() { return failure ? autoreleased(new NSError(failure->code, failure->text)) : nullptr; }

  // As on a Mac, a failure does not stop the command buffers that follow.
  void run() {
    failure = injected_failure(++queue->run);
    UInteger groups = 0;
    for (const Dispatch& dispatch : dispatches) {
      groups += UInteger{dispatch.shape.grid[0]} * dispatch.shape.grid[1] * dispatch.shape.grid[2];
      if (failure) continue;
      std::array<void*, kBufferSlots> slots{};
      for (int i = 0; i < kBufferSlots; ++i) slots[i] = dispatch.bindings[i].address;
      if (const auto fault =
              launch(dispatch.pipeline->program->signature.entry, dispatch.shape, slots.data()))
        failure = {kPageFault, fault->line};
    }
    Statistics& counted = statistics();
    ++counted.command_buffers;
    ++counted.unread_statuses;
    counted.most_dispatches = std::max(counted.most_dispatches, static_cast<int>(dispatches.size()));
    counted.most_groups = std::max(counted.most_groups, groups);
    dispatches.clear();
    --queue->unfinished;
    state = failure ? kFailed : kCompleted;
  }

  std::shared_ptr<Queue> queue;
  std::vector<Dispatch> dispatches;
  Status state = kNotEnqueued;
  std::optional<Failure> failure;
  bool encoding = false;
  bool status_read = false;
};

struct Encoder : Object {
  explicit Encoder(CommandBuffer* of) : commands(hold(of)) {}
  ~Encoder() override { require(!commands, "an encoder is released without endEncoding"); }

  void set_pipeline(Pipeline* pipeline) { state().pipeline = hold(pipeline); }

  void set_bytes(const void* bytes, UInteger length, UInteger index) {
    require(length > 0 && length <= kMaxBytesSet, "setBytes takes 1 to {} bytes, and is given {}",
            kMaxBytesSet, length);
    auto copy = std::make_shared<std::vector<unsigned char>>(length);
    std::memcpy(copy->data(), bytes, length);
    slot(index) = {copy, copy->data(), length};
  }

  void set_buffer(Buffer* buffer, UInteger offset, UInteger index) {
    const UInteger length = buffer->bytes.size();
    require(offset < length, "offset {} is beyond a buffer of {} bytes", offset, length);
    require(offset % 4 == 0, "offset {} is not a multiple of 4", offset);
    slot(index) = {hold(buffer), buffer->bytes.data() + offset, length - offset};
  }

  void dispatch(Size groups, Size threads) {
    require(state().pipeline != nullptr, "a dispatch has no pipeline");
    const Signature& signature = next.pipeline->program->signature;
    require(threads.height == 1 && threads.depth == 1, "only groups of one dimension have a model");
    require(threads.width > 0 && threads.width <= next.pipeline->max_threads(),
            "{} is given {} threads in a group, and allows {}", signature.entry.name, threads.width,
            next.pipeline->max_threads());
    for (const UInteger count : {groups.width, groups.height, groups.depth})
      require(count > 0 && count <= UINT32_MAX, "{} is given a grid with a side of {}", signature.entry.name,
              count);
    for (int i = 0; i < kBufferSlots; ++i) check_binding(signature, i);
    next.shape = {{static_cast<unsigned>(groups.width), static_cast<unsigned>(groups.height),
                   static_cast<unsigned>(groups.depth)},
                  static_cast<unsigned>(threads.width),
                  32,
                  signature.group_bytes};
    commands->dispatches.push_back(next);
  }

  void end_encoding() {
    state() = {};
    commands->encoding = false;
    commands.reset();
  }

  void check_binding(const Signature& signature, int index) const {
    const Slot& wanted = signature.slots[index];
    const Binding& bound = next.bindings[index];
    if (wanted.bytes == 0) return;
    require(bound.bytes >= wanted.bytes, "{} needs {} bytes at index {}, and {} are bound",
            signature.entry.name, wanted.bytes, index, bound.bytes);
    require(reinterpret_cast<uintptr_t>(bound.address) % wanted.alignment == 0,
            "{} needs an offset that is a multiple of {} at index {}", signature.entry.name, wanted.alignment,
            index);
  }

  Dispatch& state() {
    require(commands != nullptr, "an encoder is used after endEncoding");
    return next;
  }

  Binding& slot(UInteger index) {
    require(index < kBufferSlots, "index {} is beyond the {} buffer slots", index, kBufferSlots);
    return state().bindings[index];
  }

  std::shared_ptr<CommandBuffer> commands;  // until endEncoding
  Dispatch next;
};

CommandBuffer* Queue::command_buffer() {
  require(unfinished < kMaxUnfinished, "commandBuffer blocks, with {} unfinished", unfinished);
  return autoreleased(new CommandBuffer(this));
}

Object* CommandBuffer::compute_encoder() {
  require(state == kNotEnqueued, "a command buffer gets an encoder after its commit");
  require(!std::exchange(encoding, true), "a command buffer gets a second encoder before endEncoding");
  return autoreleased(new Encoder(this));
}

[[maybe_unused]] const bool kDefinesCommands =
    define({"MTLCommandQueue",
            typeid(Queue),
            {{"commandBuffer", &Queue::command_buffer},
             {"addResidencySet:", &Queue::add_set},
             {"removeResidencySet:", &Queue::remove_set}}}) &&
    define({"MTLCommandBuffer",
            typeid(CommandBuffer),
            {{"computeCommandEncoder", &CommandBuffer::compute_encoder},
             {"commit", &CommandBuffer::commit},
             {"waitUntilCompleted", &CommandBuffer::wait},
             {"status", &CommandBuffer::status},
             {"error", &CommandBuffer::error}}}) &&
    define({"MTLComputeCommandEncoder",
            typeid(Encoder),
            {{"setComputePipelineState:", &Encoder::set_pipeline},
             {"setBytes:length:atIndex:", &Encoder::set_bytes},
             {"setBuffer:offset:atIndex:", &Encoder::set_buffer},
             {"dispatchThreadgroups:threadsPerThreadgroup:", &Encoder::dispatch},
             {"endEncoding", &Encoder::end_encoding}}});

}  // namespace

Object* new_command_queue() { return new Queue; }

}  // namespace temper::emulator::objc
