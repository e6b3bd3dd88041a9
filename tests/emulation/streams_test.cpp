#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/hip/hip.h"
#include "backend/gpu/module/module_driver.h"
#include "emulation/core/module_device.h"
#include "support/support.h"
#include "system/shared_library.h"

// Faults of order, which the stand-ins for CUDA and HIP must show. It runs under `emulate`.
namespace temper::gpu {
namespace {

using ::testing::Each;
using ::testing::ExitedWithCode;
using ::testing::IsNan;

bool is_cuda() { return environment("TEMPER_DEVICE") == "cuda"; }

template <class... Args>
int call(const char* cuda_name, const char* hip_name, Args... args) {
  const auto library = SharedLibrary::open(is_cuda() ? "libcuda.so.1" : "libamdhip64.so.7");
  int (*function)(Args...) = (*library)[is_cuda() ? cuda_name : hip_name];
  return function(args...);
}

// `total` holds zeros, and the others ones.
struct Rig {
  std::shared_ptr<Gpu> device = share(is_cuda() ? cuda::open(0) : hip::open(0));
  GpuBackend gpu{device, {}};
  Tensor step = gpu.allocate(DType::kF32, 1, 64);
  Tensor total = gpu.allocate(DType::kF32, 1, 64);
  Tensor offloaded = gpu.allocate_on_host(DType::kF32, 1, 64);

  Rig() {
    gpu.prepare([&] { add(); });
    for (const Tensor& tensor : {step, offloaded}) gpu.write(tensor, std::vector<float>(64, 1));
    gpu.wait();
  }

  void add() { gpu.run(ops::Copy{step, total, /*accumulate=*/true}); }

  // On a stream that waits for nothing.
  void offload_total_too_early() {
    void* stream = nullptr;
    call("cuStreamCreate", "hipStreamCreateWithFlags", &stream, 1U);
    call("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", offloaded.buffer.get(), total.buffer.get(),
         size_t{256}, stream);
    gpu.wait();
    call("cuStreamDestroy_v2", "hipStreamDestroy", stream);
  }
};

void expect_violation(const std::function<void(Rig&)>& action, const char* line) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    {
      Rig rig;
      action(rig);
    }
    std::exit(0);
  };
  EXPECT_EXIT(run(), ExitedWithCode(emulator::kViolationStatus), line);
}

TEST(Streams, AnOpThatDoesNotWaitForATransferReadsNan) {
  Rig rig;
  rig.gpu.start_transfer(rig.offloaded, rig.step);
  rig.add();
  rig.gpu.finish_transfers();
  EXPECT_THAT(rig.gpu.read_floats(rig.total), Each(IsNan()));
  EXPECT_THAT(rig.gpu.read_floats(rig.step), Each(1));
}

TEST(Streams, AHostThatDoesNotWaitForATransferReadsNan) {
  Rig rig;
  rig.gpu.start_transfer(rig.total, rig.offloaded);
  rig.gpu.finish_transfers();
  EXPECT_THAT(*static_cast<const float*>(rig.offloaded.buffer.get()), IsNan());
  EXPECT_THAT(rig.gpu.read_floats(rig.offloaded), Each(0));
}

TEST(Streams, WritingEitherSideOfATransferIsReported) {
  expect_violation(
      [](Rig& rig) {
        rig.gpu.start_transfer(rig.total, rig.offloaded);
        rig.add();
        rig.gpu.finish_transfers();
        rig.gpu.read_floats(rig.offloaded);  // waits for the copy alone
      },
      "source was written");
  expect_violation(
      [](Rig& rig) {
        rig.gpu.start_transfer(rig.offloaded, rig.step);
        rig.gpu.write(rig.step, std::vector<float>(64, 2));
        rig.gpu.finish_transfers();
      },
      "destination was written");
}

TEST(Streams, ATransferThatDoesNotWaitForAKernelIsReported) {
  expect_violation(
      [](Rig& rig) {
        rig.add();
        rig.offload_total_too_early();
      },
      "source was written");
}

TEST(Streams, ReleasingMemoryBeforeTheWorkIsDoneIsReported) {
  expect_violation(
      [](Rig& rig) {
        void* address = nullptr;
        call("cuMemAlloc_v2", "hipMalloc", &address, size_t{16});
        rig.add();
        call("cuMemFree_v2", "hipFree", address);
      },
      "released while work was under way");
}

// Nothing runs until something waits for it, so the device's memory shows whether the host has.
TEST(Streams, WritesAndTransfersDoNotMakeTheHostWait) {
  Rig rig;
  rig.add();
  for (int i = 0; i < 100; ++i) rig.gpu.write(rig.step, std::vector<float>(64, 2));
  rig.gpu.start_transfer(rig.offloaded, rig.step);
  rig.gpu.finish_transfers();
  const auto* total = static_cast<const float*>(rig.total.buffer.get());
  EXPECT_EQ(*total, 0);
  rig.gpu.wait();
  EXPECT_EQ(*total, 1);
}

// As a vendor's library might, behind the driver's back.
TEST(Graphs, ACaptureThatIsSpoiledLeavesTheStreamUsable) {
  if (!is_cuda()) GTEST_SKIP() << "only CUDA replays";
  Rig rig;
  void* stream = dynamic_cast<ModuleDriver&>(*rig.device->driver).stream();
  const std::vector<std::function<int()>> spoilers{
      [&] { return call("cuStreamSynchronize", "", stream); }, [&] { return call("cuCtxSynchronize", ""); },
      [&] {
        return call("cuMemcpyDtoHAsync_v2", "", rig.offloaded.buffer.get(), rig.step.buffer.get(), size_t{4},
                    stream);
      }};
  testing::internal::CaptureStderr();
  for (const auto& spoil : spoilers) {
    std::vector<int> results;
    for (int i = 0; i < 3; ++i) rig.gpu.replay("key", [&] { rig.add(), results.push_back(spoil()); });
    EXPECT_THAT(results, ElementsAre(0, emulator::kCaptureUnsupported, 0, 0));
    rig.gpu.forget_replays();
  }
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("cannot replay its work"));
  EXPECT_THAT(rig.gpu.read_floats(rig.total), Each(9));
}

TEST(Graphs, ARecordThatOutlivesItsMemoryFaults) {
  if (!is_cuda()) GTEST_SKIP() << "only CUDA replays";
  Rig rig;
  for (int i = 0; i < 2; ++i) rig.gpu.replay("key", [&] { rig.add(); });
  rig.step = {};
  rig.gpu.replay("key", [] {});
  EXPECT_THAT(error_of([&] { rig.gpu.wait(); }), HasSubstr("illegal memory access"));
}

}  // namespace
}  // namespace temper::gpu
