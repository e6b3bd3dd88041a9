#include <random>

#include "backend/devices/devices.h"
#include "quant/quantize.h"
#include "support/support.h"

// What the op table's tolerances cannot show: that some results agree to the bit. These run on the GPU that
// $TEMPER_DEVICE names, real or emulated.
namespace temper {
namespace {

using enum ops::Layout;

class GpuBits : public ::testing::Test {
 protected:
  void SetUp() override {
    if (environment("TEMPER_DEVICE").value_or("cpu") == "cpu")
      GTEST_SKIP() << "set TEMPER_DEVICE to cuda, rocm or metal, or run this under tests/emulation/emulate";
    gpu = open_device({.device = *environment("TEMPER_DEVICE"),
                       .plain_tiles = environment("TEMPER_TEST_PLAIN_TILES").has_value(),
                       .portable = true,
                       .self_check = false});
  }

  HostTensor random_matrix(int64_t rows, int64_t cols) {
    const auto values = std::make_shared<std::vector<float>>(rows * cols);
    for (float& value : *values) value = std::normal_distribution<float>()(random);
    return {.type = DType::kF32, .shape = {rows, cols}, .data = values->data(), .owner = values};
  }

  Tensor random_tensor(int64_t rows, int64_t cols) { return gpu->load_weight(random_matrix(rows, cols)); }

  std::vector<float> result_of(const ops::Op& op, const Tensor& out) {
    gpu->write(out, std::vector<float>(out.rows * out.cols, -7));
    gpu->prepare([&] { gpu->run(op); });
    gpu->run(op);
    return gpu->read_floats(out);
  }

  // The weight is quantised, or else holds the same values in bf16.
  struct Products {
    ops::Matmul quantized, dense;
  };

  Products products(ops::Layout layout, DType type, int64_t m, int64_t n, int64_t k) {
    const bool nt = layout == kNT;
    const Tensor b = gpu->load_weight(quantize(random_matrix(nt ? n : k, nt ? k : n), type));
    const ops::Matmul op{layout,
                         random_tensor(m, k),
                         b,
                         random_tensor(m, 24),
                         random_tensor(nt ? n : 24, nt ? 24 : n),
                         gpu->allocate(DType::kBF16, m, n)};
    Products both{op, op};
    both.dense.b = gpu->allocate(DType::kBF16, b.rows, b.cols);
    result_of(ops::Copy{b, both.dense.b}, both.dense.b);
    return both;
  }

  std::vector<float> result_of(const ops::Matmul& op) { return result_of(op, op.out); }

  std::mt19937 random{1};
  std::unique_ptr<Backend> gpu;
};

// The offset cancels the rounded product, so every scale is zero unless the product is fused into the sum.
TEST_F(GpuBits, ScalesAreRoundedBeforeTheirOffsetIsAdded) {
  const QuantizedBuffer matrix(DType::kNF4, 2, 64);
  std::fill_n(matrix.bytes, 64, 0);
  float* tables = matrix.floats_at(matrix.layout.tables);
  tables[kValuesAt] = 1;
  tables[kScaleValuesAt] = *matrix.floats_at(matrix.layout.group_scales) = 1 + 0x1p-13F;
  tables[kScaleOffsetAt] = -(1 + 0x1p-12F);
  const Tensor out = gpu->allocate(DType::kBF16, 2, 64);
  EXPECT_THAT(result_of(ops::Copy{gpu->load_weight(matrix.tensor), out}, out), ::testing::Each(0.0F));
}

TEST_F(GpuBits, DecodingInsideTheProductEqualsDequantisingFirst) {
  for (const ops::Layout layout : {kNT, kNN}) {
    for (const auto& [m, n, k] : {std::array{3, 128, 1088}, {70, 192, 320}, {70, 172, 100}}) {
      const Products both = products(layout, DType::kNF4, m, n, k);
      EXPECT_TRUE(result_of(both.quantized) == result_of(both.dense)) << m << "x" << n << "x" << k;
    }
  }
}

// Each family has three shapes. The kernels here are those that kernels_of_table lists.
TEST_F(GpuBits, EveryShapeThatTheTunerMayChooseGivesTheSameBits) {
  const ops::Matmul dense = products(kNT, DType::kNF4, 130, 72, 592).dense;
  const ops::Matmul quantized = products(kNN, DType::kNF4, 70, 320, 272).quantized;
  for (const ops::Matmul& op : {dense, quantized}) {
    const std::vector<float> wanted = result_of(op);
    for (const char* shape : {"1", "2"}) {
      const ScopedEnvironment variable("TEMPER_GEMM_SHAPE", shape);
      EXPECT_TRUE(result_of(op) == wanted) << "shape " << shape << ", " << op.b.describe();
    }
  }
}

}  // namespace
}  // namespace temper
