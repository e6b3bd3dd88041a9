// quant/quantize.h against tests/fixtures/bitsandbytes, which takes this layer to read.
#include "quant/quantize.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/random.h"
#include "formats/safetensors.h"
#include "support/support.h"

namespace temper {
namespace {

using enum DType;
using Bytes = std::vector<uint8_t>;

Bytes bytes_of(const HostTensor& tensor, int64_t first, int64_t count) {
  const uint8_t* start = static_cast<const uint8_t*>(tensor.data) + first;
  return {start, start + count};
}

Bytes bytes_of(const HostTensor& tensor) { return bytes_of(tensor, 0, tensor.bytes()); }

std::vector<float> floats_of(const HostTensor& tensor, int64_t offset, int64_t count) {
  return HostTensor{kF32, {count}, static_cast<const char*>(tensor.data) + offset}.to_floats();
}

QuantizedLayout layout_of(const HostTensor& matrix) {
  return quantized_layout(matrix.type, matrix.shape[0], matrix.shape[1]);
}

std::vector<float> decoded(const HostTensor& matrix, int64_t first_row = 0) {
  std::vector<float> values((matrix.shape[0] - first_row) * matrix.shape[1]);
  dequantize(matrix.type, matrix.data, matrix.shape[0], matrix.shape[1], first_row,
             matrix.shape[0] - first_row, values.data());
  return values;
}

std::vector<float> noise(int64_t count, uint64_t seed = 1) {
  Random random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = random.symmetric(1) * random.uniform();
  return values;
}

// Each test runs on every instruction set that the quantiser was built for and this processor has.
class Quantize : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  const TensorMap stored = read_safetensors(fixture("bitsandbytes/vectors.safetensors"));
};

INSTANTIATE_TEST_SUITE_P(On, Quantize, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

TEST_P(Quantize, NF4CodesAndScalesAreBitsandbytes) {
  for (const std::string name : {"large", "edges", "halves"}) {
    SCOPED_TRACE(name);
    const HostTensor ours = quantize(stored.at(name), kNF4Single);
    const HostTensor& codes = stored.at(name + ".single_proj.weight");
    EXPECT_EQ(bytes_of(ours, 0, codes.bytes()), bytes_of(codes));
    const HostTensor& scales = stored.at(name + ".single_proj.weight.absmax");
    EXPECT_EQ(floats_of(ours, layout_of(ours).scales, scales.count()), scales.to_floats());
    EXPECT_EQ(floats_of(ours, layout_of(ours).tables, 16),
              stored.at(name + ".single_proj.weight.quant_map").to_floats());
    const HostTensor& rows = stored.at(name + ".single.last_rows");
    EXPECT_EQ(decoded(ours, ours.shape[0] - rows.shape[0]), rows.to_floats());
  }
}

TEST_P(Quantize, DoubleQuantisationIsBitsandbytes) {
  for (const std::string name : {"large", "edges"}) {
    SCOPED_TRACE(name);
    const HostTensor ours = quantize(stored.at(name), kNF4);
    const auto theirs = [&](const char* part) { return stored.at(name + ".nested_proj.weight" + part); };
    EXPECT_EQ(bytes_of(ours, 0, theirs("").bytes()), bytes_of(theirs("")));
    // Not ".absmax", since bitsandbytes' C++ kernel for the CPU sometimes misses the nearest entry.
    const HostTensor& scale_codes = stored.at(name + ".nearest_scale_codes");
    EXPECT_EQ(bytes_of(ours, layout_of(ours).scales, scale_codes.bytes()), bytes_of(scale_codes));
    EXPECT_EQ(floats_of(ours, layout_of(ours).group_scales, theirs(".nested_absmax").count()),
              theirs(".nested_absmax").to_floats());
    const HostTensor& rows = stored.at(name + ".nested.last_rows");
    EXPECT_EQ(decoded(ours, ours.shape[0] - rows.shape[0]), rows.to_floats());
  }
}

TEST_P(Quantize, Int8CodesAndScalesAreBitsandbytes) {
  for (const std::string name : {"large", "halves"}) {
    const HostTensor ours = quantize(stored.at(name), kInt8);
    const int64_t cols = ours.shape[1];
    const std::vector<float> largest = stored.at(name + ".int8_proj.SCB").to_floats();
    for (int64_t row = 0; row < ours.shape[0]; ++row) {
      Bytes wanted = bytes_of(stored.at(name + ".int8_proj.weight"), row * cols, cols);
      wanted.resize(int8_row_bytes(cols));
      EXPECT_EQ(bytes_of(ours, row * int8_row_bytes(cols), int8_row_bytes(cols)), wanted) << name << row;
      EXPECT_THAT(floats_of(ours, layout_of(ours).scales + 4 * row, 1), ElementsAre(largest[row] / 127));
    }
  }
}

TEST_P(Quantize, TheDynamicCodesAreBitsandbytes) {
  EXPECT_THAT(dynamic_code_values(true), ::testing::ElementsAreArray(stored.at("signed_code").to_floats()));
  EXPECT_THAT(dynamic_code_values(false),
              ::testing::ElementsAreArray(stored.at("unsigned_code").to_floats()));
}

TEST_P(Quantize, AlignmentDoesNotMatter) {
  for (const char* name : {"large", "edges", "halves"}) {
    const HostTensor& matrix = stored.at(name);
    Bytes shifted = bytes_of(matrix);
    shifted.insert(shifted.begin(), 0);
    for (const DType type : {kNF4, kInt8})
      EXPECT_EQ(bytes_of(quantize({matrix.type, matrix.shape, &shifted[1]}, type)),
                bytes_of(quantize(matrix, type)));
  }
}

TEST_P(Quantize, ZerosStayZerosAndTinyValuesFinite) {
  for (const DType type : {kNF4, kNF4Single, kInt8}) {
    std::vector<float> values(130);
    EXPECT_EQ(decoded(quantize(HostTensor::from_floats(values, {2, 65}), type)), values);
    values[3] = 1e-40F;
    values[129] = 0.5F;
    const std::vector<float> back = decoded(quantize(HostTensor::from_floats(values, {2, 65}), type));
    EXPECT_EQ(std::count(back.begin() + 4, back.end(), 0.0F), 125);
    EXPECT_NEAR(back[3], 0, 1e-38);
    EXPECT_NEAR(back[129], 0.5, 1e-6);
  }
}

TEST_P(Quantize, AWeightThatIsNotFiniteIsRefusedByItsPlace) {
  const std::vector<std::pair<DType, uint32_t>> cases{{kF32, 0x7f800000}, {kF32, 0xffc00000}, {kBF16, 0xff80},
                                                      {kBF16, 0x7fc0},    {kF16, 0x7c00},     {kF16, 0xfe00}};
  for (const auto& [from, bits] : cases) {
    for (const int64_t col : {5, 99}) {  // in a whole block and in a partial one
      Bytes bytes(300 * size_of(from));
      std::memcpy(&bytes[(200 + col) * size_of(from)], &bits, size_of(from));
      const HostTensor matrix{from, {3, 100}, bytes.data()};
      for (const DType type : {kNF4, kInt8})
        EXPECT_THAT(error_of([&] { quantize(matrix, type); }),
                    HasSubstr("row 2, column " + std::to_string(col)));
    }
  }
}

TEST(QuantizeThreads, DoNotChangeTheBytesOrHideAnError) {
  std::vector<float> values = noise(311 * 2731);  // rows are longer than the quantiser takes at once
  const HostTensor matrix{kF32, {311, 2731}, values.data()};
  for (const DType type : {kNF4, kNF4Single, kInt8}) {
    const HostTensor alone = quantize(matrix, type, 1);
    for (const int threads : {0, 2, 3})
      EXPECT_TRUE(bytes_of(quantize(matrix, type, threads)) == bytes_of(alone));
    const std::vector<float> back = decoded(alone);
    const float bound = type == kInt8 ? 0.004F : 0.16F;
    EXPECT_TRUE(std::ranges::equal(back, values, [&](float a, float b) { return std::abs(a - b) < bound; }));
  }
  values.back() = NAN;
  EXPECT_THAT(error_of([&] { quantize(matrix, kNF4, 3); }), HasSubstr("nan in row 310, column 2730"));
}

#if __has_include(<rapidcheck.h>)
TEST(QuantizeShapes, EveryValueComesBackAsItsNearestEntry) {
  EXPECT_TRUE(rc::check([] {
    const int64_t rows = *rc::gen::inRange(1, 9);
    const int64_t cols = *rc::gen::resize(100, rc::gen::inRange(1, 200));
    const std::vector<float> values = noise(rows * cols, *rc::gen::arbitrary<uint32_t>());
    const HostTensor matrix = quantize({kF32, {rows, cols}, values.data()}, kNF4Single);
    const std::vector<float> table = floats_of(matrix, layout_of(matrix).tables, 16);
    const int64_t first_row = *rc::gen::inRange<int64_t>(0, rows);
    const std::vector<float> back = decoded(matrix, first_row);
    float excess = 0;
    for (int64_t i = first_row * cols; i < rows * cols; ++i) {
      const float scale = floats_of(matrix, layout_of(matrix).scales + 4 * (i / 64), 1)[0];
      const float error = std::abs(back[i - first_row * cols] - values[i]);
      excess = std::max(excess, std::abs(values[i]) - scale);
      for (const float entry : table) excess = std::max(excess, error - std::abs(entry * scale - values[i]));
    }
    RC_ASSERT(excess < 1e-6F);
  }));
}
#endif

}  // namespace
}  // namespace temper
