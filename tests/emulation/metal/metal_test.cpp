#include "backend/gpu/metal/metal.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include "backend/check/op_table.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/metal/api.h"
#include "base/integers.h"
#include "emulation/core/report.h"
#include "emulation/metal/objects.h"
#include "support/open_gpu.h"
#include "support/support.h"

// The real Metal driver on the stand-in libraries, and those libraries' own rules. It runs under `emulate
// apple`.
namespace temper::gpu::metal {
namespace {

using emulator::objc::live_objects;
using emulator::objc::statistics;
using ::testing::Each;
using ::testing::ExitedWithCode;
using ::testing::Pair;
using ::testing::internal::CaptureStderr;
using ::testing::internal::GetCapturedStderr;

// A kernel for 64 threads over `data`, with `shared.bytes` of group memory. By default it appends the digit
// `p.digit` to the number of its group, so that a launch that is lost, repeated or out of turn shows.
KernelText kernel_with(std::string_view body = "if (t.lane == 0) data[t.x] = 10 * data[t.x] + p.digit;",
                       int64_t group_bytes = 16) {
  return {"planted",
          fmt::format(R"(#define WAVE 32
#define THREADS 64
#define UNPACK(...) __VA_ARGS__
{}
struct Params {{ unsigned digit; }};
struct Shared {{ char bytes[{}]; }};
struct Thread {{ unsigned lane, x; }};
FUNCTION Thread make_thread(unsigned index, unsigned x, unsigned, unsigned) {{ return {{index, x}}; }}
#line 1 "planted.h"
FUNCTION void body(Thread t, Params p, GROUP Shared& shared, DEVICE unsigned* data) {{ {} }}
ENTRY(planted, body, (BUFFER(1, unsigned)), (buffer1))
)",
                      prelude().language, group_bytes, body),
          64};
}

BuiltKernel build(Driver& driver, const KernelText& text) { return driver.build({&text, 1})[0]; }

// An open device with the default kernel.
struct Gpu {
  std::unique_ptr<Driver> driver = open(0);
  std::shared_ptr<void> kernel = build(*driver, kernel_with()).handle;
  std::shared_ptr<void> data = driver->allocate(4096);

  void launch(unsigned digit, int64_t groups = 1, int64_t operations = 1) const {
    const BufferView view{data.get(), 0};
    driver->launch(kernel.get(), {{groups}, 64, std::as_bytes(std::span(&digit, 1)), {&view, 1}, operations});
  }

  void write(unsigned value) const { driver->write({data.get(), 0}, &value, sizeof(value)); }

  std::vector<unsigned> read(size_t count = 1) const {
    std::vector<unsigned> values(count);
    driver->read({data.get(), 0}, values.data(), count * sizeof(unsigned));
    return values;
  }
};

class EmulatedMetal : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(environment("TEMPER_EMULATED_CHIP"), "apple") << "run this under `emulate apple --exec`";
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    statistics() = {};
  }

  void TearDown() override { EXPECT_EQ(live_objects(), 0U); }
};

std::optional<std::string> check_first_product(std::unique_ptr<Driver> driver) {
  const auto product =
      std::ranges::find_if(op_cases(), [](const OpCase& op) { return op.name.starts_with("matmul/"); });
  return check_case(*product, *open_gpu(std::move(driver)), *open_cpu());
}

TEST_F(EmulatedMetal, FindsAnM1OnMacos14AndLater) {
  const ScopedEnvironment memory("TEMPER_EMULATED_MEMORY", "1000000");
  for (const char* version : {"14", "26"}) {
    const ScopedEnvironment macos("TEMPER_EMULATED_MACOS", version);
    const Survey found = survey();
    ASSERT_EQ(found.devices.size(), 1U) << found.problem;
    EXPECT_EQ(found.devices[0].id, "metal");
    EXPECT_EQ(found.devices[0].memory_bytes, 1000000);
    const auto driver = open(0);
    EXPECT_TRUE(driver->chip().matrix_unit);
    EXPECT_THAT(driver->compiler(), HasSubstr(version));
  }
  EXPECT_THAT(error_of([] { open(1); }), HasSubstr("no Metal device 1"));
}

