#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "base/error.h"
#include "quant/codec.h"
#include "quant/type_choices.h"

namespace temper {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

TEST(TypeTraits, EachRowIsFoundByItsOwnTypeAndHasItsOwnNames) {
  std::set<std::string_view> names;
  std::set<uint32_t> ids;
  for (const TypeTraits& row : kTypeTraits) {
    EXPECT_EQ(name_of(row.type), row.name);
    EXPECT_TRUE(names.insert(row.name).second) << row.name;
    EXPECT_TRUE(!row.gguf_id || ids.insert(*row.gguf_id).second) << row.name;
    EXPECT_TRUE(row.gguf_id || !is_gguf_type(row.type) || row.name.starts_with("mlx")) << row.name;
    EXPECT_EQ(row.codec != nullptr, is_quantized(row.type)) << row.name;
  }
}

TEST(TypeTraits, FieldsCoverEachByteOfAGgufBlockOnce) {
  for (const TypeTraits& row : kTypeTraits) {
    if (!is_gguf_type(row.type)) continue;
    const BlockFields fields = fields_of(row.type);
    std::vector<int> uses(row.block.bytes);
    for (const BlockField& field : {fields.codes, fields.high, fields.scale_codes, fields.scales}) {
      for (int i = 0; i < field.bytes; ++i) ++uses.at(field.at + i);
      EXPECT_TRUE(field.span == 0 || field.bits * row.block.values == 8 * field.bytes) << row.name;
    }
    EXPECT_THAT(uses, Each(1)) << row.name;
  }
}

TEST(TypeTraits, EveryTypeThatUsersMayChooseHasAnEncoder) {
  for (const TypeTraits& row : kTypeTraits) {
    const bool offered = row.merged_export || !row.quantize_label.empty() || !row.gguf_file.name.empty();
    EXPECT_TRUE(!offered || is_float(row.type) || row.codec->encode != nullptr) << row.name;
  }
}

TEST(TypeChoices, NameWhatTheManualLists) {
  EXPECT_THAT(quantize_names(), ElementsAre("none", "nf4", "int8"));
  EXPECT_EQ(quantize_choice("int8"), DType::kInt8);
  EXPECT_EQ(quantize_choice("nf4_single"), std::nullopt);
  EXPECT_EQ(quantization_name(DType::kNF4Single), "nf4");
  EXPECT_EQ(quantization_name(std::nullopt), "none");
  EXPECT_EQ(export_type_names("merged"), "f16, bf16, f32, nf4");
  EXPECT_EQ(export_type_names("gguf"),
            "f16, bf16, f32, q8_0, q6_k, q5_k_m, q5_1, q5_0, q4_k_m, q4_1, q4_0, q3_k_m, q2_k, mxfp4_moe");
  EXPECT_EQ(export_type_names("gguf-lora"), "f32, f16, bf16");
  EXPECT_EQ(export_type("gguf", "q4_k_m").type, DType::kQ4K);
  EXPECT_THROW(export_type("merged", "q8_0"), UsageError);
}

}  // namespace
}  // namespace temper
