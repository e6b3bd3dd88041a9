#include <algorithm>
#include <atomic>
#include <cstring>

#include "backend/gpu/metal/api.h"
#include "backend/gpu/metal/commands.h"
#include "backend/gpu/metal/metal.h"
#include "backend/gpu/metal/residency.h"
#include "base/error.h"
#include "base/log.h"
#include "system/machine.h"
#include "system/parallel_for.h"

namespace temper::gpu::metal {
namespace {

constexpr int kOldestMacos = 14;  // the first with version 3.1 of the shading language

std::string macos_version() { return from_ns_string(NSProcessInfo::kVersionString(process_info())); }
std::string name_of(Id device) { return from_ns_string(MTLDevice::kName(device)); }

// Metal gives no core count. Where IOKit does not either, as in some sandboxes, the tier's usual count will
// do.
int cores_of(const std::string& name) {
  if (const auto count = gpu_core_count(); count > 0) return static_cast<int>(*count);
  if (name.ends_with(" Ultra")) return 64;
  if (name.ends_with(" Max")) return 32;
  return name.ends_with(" Pro") ? 16 : 8;
}

struct Device {
  Owned handle;
  DeviceInfo info;
  Chip chip;
};

Device describe_device(Id handle) {
  const std::string name = name_of(handle);
  return {retained(handle),
          {"metal", name, MTLDevice::kWorkingSetSize(handle), true},
          {.target = "apple",
           .family = Family::kApple,
           .wave = 32,
           .group_memory = MTLDevice::kMaxGroupMemory(handle),
           .compute_units = cores_of(name),
           .matrix_unit = MTLDevice::kSupportsFamily(handle, kGPUFamilyApple7),
           // Cooperative tensors became factors in macOS 26.2.
           .tensor_tiles = MTLDevice::kSupportsFamily(handle, kGPUFamilyApple10) &&
                           is_macos_at_least(26, 2) && environment("TEMPER_METAL_TENSORS") != "off"}};
}

// Sets `seen` if there is any GPU, usable or not.
Device find_device(bool* seen = nullptr) {
  const Pool pool;
  const std::vector<Owned> devices = all_devices();
  if (devices.empty()) fail("Metal sees no GPU: a sandbox or a virtual machine may be hiding it");
  if (seen != nullptr) *seen = true;
  for (const Owned& each : devices) {
    Id device = each.get();
    if (!MTLDevice::kSupportsFamily(device, kGPUFamilyApple5)) continue;
    if (!is_macos_at_least(kOldestMacos))
      fail("Metal needs macOS {} or later, and this is {}: update macOS", kOldestMacos, macos_version());
    return describe_device(device);
  }
  fail("Metal needs Apple silicon (M1 or later), and this Mac has {}: use --device cpu",
       name_of(devices.front().get()));
}

// Keeps the Mac from idle sleep for as long as the result lives. The display may still turn off.
std::shared_ptr<void> keep_awake() {
  const Pool pool;
  Id activity = NSProcessInfo::kBeginActivity(process_info(), kActivityUserInitiated,
                                              to_ns_string("Temper is using the GPU"));
  return {NSObject::kRetain(activity), [](Id ended) {
            const Pool ending;
            NSProcessInfo::kEndActivity(process_info(), ended);
            NSObject::kRelease(ended);
          }};
}

// Fast math is on by default, and assumes that there are no infinities. macOS 15 renamed its switch.
Owned compile_options(const KernelText& text) {
  Owned options(NSObject::kInit(NSObject::kAlloc(class_named("MTLCompileOptions"))));
  MTLCompileOptions::kSetLanguageVersion(options.get(),
                                         has_tensor_tiles(text) ? kLanguageVersion4_0 : kLanguageVersion3_1);
  if (is_macos_at_least(15)) {
    MTLCompileOptions::kSetMathMode(options.get(), kMathModeSafe);
    MTLCompileOptions::kSetMathFunctions(options.get(), kMathFloatingPointFunctionsPrecise);
  } else {
    MTLCompileOptions::kSetFastMath(options.get(), false);
  }
  return options;
}

// Metal itself checks these only under a debugger. Otherwise such a kernel does not run, and nothing says so.
void check_limits(Id pipeline, const Chip& chip, const KernelText& text) {
  const Integer threads = MTLComputePipelineState::kMaxThreads(pipeline);
  const Integer wave = MTLComputePipelineState::kWaveWidth(pipeline);
  const Integer memory = MTLComputePipelineState::kGroupMemory(pipeline);
  if (threads < text.threads)
    fail("it needs {} threads in a group, and Metal allows it {}", text.threads, threads);
  if (wave != chip.wave) fail("it needs waves of {} lanes, and Metal gives it {}", chip.wave, wave);
  if (memory > chip.group_memory)
    fail("it needs {} bytes of group memory, and the GPU has {}", memory, chip.group_memory);
}

Owned build_pipeline(Id device, const Chip& chip, const KernelText& text) {
  const Pool pool;
  Id error = nullptr;  // also set for mere warnings
  const Owned library(
      MTLDevice::kNewLibrary(device, to_ns_string(text.source), compile_options(text).get(), &error));
  if (!library) fail("Metal's compiler says: {}", describe_error(error));
  const Owned function(MTLLibrary::kNewFunction(library.get(), to_ns_string(text.entry)));
  if (!function) fail("Metal finds no entry point {} in it", text.entry);
  error = nullptr;
  Owned pipeline(MTLDevice::kNewPipeline(device, function.get(), &error));
  if (!pipeline) fail("Metal's compiler for this GPU failed or crashed: {}", describe_error(error));
  check_limits(pipeline.get(), chip, text);
  return pipeline;
}

class MetalDriver final : public Driver {
 public:
  MetalDriver()
      : device_(find_device()),
        commands_(handle(), device_.chip),
        residency_(handle(), commands_.queue(), device_.info.memory_bytes, cpu::usable_memory().available) {
    const Pool pool;
    if (NSObject::kRespondsTo(handle(), selector_named(MTLDevice::kMaximizeCompilation.selector)))
      MTLDevice::kMaximizeCompilation(handle(), true);
    max_buffer_bytes_ = MTLDevice::kMaxBufferLength(handle());
    const std::optional<std::string> problem =
        device_.chip.matrix_unit ? probe_tiles(*this, false) : "it has no simdgroup matrices";
    if (problem) {
      device_.chip.matrix_unit = false;
      warn("{} multiplies matrices with slower, plain arithmetic: {}", device_.info.name, *problem);
    }
    if (problem || (device_.chip.tensor_tiles && !passes_tensor_probe())) device_.chip.tensor_tiles = false;
    compiler_ = fmt::format("Metal Shading Language {}, macOS {}",
                            device_.chip.tensor_tiles ? "3.1 and 4.0" : "3.1", macos_version());
  }