TEST_F(EmulatedMetal, SaysWhyAMacIsUnusable) {
  const auto expect_problem = [](const char* variable, const char* value, bool seen, const char* reason) {
    const ScopedEnvironment set(variable, value);
    const Survey found = survey();
    EXPECT_TRUE(found.devices.empty());
    EXPECT_EQ(found.hardware_seen, seen);
    EXPECT_THAT(found.problem, HasSubstr(reason));
    EXPECT_EQ(error_of([] { open(0); }), found.problem);
  };
  expect_problem("TEMPER_EMULATED_MACOS", "13", true, "macOS 14 or later, and this is Version 13");
  expect_problem("TEMPER_EMULATED_MAC", "intel", true, "(M1 or later), and this Mac has Intel");
  expect_problem("TEMPER_EMULATED_MAC", "headless", false, "sees no GPU");
}

TEST_F(EmulatedMetal, AsksIoKitForTheCoreCount) {
  const ScopedEnvironment mac("TEMPER_EMULATED_MAC", "sandboxed");
  const ScopedEnvironment cores("TEMPER_EMULATED_GPU_CORES", "40");
  EXPECT_EQ(open(0)->chip().compute_units, 40);
  const ScopedEnvironment none("TEMPER_EMULATED_NO_STATISTICS", "1");
  EXPECT_EQ(open(0)->chip().compute_units, 32);  // as most chips named Max have had
}

TEST_F(EmulatedMetal, TheProbeCatchesAnotherLaneLayout) {
  const ScopedEnvironment layout("TEMPER_EMULATED_LANE_LAYOUT", "rows");
  CaptureStderr();
  auto driver = open(0);
  EXPECT_THAT(GetCapturedStderr(), AllOf(HasSubstr("warning: "), HasSubstr("lane layout")));
  EXPECT_FALSE(driver->chip().matrix_unit);
  EXPECT_EQ(check_first_product(std::move(driver)), std::nullopt);
}

class EmulatedM5 : public EmulatedMetal {
 protected:
  // Which tiles the driver takes, and what it says.
  static std::pair<bool, std::string> tensor_tiles_and_warnings() {
    CaptureStderr();
    auto driver = open(0);
    const Chip chip = driver->chip();
    EXPECT_TRUE(chip.matrix_unit);
    EXPECT_EQ(check_first_product(std::move(driver)), std::nullopt);
    return {chip.tensor_tiles, GetCapturedStderr()};
  }

  ScopedEnvironment mac{"TEMPER_EMULATED_MAC", "m5"};
  ScopedEnvironment macos{"TEMPER_EMULATED_MACOS", "26.2"};
};

TEST_F(EmulatedM5, MultipliesOnItsNeuralAccelerators) {
  EXPECT_THAT(tensor_tiles_and_warnings(), Pair(true, ""));
}

TEST_F(EmulatedM5, OlderSystemsAndChipsDoWithout) {
  for (const auto& [name, value] : {std::pair{"TEMPER_EMULATED_MACOS", "26.1"},
                                    {"TEMPER_EMULATED_MAC", "m1"},
                                    {"TEMPER_METAL_TENSORS", "off"}}) {
    const ScopedEnvironment variable(name, value);
    EXPECT_THAT(tensor_tiles_and_warnings(), Pair(false, "")) << name;
  }
}

TEST_F(EmulatedM5, ARefusedProbeLeavesSimdgroupMatrices) {
  const ScopedEnvironment refused("TEMPER_EMULATED_REFUSED_TENSORS", "temper_probe_tiles");
  EXPECT_THAT(tensor_tiles_and_warnings(),
              Pair(false, HasSubstr("multiplies matrices without its neural accelerators")));
}

