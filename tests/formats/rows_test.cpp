#include "quant/rows.h"

#include "base/random.h"
#include "quant/quantize.h"
#include "quant/random_matrix.h"
#include "quant/type_choices.h"
#include "support/support.h"

namespace temper {
namespace {

HostTensor noise_in(DType type, int64_t rows, int64_t cols, Random& random) {
  if (is_quantized(type)) return random_quantized(type, rows, cols, random);
  std::vector<float> values(rows * cols);
  for (float& value : values) value = random.symmetric(1);
  return HostTensor::from_floats(std::move(values), {rows, cols});
}

void append_row(const HostTensor& matrix, int64_t row, std::vector<float>& to) {
  const int64_t cols = matrix.shape[1];
  to.resize(to.size() + cols);
  if (is_quantized(matrix.type))
    return dequantize(matrix.type, matrix.data, matrix.shape[0], cols, row, 1, &to[to.size() - cols]);
  std::copy_n(static_cast<const float*>(matrix.data) + row * cols, cols, to.end() - cols);
}

std::vector<float> rows_of(const std::vector<HostTensor>& matrices) {
  std::vector<float> values;
  for (const HostTensor& matrix : matrices) {
    for (int64_t row = 0; row < matrix.shape[0]; ++row) append_row(matrix, row, values);
  }
  return values;
}

TEST(Rows, StackedAndSelectedRowsKeepTheirValuesInEveryType) {
  Random random(1);
  for (const DType type : types_where([](DType type) { return type == DType::kF32 || is_quantized(type); })) {
    SCOPED_TRACE(name_of(type));
    // The second has more than one of NF4's groups of scales.
    const std::vector matrices{noise_in(type, 3, 256, random), noise_in(type, 70, 256, random),
                               noise_in(type, 1, 256, random)};
    const HostTensor stack = stack_rows(matrices);
    EXPECT_EQ(stack.type, stacked_type(type));
    EXPECT_THAT(stack.shape, ElementsAre(74, 256));
    EXPECT_TRUE(rows_of({stack}) == rows_of(matrices));

    const std::vector<int64_t> rows{69, 0, 63, 64, 65, 0, 7};
    std::vector<float> wanted;
    for (const int64_t row : rows) append_row(matrices[1], row, wanted);
    const HostTensor selected = select_rows(matrices[1], rows);
    EXPECT_EQ(selected.type, stacked_type(type));
    EXPECT_TRUE(rows_of({selected}) == wanted);
  }
}

TEST(Rows, RaggedWidthsAreKeptUnlessABlockWouldBeCut) {
  Random random(1);
  for (const DType type : {DType::kInt8, DType::kFp8, DType::kNF4}) {
    const std::vector matrices{noise_in(type, 16, 172, random), noise_in(type, 3, 172, random)};
    EXPECT_TRUE(rows_of({stack_rows(matrices)}) == rows_of(matrices)) << name_of(type);
  }
  const HostTensor ragged = noise_in(DType::kNF4, 3, 172, random);
  EXPECT_THAT(error_of([&] { stack_rows(std::vector{ragged, ragged}); }), HasSubstr("rows of 172 values"));
  EXPECT_THAT(error_of([&] { select_rows(ragged, std::vector<int64_t>{1}); }),
              HasSubstr("rows of 172 values"));
}

TEST(Rows, UnlikeMatricesAreNotStacked) {
  Random random(1);
  const HostTensor first = noise_in(DType::kNF4, 2, 64, random);
  const auto refusal = [&](const HostTensor& second) {
    return error_of([&] { stack_rows(std::vector{first, second}); });
  };
  EXPECT_THAT(refusal(noise_in(DType::kInt8, 2, 64, random)), HasSubstr("int8 of 64"));
  EXPECT_THAT(refusal(noise_in(DType::kNF4, 2, 128, random)), HasSubstr("nf4 of 128"));
  const QuantizedBuffer other_table(DType::kNF4, 2, 64);
  EXPECT_THAT(refusal(other_table.tensor), HasSubstr("two tables"));
}

}  // namespace
}  // namespace temper
