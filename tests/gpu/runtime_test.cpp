#include <algorithm>
#include <array>

#include "backend/devices/devices.h"
#include "backend/profile.h"
#include "base/error.h"
#include "base/random.h"
#include "support/support.h"

// Weights, transfers and replay on the GPU that $TEMPER_DEVICE names, real or emulated.
namespace temper {
namespace {

using enum DType;
using ::testing::Each;

class Runtime : public ::testing::Test {
 protected:
  void SetUp() override {
    const std::string device = environment("TEMPER_DEVICE").value_or("cpu");
    if (device == "cpu")
      GTEST_SKIP() << "set TEMPER_DEVICE to cuda, rocm or metal, or run this under tests/emulation/emulate";
    gpu = open_device({.device = device, .self_check = false});
    step = gpu->allocate(kF32, 1, 64);
    total = gpu->allocate(kF32, 1, 64);
    gpu->prepare([&] { add(step, total); });
    fill(step, 1);
  }

  void fill(const Tensor& to, float value) { gpu->write(to, std::vector<float>(to.rows * to.cols, value)); }
  void add(const Tensor& from, const Tensor& to) { gpu->run(ops::Copy{from, to, /*accumulate=*/true}); }

  std::vector<char> bytes_of(const Tensor& tensor) {
    std::vector<char> bytes(HostTensor{tensor.type, {tensor.rows, tensor.cols}}.bytes());
    gpu->read(tensor, tensor.type, bytes.data());
    return bytes;
  }

  static std::vector<char> random_bytes(int64_t count) {
    Random random(count);
    std::vector<uint64_t> words(ceil_div(count, 8));
    for (uint64_t& word : words) word = random.next();
    const auto* first = reinterpret_cast<const char*>(words.data());
    return {first, first + count};
  }

  std::unique_ptr<Backend> gpu;
  Tensor step, total;
};

class Replay : public Runtime {
 protected:
  void SetUp() override {
    Runtime::SetUp();
    if (IsSkipped()) return;
    // A real ROCm may be of a release whose graphs are not used.
    const std::string& id = gpu->info().id;
    if (!id.starts_with("rocm") || environment("TEMPER_EMULATED_CHIP")) {
      ASSERT_EQ(gpu->can_replay(), id != "metal");
    }
    if (!gpu->can_replay()) GTEST_SKIP() << "this GPU has no replay";
  }

  // Adds `step` to `total`, and then calls `more`.
  void replay(const std::string& key, const std::function<void()>& more = [] {}) {
    gpu->replay(key, [&] {
      ++calls;
      add(step, total);
      more();
    });
  }

