#include "backend/gpu/metal/pipelines.h"

#include <algorithm>
#include <atomic>

#include "backend/gpu/metal/api.h"
#include "base/error.h"
#include "system/parallel_for.h"

namespace temper::gpu::metal {
namespace {

// Fast math is on by default, and assumes that there are no infinities. macOS 15 renamed its switch.
Owned compile_options() {
  Owned options(NSObject::kInit(NSObject::kAlloc(class_named("MTLCompileOptions"))));
  MTLCompileOptions::kSetLanguageVersion(options.get(), kLanguageVersion3_1);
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
      MTLDevice::kNewLibrary(device, to_ns_string(text.source), compile_options().get(), &error));
  if (!library) fail("Metal's compiler says: {}", describe_error(error));
  const Owned function(MTLLibrary::kNewFunction(library.get(), to_ns_string(text.entry)));
  if (!function) fail("Metal finds no entry point {} in it", text.entry);
  error = nullptr;
  Owned pipeline(MTLDevice::kNewPipeline(device, function.get(), &error));
  if (!pipeline) fail("Metal's compiler for this GPU failed or crashed: {}", describe_error(error));
  check_limits(pipeline.get(), chip, text);
  return pipeline;
}

}  // namespace

std::vector<BuiltKernel> build_pipelines(Id device, const Chip& chip, std::span<const KernelText> texts) {
  std::vector<BuiltKernel> built(texts.size());
  std::atomic<size_t> next = 0;
  const int64_t workers = std::min<int64_t>(std::ssize(texts), usable_cores());
  parallel_for(workers, workers, [&](int64_t) {
    for (size_t i = next++; i < texts.size(); i = next++) {
      try {
        built[i].handle = build_pipeline(device, chip, texts[i]);
      } catch (const Error& error) {
        built[i].diagnostics = error.what();
      }
    }
  });
  return built;
}

}  // namespace temper::gpu::metal
