#include "backend/profile.h"

#include <algorithm>
#include <map>

#include "backend/cpu/cpu_backend.h"
#include "support/support.h"

namespace temper {
namespace {

using enum DType;

class Profile : public ::testing::Test {
 protected:
  std::map<std::string, OpTime> of(const std::function<void()>& work) {
    cpu->prepare(work);
    const std::vector<OpTime> times = profile(*cpu, work);
    EXPECT_TRUE(std::ranges::is_sorted(times, std::greater(), &OpTime::seconds));
    std::map<std::string, OpTime> named;
    for (const OpTime& time : times) named[time.name] = time;
    return named;
  }

  Tensor matrix(int64_t rows, int64_t cols) { return cpu->allocate(kF32, rows, cols); }

  std::unique_ptr<Backend> cpu = open_cpu(1);
};

TEST_F(Profile, GroupsProductsByAllButTheirTokens) {
  const auto times = of([&] {
    for (const int64_t m : {3, 5}) {
      cpu->run(ops::Matmul{ops::Layout::kNT, matrix(m, 16), matrix(24, 16), matrix(m, 8), matrix(24, 8),
                           matrix(m, 24)});
      cpu->run(ops::Matmul{.layout = ops::Layout::kTN,
                           .a = matrix(m, 8),
                           .b = matrix(m, 16),
                           .out = matrix(8, 16),
                           .accumulate = true});
    }
  });
  ASSERT_EQ(times.size(), 2);
  const OpTime& forward = times.at("matmul nt n=24 k=16 f32");
  EXPECT_EQ(forward.calls, 2);
  EXPECT_EQ(forward.operations, 2 * 8 * 24 * (16 + 8));
  EXPECT_EQ(forward.bytes, 4 * (8 * (16 + 8 + 24) + 2 * 24 * (16 + 8)));
  EXPECT_EQ(times.at("matmul tn m=8 n=16").bytes, 4 * (8 * (8 + 16) + 2 * 2 * 8 * 16));
}

TEST_F(Profile, CountsOnlyTheKeysThatQueriesSee) {
  const ops::Attention op{.q = matrix(3, 16),
                          .k = matrix(100, 8),
                          .v = matrix(100, 8),
                          .key_begin = cpu->allocate(kI32, 1, 3),
                          .key_end = cpu->allocate(kI32, 1, 3),
                          .out = matrix(3, 16),
                          .log_sum_exp = matrix(2, 3),
                          .head_size = 8};
  const auto times = of([&] {
    cpu->write(op.key_begin, std::vector<int32_t>{0, 0, 2});
    cpu->write(op.key_end, std::vector<int32_t>{1, 2, 3});
    cpu->run(op);
    cpu->write(op.key_begin, std::vector<int32_t>{0, 0, 0});
    cpu->run(ops::AttentionBackward{op, matrix(3, 16), matrix(3, 16), matrix(100, 8), matrix(100, 8)});
  });
  EXPECT_EQ(times.at("attention").operations, 4 * (1 + 2 + 1) * 16);
  EXPECT_EQ(times.at("attention").bytes, 4 * (2 * 3 * 16 + 2 * 3 * 8 + 2 * 3 + 2 * 3));
  EXPECT_EQ(times.at("attention_backward").operations, 10 * (1 + 2 + 3) * 16);
}

TEST_F(Profile, CountsLoraProductsAndOnlyTheRowsLookedUp) {
  const auto times = of([&] {
    cpu->run(ops::GatherRows{matrix(1000, 8), cpu->allocate(kI32, 1, 2), matrix(2, 8)});
    cpu->run(ops::SwiGlu{matrix(2, 16), matrix(2, 16), matrix(2, 16), {matrix(8, 16), matrix(2, 8)}});
  });
  EXPECT_EQ(times.at("gather_rows").bytes, 4 * (2 * 2 * 8 + 2));
  EXPECT_EQ(times.at("swiglu").operations, 2 * 2 * 16 * 8);
  EXPECT_EQ(times.at("swiglu").bytes, 4 * (3 * 2 * 16 + 8 * 16 + 2 * 8));
}

TEST_F(Profile, CountsOnlyWhatGenerationTouches) {
  const Tensor keys = matrix(100, 8), values = matrix(100, 8);
  const Tensor begin = cpu->allocate(kI32, 1, 3), end = cpu->allocate(kI32, 1, 3);
  cpu->write(begin, std::vector<int32_t>{50, 0, 52});
  cpu->write(end, std::vector<int32_t>{60, 5, 55});
  const auto times = of([&] {
    cpu->run(
        ops::Project{.x = matrix(3, 16), .weights = {matrix(24, 16), matrix(8, 16)}, .out = matrix(3, 32)});
    cpu->run(ops::StoreKeys{.q = matrix(3, 16),
                            .k = matrix(3, 8),
                            .v = matrix(3, 8),
                            .slots = begin,
                            .keys = keys,
                            .values = values,
                            .head_size = 8});
    cpu->run(ops::CachedAttention{matrix(3, 16), keys, values, begin, end, matrix(3, 16), 8});
  });
  EXPECT_EQ(times.at("project n=32 k=16 f32 f32").operations, 2 * 3 * 32 * 16);
  EXPECT_EQ(times.at("store_keys").bytes, 4 * (2 * 3 * 16 + 4 * 3 * 8 + 3));
  EXPECT_EQ(times.at("cached_attention").operations, 4 * (10 + 5 + 3) * 16);
  EXPECT_EQ(times.at("cached_attention").bytes, 4 * (2 * 3 * 16 + 2 * 15 * 8 + 2 * 3));
}

TEST_F(Profile, RunsTheOpsAndStopsObservingAfterAnError) {
  const Tensor total = matrix(1, 1);
  const Tensor one = matrix(1, 1);
  cpu->write(one, std::vector<float>{1});
  const auto add = [&] { cpu->run(ops::Copy{one, total, /*accumulate=*/true}); };
  EXPECT_THROW(profile(*cpu, [&] { add(), cpu->run(ops::Clear{}); }), std::runtime_error);
  add();
  EXPECT_THAT(cpu->read_floats(total), ElementsAre(2));
}

TEST_F(Profile, TheLimitIsTheTighterOfTwoMeasuredRates) {
  const Limits limits = measure_limits(*cpu);
  EXPECT_DOUBLE_EQ(limit_seconds({.operations = 3 * limits.operations_per_second, .bytes = 1}, limits), 3);
  EXPECT_DOUBLE_EQ(limit_seconds({.operations = 1, .bytes = 2 * limits.bytes_per_second}, limits), 2);
}

}  // namespace
}  // namespace temper
