#include <sys/mman.h>

#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/matrix.h"
#include "base/json.h"
#include "base/random.h"
#include "ops/ops.h"
#include "quant/quantize.h"
#include "support/support.h"

namespace temper {
namespace {

using enum DType;
using ::testing::FloatNear;
using ::testing::Pointwise;
using Floats = std::vector<float>;
using Codes = std::vector<uint8_t>;

TEST(EightBitAdamW, FollowsBitsandbytes) {
  const Json stored = read_json_object(fixture("adamw_8_bit/steps.json"));
  const auto cpu = open_cpu(1);
  const int64_t count = std::ssize(stored["start"]);
  ops::AdamW op{.values = cpu->allocate(kF32, 1, count),
                .grads = cpu->allocate(kF32, 1, count),
                .first_moment = cpu->allocate(kU8, 1, count),
                .second_moment = cpu->allocate(kU8, 1, count),
                .moment_scales = cpu->allocate(kF32, 2, 2),
                .norm_squared = cpu->allocate(kF32, 1, 1),
                .learning_rate = 0.01F,
                .weight_decay = 0.1F};
  cpu->write(op.values, stored["start"].get<Floats>());
  for (const Json& step : stored["steps"]) {
    cpu->write(op.grads, step["grads"].get<Floats>());
    cpu->run(op);
    EXPECT_THAT(cpu->read_floats(op.values), Pointwise(FloatNear(1e-6F), step["values"].get<Floats>()));
    EXPECT_THAT(cpu->read_floats(op.moment_scales),
                Pointwise(FloatNear(4e-7F), step["moment_scales"].get<Floats>()));
    for (const auto& [name, moment] :
         {std::pair{"first_moment", op.first_moment}, {"second_moment", op.second_moment}}) {
      Codes got(count);
      cpu->read(moment, kU8, got.data());
      EXPECT_EQ(got, step[name].get<Codes>()) << name << ", step " << op.step;
    }
    ++op.step;
  }
}

// Only the last row's pages, and the tables', are ever touched.
TEST(Decode, ReachesQuantisedValuesPastTwoToThe32) {
  constexpr int64_t kCols = 4100, kRows = (int64_t{1} << 32) / kCols + 2;
  for (const DType type : {kNF4, kNF4Single, kInt8}) {
    const QuantizedLayout layout = quantized_layout(type, kRows, kCols);
    void* const memory =
        mmap(nullptr, layout.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    ASSERT_NE(memory, MAP_FAILED);
    const std::shared_ptr<void> owner(memory, [&](void* start) { munmap(start, layout.bytes); });
    Random random(1);
    for (const int64_t end : {layout.scales, layout.group_scales, layout.tables, layout.bytes}) {
      for (int64_t at = end - 2 * kCols; at < end; at += sizeof(float)) {
        const float value = random.symmetric(1);
        std::memcpy(static_cast<char*>(memory) + at, &value, sizeof(value));
      }
    }
    Floats wanted(kCols), got(kCols);
    dequantize(type, memory, kRows, kCols, kRows - 1, 1, wanted.data());
    cpu::decode(cpu::Matrix::of({owner, 0, type, kRows, kCols, kCols}).slice_rows(kRows - 1, 1), got.data());
    EXPECT_LT(std::count(wanted.begin(), wanted.end(), 0.0F), kCols / 10) << name_of(type);
    EXPECT_TRUE(got == wanted) << name_of(type);
  }
}

}  // namespace
}  // namespace temper
