#include "backend/cpu/cpu_backend.h"
#include "base/random.h"
#include "support/support.h"

namespace temper {
namespace {

TEST(DropoutMask, DropsItsShareOfValuesIndependently) {
  constexpr int64_t kRows = 512, kCols = 1024;
  constexpr double kShare = 0.25;
  const auto cpu = open_cpu(1);
  const auto filled = [&](int64_t rows, int64_t cols, float value) {
    Tensor matrix = cpu->allocate(DType::kF32, rows, cols);
    cpu->write(matrix, std::vector(rows * cols, value));
    return matrix;
  };
  Random random(1);
  std::vector<int32_t> keys(kRows);
  for (int32_t& key : keys) key = static_cast<int32_t>(random.next());
  const Tensor on_device = cpu->allocate(DType::kI32, 1, kRows);
  cpu->write(on_device, keys);
  const auto kept = [&](uint32_t stream) {
    const ops::DroppedProduct op{filled(kRows, 8, 1),
                                 filled(8, kCols, 0.125F),
                                 {},
                                 filled(kRows, kCols, 0),
                                 {on_device, kShare, stream}};
    cpu->prepare([&] { cpu->run(op); });
    cpu->run(op);
    return cpu->read_floats(op.out);
  };
  const std::vector<float> first = kept(0), second = kept(1);
  const auto both_dropped = [&](const std::vector<float>& other, int64_t apart) {
    double count = 0;
    for (size_t i = 0; i < first.size(); ++i)
      count += (1 - first[i]) * (1 - other[(i + apart) % other.size()]);
    return count / static_cast<double>(first.size());
  };
  EXPECT_NEAR(both_dropped(first, 0), kShare, 0.003);
  EXPECT_NEAR(both_dropped(second, 0), kShare * kShare, 0.002);
  for (const int64_t apart : {int64_t{1}, int64_t{2}, int64_t{8}, int64_t{256}, kCols})
    EXPECT_NEAR(both_dropped(first, apart), kShare * kShare, 0.002) << apart;
}

}  // namespace
}  // namespace temper