  const DeviceInfo& info() const override { return device_.info; }
  const Chip& chip() const override { return device_.chip; }
  Prelude prelude() const override { return metal::prelude(device_.chip.tensor_tiles); }
  std::string compiler() const override { return compiler_; }
  int64_t max_buffer_bytes() const override { return max_buffer_bytes_; }

  int64_t available_bytes() const override {
    const Pool pool;
    return std::max<int64_t>(0, device_.info.memory_bytes - MTLDevice::kAllocatedSize(handle()));
  }

  // The working set takes no account of other programs.
  int64_t free_bytes() const override { return std::min(available_bytes(), cpu::usable_memory().available); }

  // Metal would give more than its recommended working set, and the Mac would then swap, or crash.
  std::shared_ptr<void> allocate(int64_t bytes) override {
    if (bytes > max_buffer_bytes_) {
      fail("a tensor of {} exceeds the largest buffer of {}, {}", format_bytes(bytes), info().name,
           format_bytes(max_buffer_bytes_));
    }
    if (bytes > available_bytes()) commands_.wait();  // unfinished work may hold buffers that were released
    const Pool pool;
    auto buffer = std::make_shared<Buffer>();
    if (bytes <= available_bytes())
      buffer->handle.reset(MTLDevice::kNewBuffer(handle(), bytes, kResourceStorageModeShared));  // zeroed
    if (!buffer->handle) {
      fail(ErrorCode::kOutOfMemory,
           "{} is out of memory: wanted {} more, {} is free of the {} that macOS gives the GPU", info().id,
           format_bytes(bytes), format_bytes(available_bytes()), format_bytes(info().memory_bytes));
    }
    buffer->contents = static_cast<char*>(MTLBuffer::kContents(buffer->handle.get()));
    buffer->residency = residency_.track(buffer->handle.get(), bytes);
    return buffer;
  }