TEST_F(EmulatedM5, ARefusedKernelIsBuiltWithSimdgroupMatrices) {
  const ScopedEnvironment refused("TEMPER_EMULATED_REFUSED_TENSORS", "temper_matmul");
  EXPECT_THAT(tensor_tiles_and_warnings(), Pair(true, HasSubstr("for temper_matmul, Metal's compiler says")));
}

TEST_F(EmulatedM5, TheProbeCatchesAnotherLaneLayout) {
  const auto driver = open(0);
  emulator::use_apples_lane_layout(false);
  EXPECT_THAT(probe_tiles(*driver, true).value_or(""), HasSubstr("neural accelerators have a lane layout"));
}

TEST_F(EmulatedMetal, AVirtualMachineGetsPlainTiles) {
  const ScopedEnvironment mac("TEMPER_EMULATED_MAC", "virtual");
  CaptureStderr();
  auto driver = open(0);
  EXPECT_THAT(GetCapturedStderr(), HasSubstr("no simdgroup matrices"));
  EXPECT_EQ(check_first_product(std::move(driver)), std::nullopt);
}

TEST_F(EmulatedMetal, KeepsTheMacAwakeWhileOpen) {
  auto driver = open(0);
  EXPECT_EQ(statistics().sleep_assertions, 1);
  driver.reset();
  EXPECT_EQ(statistics().sleep_assertions, 0);
}

TEST_F(EmulatedMetal, EachKernelGetsItsOwnDiagnostics) {
  const auto driver = open(0);
  KernelText misnamed = kernel_with();
  misnamed.entry = "absent";
  const std::vector texts{kernel_with("expf(1);"), kernel_with("", 32 * kKiB), kernel_with("", 33 * kKiB),
                          misnamed};
  const std::vector<BuiltKernel> built = driver->build(texts);
  EXPECT_THAT(built[0].diagnostics, AllOf(HasSubstr("planted.h:1:"), HasSubstr("expf")));
  EXPECT_NE(built[1].handle, nullptr) << built[1].diagnostics;
  EXPECT_THAT(built[2].diagnostics, HasSubstr("33792"));
  EXPECT_THAT(built[3].diagnostics, HasSubstr("no entry point absent"));

  const ScopedEnvironment threads("TEMPER_EMULATED_MAX_THREADS", "32");
  const BuiltKernel crowded = build(*driver, kernel_with());
  EXPECT_EQ(crowded.handle, nullptr);
  EXPECT_THAT(crowded.diagnostics, HasSubstr("needs 64 threads in a group, and Metal allows it 32"));
}

TEST_F(EmulatedMetal, CopiesAreOrderedWithLaunches) {
  const Gpu gpu;
  gpu.launch(1);
  gpu.write(7);
  gpu.launch(2);
  gpu.launch(3);
  EXPECT_THAT(gpu.read(2), ElementsAre(723, 0));
}

TEST_F(EmulatedMetal, StaysWithinTheWorkingSet) {
  const ScopedEnvironment memory("TEMPER_EMULATED_MEMORY", std::to_string(kMiB));
  Gpu gpu;
  gpu.data = gpu.driver->allocate(600 * kKiB);
  EXPECT_EQ(gpu.driver->available_bytes(), 424 * kKiB);
  EXPECT_THAT(error_of([&] { gpu.driver->allocate(600 * kKiB); }), HasSubstr("metal is out of memory"));
  gpu.launch(1);
  gpu.data.reset();  // while unfinished work has it
  gpu.kernel.reset();
  EXPECT_NE(gpu.driver->allocate(600 * kKiB), nullptr);
}