  int calls = 0;
};

TEST_F(Runtime, QuantizedWeightsAndBytesArriveUnchanged) {
  for (const DType type : {kNF4, kNF4Single, kInt8}) {
    const std::vector<char> bytes = random_bytes(quantized_layout(type, 2100, 1001).bytes);
    const HostTensor matrix{type, {2100, 1001}, bytes.data()};
    const Tensor weight = gpu->load_weight(matrix);
    EXPECT_EQ(weight.type, type);
    EXPECT_TRUE(bytes_of(weight) == bytes);
    const Tensor offloaded = gpu->allocate_on_host(type, 2100, 1001);
    gpu->write_weight(offloaded, matrix);
    EXPECT_TRUE(bytes_of(offloaded) == bytes);
  }
  const Tensor codes = gpu->allocate(kU8, 3, 5);
  gpu->write(codes, kU8, random_bytes(15).data());
  EXPECT_EQ(bytes_of(codes), random_bytes(15));
}

// Random bits include f16's subnormal numbers.
TEST_F(Runtime, WeightsAreConvertedIntoStridedViews) {
  constexpr int64_t kRows = 1500;
  constexpr int64_t kCols = 1001;
  for (const DType type : {kF16, kBF16, kF32}) {
    const std::vector<char> bytes = random_bytes(1 + kRows * kCols * size_of(type));
    std::vector<char> wanted(kRows * kCols * 2);
    convert(type, &bytes[1], kBF16, wanted.data(), kRows * kCols);
    for (const Tensor& whole :
         {gpu->allocate(kBF16, kRows + 2, kCols + 60), gpu->allocate_on_host(kBF16, kRows + 2, kCols + 60)}) {
      const std::array around{whole.slice_rows(0, 1), whole.slice_rows(kRows + 1, 1)};
      for (const Tensor& row : around) fill(row, 7);
      const Tensor view = whole.slice_rows(1, kRows).slice_cols(0, kCols);
      gpu->write_weight(view, {type, {kRows, kCols}, &bytes[1]});
      EXPECT_TRUE(bytes_of(view) == wanted) << name_of(type) << (whole.on_host ? " on the host" : "");
      EXPECT_THAT(gpu->read_floats(whole.slice_rows(700, 1).slice_cols(kCols, 60)), Each(0));
      for (const Tensor& row : around) EXPECT_THAT(gpu->read_floats(row), Each(7));
    }
  }
}

TEST_F(Runtime, CopiesLargerThanAllTheStagingArriveWhole) {
  const std::vector<char> bytes = random_bytes(100 * kMiB);
  const Tensor weight = gpu->load_weight({kBF16, {50 * kKiB, kKiB}, bytes.data()});
  const Tensor written = gpu->allocate(kU8, 1, 9 * kMiB + 3);
  gpu->write(written, kU8, bytes.data());
  EXPECT_TRUE(bytes_of(weight) == bytes);
  EXPECT_TRUE(bytes_of(written) == std::vector(bytes.begin(), bytes.begin() + written.cols));
}

TEST_F(Runtime, RowsThatAreMadeOneByOneArriveWhole) {
  constexpr int64_t kWidth = 1001;  // so that rows have padding, and straddle the parts of a large write
  for (const int64_t rows : {int64_t{3}, 40 * kKiB}) {
    const std::vector<char> bytes = random_bytes(rows * kWidth);
    const Tensor matrix = gpu->allocate(kU8, rows, kWidth);
    gpu->write_rows(matrix, [&](int64_t row, char* to) { std::copy_n(&bytes[row * kWidth], kWidth, to); });
    EXPECT_TRUE(bytes_of(matrix) == bytes) << rows;
  }
}

TEST_F(Runtime, SmallWritesKeepTheirPlaceAmongOps) {
  for (int i = 1; i <= 100; ++i) {
    fill(step, static_cast<float>(i));
    add(step, total);
  }
  EXPECT_THAT(gpu->read_floats(total), Each(5050));
}

TEST_F(Runtime, TransfersComeAfterEarlierOpsAndBeforeWhatFollowsTheirFinish) {
  const Tensor offloaded = gpu->allocate_on_host(kF32, 3, 64);
  EXPECT_THAT(gpu->read_floats(offloaded), Each(0));
  for (int i = 0; i < 3; ++i) {
    add(step, total);
    gpu->start_transfer(total, offloaded.slice_rows(i, 1));
    gpu->finish_transfers();
  }
  for (int i = 0; i < 3; ++i) {
    gpu->start_transfer(offloaded.slice_rows(i, 1), step);
    gpu->finish_transfers();
    add(step, total);
  }
  fill(offloaded.slice_rows(2, 1), 100);
  EXPECT_THAT(gpu->read_floats(total), Each(3 + 1 + 2 + 3));

  gpu->start_transfer(total, offloaded.slice_rows(0, 1));
  gpu->finish_transfers();
  EXPECT_THAT(gpu->read_floats(offloaded.slice_rows(0, 1)), Each(9));
}

TEST_F(Runtime, MemoryMayBeReleasedWhileItIsInUse) {
  {
    const Tensor offloaded = gpu->allocate_on_host(kF32, 1, 64);
    const Tensor fetched = gpu->allocate(kF32, 1, 64);
    fill(offloaded, 5);
    gpu->start_transfer(offloaded, fetched);
    gpu->finish_transfers();
    add(fetched, total);
  }
  EXPECT_THAT(gpu->read_floats(total), Each(5));
}

TEST_F(Runtime, RefusesMoreThanTheHostHas) {
  EXPECT_THAT(error_of([&] { gpu->allocate_on_host(kU8, kGiB, kGiB); }),
              HasSubstr("the host is out of memory"));
}

TEST_F(Runtime, AProfileSeesOpsThatWouldBeReplayed) {
  const auto work = [&] { gpu->replay("key", [&] { add(step, total); }); };
  for (int i = 0; i < 3; ++i) work();
  const std::vector<OpTime> times = profile(*gpu, work);
  ASSERT_EQ(times.size(), 1);
  EXPECT_EQ(times[0].calls, 1);
  EXPECT_EQ(times[0].bytes, 3 * 64 * 4);
  EXPECT_THAT(gpu->read_floats(total), Each(4));
}

TEST_F(Replay, CallsTheWorkTwiceAndThenLaunchesItOnNewValues) {
  for (int i = 1; i <= 5; ++i) {
    fill(step, static_cast<float>(i));
    replay("outer", [&] { replay("inner"); });
  }
  EXPECT_EQ(calls, 2 * 2);
  EXPECT_THAT(gpu->read_floats(total), Each(2 * 15));
}

TEST_F(Replay, IsOffInDryRunsAndStartsAfreshAfterThem) {
  for (int i = 0; i < 3; ++i) replay("key");
  gpu->prepare([&] { replay("key"); });
  EXPECT_EQ(calls, 3);
  replay("key");
  EXPECT_EQ(calls, 4);
  EXPECT_THAT(gpu->read_floats(total), Each(4));
  EXPECT_FALSE(open_device({.device = gpu->info().id, .portable = true})->can_replay());
}

TEST_F(Replay, KeepsThe64KeysLastUsed) {
  for (int i = 0; i < 2 * 64; ++i) replay(std::to_string(i % 64));
  calls = 0;
  for (const char* key : {"0", "64", "0", "2"}) replay(key);
  EXPECT_EQ(calls, 1);
  replay("1");
  EXPECT_EQ(calls, 2);
}

TEST_F(Replay, SurvivesAnExceptionWhileRecording) {
  replay("key");
  EXPECT_THROW(replay("key", [] { throw std::logic_error("planted"); }), std::logic_error);
  EXPECT_THAT(gpu->read_floats(total), Each(1));
  EXPECT_EQ(error_of([&] { replay("key", [] { fail("planted"); }); }), "planted");
  fill(total, 0);
  calls = 0;
  for (int i = 0; i < 3; ++i) replay("key");
  EXPECT_EQ(calls, 1);
  EXPECT_THAT(gpu->read_floats(total), Each(3));
}

TEST_F(Replay, AGraphMayBeDroppedWhileItRuns) {
  for (int i = 0; i < 3; ++i) replay("key");
  for (int i = 0; i < 64; ++i) replay(std::to_string(i));
  EXPECT_THAT(gpu->read_floats(total), Each(3 + 64));
}

TEST_F(Replay, LaunchesOneByOneWhereTheDriverMakesNoGraph) {
  if (!environment("TEMPER_EMULATED_CHIP")) GTEST_SKIP() << "only an emulated driver can be made to fail";
  const ScopedEnvironment failure("TEMPER_EMULATED_FAILURE", "graph");
  testing::internal::CaptureStderr();
  for (int i = 0; i < 4; ++i) replay("key");
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("cannot prepare a graph"));
  EXPECT_THAT(gpu->read_floats(total), Each(4));
}

TEST_F(Replay, WarnsOnceAndRunsDirectlyWhatCannotBeRecorded) {
  float next = 1;
  testing::internal::CaptureStderr();
  for (int i = 0; i < 4; ++i) replay("write", [&] { fill(step, next + 1), ++next; });
  for (int i = 0; i < 4; ++i) replay("read", [&] { gpu->read_floats(total); });
  const std::string said = testing::internal::GetCapturedStderr();
  EXPECT_THAT(said, AllOf(HasSubstr("cannot replay its work"), HasSubstr("a write cannot be recorded")));
  EXPECT_EQ(std::ranges::count(said, '\n'), 1);
  EXPECT_THAT(gpu->read_floats(total), Each(1 + 2 + 3 + 4 + 4 * 5));
}

}  // namespace
}  // namespace temper