  void keep_resident() override { residency_.wire(); }

  void write(BufferView to, const void* from, int64_t bytes) override {
    std::memcpy(settled(to), from, bytes);
  }
  void read(BufferView from, void* to, int64_t bytes) override { std::memcpy(to, settled(from), bytes); }
  void load(BufferView to, int64_t bytes, const Fill& fill) override {
    fill(0, {settled(to), static_cast<size_t>(bytes)});
  }

  // Apple's compiler has a process and a disk cache of its own, so we keep neither.
  std::vector<BuiltKernel> build(std::span<const KernelText> texts) override {
    std::vector<BuiltKernel> built(texts.size());
    std::atomic<size_t> next = 0;
    const int64_t workers = std::min<int64_t>(std::ssize(texts), usable_cores());
    parallel_for(workers, workers, [&](int64_t) {
      for (size_t i = next++; i < texts.size(); i = next++) {
        try {
          built[i].handle = build_one(texts[i]);
        } catch (const Error& error) {
          built[i].diagnostics = error.what();
        }
      }
    });
    return built;
  }

  void launch(void* kernel, const Launch& launch) override {
    commands_.launch(static_cast<Id>(kernel), launch);
  }
  void wait() override { commands_.wait(); }

 private:
  Id handle() const { return device_.handle.get(); }

  void warn_of_tensor_tiles(std::string_view which, std::string_view problem) {
    if (warned_of_tensor_tiles_.exchange(true)) return;
    warn("{} multiplies {} without its neural accelerators, which is slower: {}", device_.info.name, which,
         problem.substr(0, problem.find('\n')));
  }

  bool passes_tensor_probe() {
    const std::optional<std::string> problem = probe_tiles(*this, true);
    if (problem) warn_of_tensor_tiles("matrices", *problem);
    return !problem;
  }

  // Both kinds of tile serve any shape. So a kernel that Apple's compiler refuses with one has only the gain
  // to lose.
  Owned build_one(const KernelText& text) {
    try {
      return build_pipeline(handle(), device_.chip, text);
    } catch (const Error& error) {
      if (!text.uses_tiles || !has_tensor_tiles(text))
        throw;  // only an op's kernel has uses_tiles, not the probe
      Owned pipeline = build_pipeline(handle(), device_.chip, without_tensor_tiles(text));
      warn_of_tensor_tiles("some matrices", fmt::format("for {}, {}", text.entry, error.what()));
      return pipeline;
    }
  }

  // The view's address, once the GPU is done with its buffer.
  char* settled(BufferView view) {
    const auto& buffer = *static_cast<const Buffer*>(view.buffer);
    commands_.wait_for(buffer);
    return buffer.contents + view.offset;
  }

  Device device_;
  std::shared_ptr<void> awake_ = keep_awake();
  Commands commands_;
  Residency residency_;
  int64_t max_buffer_bytes_ = 0;
  std::string compiler_;
  std::atomic<bool> warned_of_tensor_tiles_ = false;
};

}  // namespace

Survey survey() {
  Survey found;
  try {
    found.devices.push_back(find_device(&found.hardware_seen).info);
  } catch (const Error& error) {
    found.problem = error.what();
  }
  return found;
}

std::unique_ptr<Driver> open(int index) {
  if (index != 0) fail("there is no Metal device {}: a Mac has one, named metal", index);
  return std::make_unique<MetalDriver>();
}

}  // namespace temper::gpu::metal