TEST_F(EmulatedMetal, AWorkspaceSpansSeveralOfTheLargestBuffers) {
  const ScopedEnvironment largest("TEMPER_EMULATED_MAX_BUFFER", "8192");
  const auto backend = open_gpu(open(0));
  std::vector<float> values(2048);
  std::iota(values.begin(), values.end(), 0.0F);
  std::vector<float> copied;
  const auto copy = [&] {
    const Tensor from = backend->scratch(DType::kF32, 1, 2048);
    const Tensor to = backend->scratch(DType::kF32, 1, 2048);
    backend->write(from, values);
    backend->run(ops::Copy{from, to});
    copied = backend->read_floats(to);
  };
  backend->prepare(copy);
  copy();
  EXPECT_EQ(copied, values);
  EXPECT_THAT(error_of([&] { backend->allocate(DType::kF32, 2, 2048); }), HasSubstr("largest buffer"));
}

TEST_F(EmulatedMetal, ClosesWithWorkUnfinished) {
  const Gpu gpu;
  for (int i = 0; i < 100; ++i) gpu.launch(0);
  EXPECT_GT(live_objects(), 0U);  // and TearDown finds none
}

TEST_F(EmulatedMetal, HandlesAndBytesStayFlatOver2000Rounds) {
  Gpu gpu;
  const size_t objects = live_objects();
  const int64_t available = gpu.driver->available_bytes();
  for (unsigned round = 0; round < 2000; ++round) {
    gpu.data = gpu.driver->allocate(4096);
    gpu.write(round);
    for (unsigned i = 0; i <= round % 3; ++i) gpu.launch(0, 1 + round % 5);
    ASSERT_EQ(gpu.read()[0], round * (round % 3 == 0 ? 10 : round % 3 == 1 ? 100 : 1000));
    ASSERT_EQ(live_objects(), objects) << "round " << round;
    ASSERT_EQ(gpu.driver->available_bytes(), available) << "round " << round;
  }
}

TEST_F(EmulatedMetal, ManyLaunchesMakeShortCommandBuffersWhoseStatusesAreAllRead) {
  const Gpu gpu;
  unsigned wanted = 0;
  for (unsigned i = 0; i < 2000; ++i) {
    gpu.launch(i % 7);
    wanted = 10 * wanted + i % 7;
  }
  EXPECT_THAT(gpu.read(), ElementsAre(wanted));
  EXPECT_LE(statistics().most_dispatches, 64);
  EXPECT_LE(statistics().most_unfinished, 8U);
  EXPECT_EQ(statistics().unread_statuses, 0);
}

TEST_F(EmulatedMetal, AnIdleGpuGetsItsFirstEightLaunchesAtOnce) {
  const Gpu gpu;
  for (const auto& [launches, buffers] : {std::pair{8, 1}, {9, 2}, {8 + 64, 2}, {8 + 65, 3}}) {
    statistics() = {};
    for (int i = 0; i < launches; ++i) gpu.launch(0);
    EXPECT_GE(statistics().most_unfinished, 1U) << launches;  // committed before any wait
    gpu.read();
    EXPECT_EQ(statistics().command_buffers, buffers) << launches;
  }
}

TEST_F(EmulatedMetal, LaunchesLookNoSelectorUpAgain) {
  const Gpu gpu;
  gpu.launch(1);
  gpu.read();
  const size_t lookups = emulator::objc::selector_lookups();
  gpu.launch(2);
  EXPECT_THAT(gpu.read(), ElementsAre(12));
  EXPECT_EQ(emulator::objc::selector_lookups(), lookups);
}

TEST_F(EmulatedMetal, LoadersFillTheBufferItselfOnceTheGpuIsDoneWithIt) {
  const Gpu gpu;
  gpu.launch(5, 3);
  gpu.driver->load({gpu.data.get(), 4}, 4, [](int64_t first, std::span<char> part) {
    EXPECT_EQ(first, 0);
    ASSERT_EQ(part.size(), 4U);
    part[0] += 2;  // to what the kernel has left there
  });
  EXPECT_THAT(gpu.read(4), ElementsAre(5, 7, 5, 0));
}

// An M1 takes about a fifth of a millisecond for each of these groups.
TEST_F(EmulatedMetal, ALongLaunchIsSpreadOverCommandBuffers) {
  const Gpu gpu;
  constexpr int64_t kPerGroup = 200'000'000;
  gpu.launch(1, 501, 501 * kPerGroup);
  for (unsigned digit = 2; digit < 6; ++digit) gpu.launch(digit, 50, 50 * kPerGroup);
  const std::vector<unsigned> values = gpu.read(502);
  EXPECT_THAT(std::vector(values.begin(), values.begin() + 50), Each(12345));
  EXPECT_THAT(std::vector(values.begin() + 50, values.end() - 1), Each(1));
  EXPECT_EQ(values.back(), 0U);
  EXPECT_LE(statistics().most_groups, 85U);
}

TEST_F(EmulatedMetal, NoPartOfALaunchHasFewerThanEightGroupsForEachCore) {
  const Gpu gpu;
  for (const auto& [groups, parts] : {std::pair{5, 1}, {127, 1}, {128, 2}, {255, 3}}) {
    statistics() = {};
    gpu.launch(0, groups, int64_t{1} << 50);
    gpu.driver->wait();
    EXPECT_EQ(statistics().command_buffers, parts) << groups;
  }
}

TEST_F(EmulatedMetal, AFailedCommandBufferIsAClearErrorThatStays) {
  for (const auto& [failure, reason] : {std::pair{"watchdog:3", "turn the display off"},
                                        {"memory:3", "a lower --memory-limit"},
                                        {"fault:3", "PageFault"}}) {
    const ScopedEnvironment injected("TEMPER_EMULATED_FAILURE", failure);
    const Gpu gpu;
    for (int i = 0; i < 300; ++i) gpu.launch(0);  // the last command buffer succeeds
    const std::string error = error_of([&] { gpu.driver->wait(); });
    EXPECT_THAT(error, HasSubstr(reason));
    EXPECT_EQ(error_of([&] { gpu.read(); }), error);
    EXPECT_EQ(error_of([&] { gpu.launch(0); }), error);
  }
}

// The stand-in's rules, each broken through the driver's own declarations.
struct Encoding {
  Gpu gpu;
  Pool pool;
  std::vector<Owned> devices = all_devices();
  Id device = devices.at(0).get();
  Owned queue{MTLDevice::kNewQueue(device)};
  Owned buffer{MTLDevice::kNewBuffer(device, 64, kResourceStorageModeShared)};
  Id commands = MTLCommandQueue::kCommandBuffer(queue.get());
  Id encoder = MTLCommandBuffer::kComputeEncoder(commands);
  std::vector<unsigned> words = std::vector<unsigned>(2048, 0);

  void dispatch(Integer threads, Integer digit_bytes = 4) const {
    using namespace MTLComputeCommandEncoder;
    const unsigned digit = 5;
    kSetPipeline(encoder, static_cast<Id>(gpu.kernel.get()));
    kSetBytes(encoder, &digit, digit_bytes, 0);
    kSetBuffer(encoder, buffer.get(), 0, 1);
    kSetBytes(encoder, words.data(), 4, 30);
    kDispatch(encoder, {1, 1, 1}, {threads, 1, 1});
  }

  Owned new_set() const {
    const Owned descriptor(NSObject::kInit(NSObject::kAlloc(class_named("MTLResidencySetDescriptor"))));
    return Owned(MTLDevice::kNewResidencySet(device, descriptor.get(), nullptr));
  }

  void end() const { MTLCommandEncoder::kEndEncoding(encoder); }
};

TEST_F(EmulatedMetal, WorkRunsOnlyOnceItIsWaitedFor) {
  const Encoding e;
  const auto* result = static_cast<const unsigned*>(MTLBuffer::kContents(e.buffer.get()));
  e.dispatch(64);
  e.end();
  MTLCommandBuffer::kCommit(e.commands);
  EXPECT_EQ(*result, 0U);
  MTLCommandBuffer::kWait(e.commands);
  EXPECT_EQ(*result, 5U);
}

TEST_F(EmulatedMetal, SensorsReadTheAcceleratorsStatistics) {
  const Sensor sensor = open_sensor(0);
  const Reading reading = sensor();
  EXPECT_EQ(reading.memory_used_bytes, int64_t{6} << 30);
  EXPECT_EQ(reading.memory_total_bytes, survey().devices.at(0).memory_bytes);
  EXPECT_EQ(reading.load_percent, 43);
  EXPECT_FALSE(reading.temperature_celsius || reading.power_watts);

  const ScopedEnvironment none("TEMPER_EMULATED_NO_STATISTICS", "1");
  EXPECT_FALSE(sensor().memory_used_bytes || sensor().load_percent);
}

TEST_F(EmulatedMetal, BreakingARuleOfApplesFailsTheProcess) {
  using namespace MTLComputeCommandEncoder;
  const auto expect_fatal = [](const char* line, void (*misuse)(const Encoding&)) {
    const auto run = [&] {
      misuse(Encoding());
      std::exit(0);
    };
    EXPECT_EXIT(run(), ExitedWithCode(emulator::kViolationStatus), line);
  };
  expect_fatal("MTLDevice newCommandQeue.: unrecognized",
               [](auto& e) { Method<Id()>{"newCommandQeue"}(e.device); });
  expect_fatal("1 MTLBuffer leaked", [](auto& e) { e.end(), NSObject::kRetain(e.buffer.get()); });
  expect_fatal("has been freed", [](auto& e) { e.end(), NSObject::kRelease(e.encoder); });
  expect_fatal("no autorelease pool",
               [](auto& e) { std::thread(std::cref(MTLDevice::kName), e.device).join(); });
  expect_fatal("released without endEncoding", [](auto& /*e*/) {});
  expect_fatal("before its encoder's endEncoding", [](auto& e) { MTLCommandBuffer::kCommit(e.commands); });
  expect_fatal("second encoder", [](auto& e) { MTLCommandBuffer::kComputeEncoder(e.commands); });
  expect_fatal("used after endEncoding", [](auto& e) { e.end(), e.dispatch(64); });
  expect_fatal("not committed", [](auto& e) { e.end(), MTLCommandBuffer::kWait(e.commands); });
  expect_fatal("31 buffer slots", [](auto& e) { kSetBuffer(e.encoder, e.buffer.get(), 0, 31); });
  expect_fatal("multiple of 4", [](auto& e) { kSetBuffer(e.encoder, e.buffer.get(), 2, 1); });
  expect_fatal("wrong class", [](auto& e) { kSetBuffer(e.encoder, e.device, 0, 1); });
  expect_fatal("1 to 4096 bytes", [](auto& e) { kSetBytes(e.encoder, e.words.data(), 4097, 0); });
  expect_fatal("needs 4 bytes at index 0", [](auto& e) { e.dispatch(64, 2); });
  expect_fatal("96 threads in a group, and allows 64", [](auto& e) { e.dispatch(96); });
  expect_fatal("before endResidency", [](auto& e) { MTLResidencySet::kRequest(e.new_set().get()); });
  expect_fatal("set that lacks it",
               [](auto& e) { MTLResidencySet::kRemove(e.new_set().get(), e.buffer.get()); });
  expect_fatal("takes 32 residency sets", [](auto& e) {
    for (int i = 0; i < 33; ++i) MTLCommandQueue::kAddResidencySet(e.queue.get(), e.new_set().get());
  });
  expect_fatal("before a change to its residency set", [](auto& e) {
    const Owned set = e.new_set();
    MTLCommandQueue::kAddResidencySet(e.queue.get(), set.get());
    MTLResidencySet::kAdd(set.get(), e.buffer.get());
    e.end(), MTLCommandBuffer::kCommit(e.commands);
  });
}

}  // namespace
}  // namespace temper::gpu::metal
