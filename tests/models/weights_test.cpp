#include "checkpoints/weights.h"

#include <cmath>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "quant/quantize.h"
#include "support/support.h"

namespace temper {
namespace {

using enum DType;

constexpr const char* kState = "weight.quant_state.bitsandbytes__nf4";

template <class Values>
HostTensor tensor_of(DType type, Values values) {
  const auto owner = std::make_shared<const Values>(std::move(values));
  return {type, {std::ssize(*owner)}, owner->data(), owner};
}

std::string text_of(const HostTensor& tensor) {
  return {static_cast<const char*>(tensor.data), static_cast<size_t>(tensor.bytes())};
}

std::vector<float> last_rows(const HostTensor& matrix, int64_t count) {
  std::vector<float> values(count * matrix.shape[1]);
  dequantize(matrix.type, matrix.data, matrix.shape[0], matrix.shape[1], matrix.shape[0] - count, count,
             values.data());
  return values;
}

class Bitsandbytes : public ::testing::Test {
 protected:
  // The tensors of one of the fixture's modules, under another module's name.
  TensorMap parts_of(const std::string& example, const std::string& module = "q_proj") const {
    TensorMap parts;
    const std::string prefix = example + "_proj.";
    for (const auto& [name, tensor] : stored) {
      if (name.starts_with(prefix)) parts[module + "." + name.substr(prefix.size())] = tensor;
    }
    return parts;
  }

  static HostTensor load(TensorMap parts, const std::vector<int64_t>& shape = {100, 172},
                         const std::string& name = "q_proj.weight") {
    const auto weights = stored_weights(std::move(parts), "folder");
    const DType promised = weights->type_of(name);
    HostTensor matrix = weights->take(name, shape);
    EXPECT_EQ(matrix.type, promised);
    weights->finish();
    return matrix;
  }

  static std::string refusal_of(const TensorMap& parts, const std::vector<int64_t>& shape = {100, 172}) {
    std::string message = error_of([&] { load(parts, shape); });
    EXPECT_THAT(message, AllOf(::testing::StartsWith("folder: "), HasSubstr("q_proj.")));
    return message;
  }

  TensorMap with_state(const std::string& text) const {
    TensorMap parts = parts_of("large.nested");
    parts.at(state) = tensor_of(kU8, text);
    return parts;
  }

  const TensorMap stored = read_safetensors(fixture("bitsandbytes/vectors.safetensors"));
  const std::string state = std::string("q_proj.") + kState;
  const std::string state_text = text_of(parts_of("large.nested").at(state));
};

TEST_F(Bitsandbytes, FourBitMatricesHaveExactlyTheValuesThatItDecodes) {
  const std::vector<std::pair<std::string, DType>> examples{
      {"large.nested", kNF4}, {"large.single", kNF4Single}, {"large.fp4_in_bf16", kNF4},
      {"edges.nested", kNF4}, {"edges.single", kNF4Single}, {"halves.wide", kNF4Single}};
  for (const auto& [example, type] : examples) {
    const HostTensor matrix = load(parts_of(example), stored.at(example.substr(0, example.find('.'))).shape);
    ASSERT_EQ(matrix.type, type) << example;
    const HostTensor& wanted = stored.at(example + ".last_rows");
    EXPECT_EQ(last_rows(matrix, wanted.shape[0]), wanted.to_floats()) << example;
  }
}

TEST_F(Bitsandbytes, EightBitMatricesLoadWithOrWithoutTheirFormat) {
  TensorMap parts = parts_of("large.int8");
  const HostTensor matrix = load(parts);
  ASSERT_EQ(matrix.type, kInt8);
  // bitsandbytes multiplies by the row's largest magnitude before it divides by 127.
  EXPECT_THAT(last_rows(matrix, 6),
              ::testing::Pointwise(::testing::FloatEq(), stored.at("large.int8.last_rows").to_floats()));
  EXPECT_EQ(text_of(matrix), text_of(quantize(stored.at("large"), kInt8)));
  parts.at("q_proj.weight_format").data = "\2";
  EXPECT_THAT(refusal_of(parts), HasSubstr("weight_format should be 0"));
  parts.erase("q_proj.weight_format");
  EXPECT_EQ(text_of(load(parts)), text_of(matrix));
}

TEST_F(Bitsandbytes, OtherModulesKeepTheirFloats) {
  TensorMap parts = parts_of("large.nested");
  parts["k_proj.weight"] = stored.at("halves");
  const auto weights = stored_weights(parts, "folder");
  EXPECT_EQ(weights->type_of("k_proj.weight"), kF16);
  EXPECT_TRUE(is_float(weights->type_of("v_proj.weight")));
  EXPECT_EQ(weights->take("k_proj.weight", {3, 509}).data, stored.at("halves").data);
  EXPECT_THAT(error_of([&] { weights->finish(); }), HasSubstr("q_proj.weight"));
}

TEST_F(Bitsandbytes, TypesAreFoundWithoutReadingValues) {
  for (const auto& [example, type] : {std::pair("large.nested", kNF4), std::pair("large.int8", kInt8)}) {
    TensorMap parts = parts_of(example);
    for (auto& [name, part] : parts) part.data = nullptr;
    EXPECT_EQ(stored_weights(parts, "folder")->type_of("q_proj.weight"), type);
  }
}

TEST_F(Bitsandbytes, AnyMatrixStaysQuantisedButTheHeadAndTheEmbeddings) {
  EXPECT_EQ(load(parts_of("large.nested", "conv.w1"), {100, 172}, "conv.w1.weight").type, kNF4);
  for (const std::string module : {kHeadModule, kEmbeddingModule}) {
    const std::vector<float> table =
        load(parts_of("large.nested", module), {100, 172}, module + ".weight").to_floats();
    EXPECT_EQ(std::vector(table.end() - 6 * 172, table.end()),
              stored.at("large.nested.last_rows").to_floats());
  }
}

TEST_F(Bitsandbytes, NothingElseMayBeQuantisedOrHoldBytes) {
  for (const char* example : {"large.nested", "large.int8", "large.fp4_in_bf16"}) {
    for (const std::string module : {"base_model.model.lm_head", "q_proj.lora_A"}) {
      const auto weights = stored_weights(parts_of(example, module), "folder");
      EXPECT_TRUE(is_float(weights->type_of(module + ".weight")));
      EXPECT_THAT(error_of([&] { weights->take(module + ".weight", {100, 172}); }),
                  AllOf(HasSubstr(module), HasSubstr("calls for floats")));
    }
    EXPECT_THAT(refusal_of(parts_of(example), {17200}), HasSubstr("calls for floats"));
  }
  EXPECT_THAT(refusal_of({{"q_proj.weight", {kU8, {100, 172}, stored.at("large").data}}}),
              HasSubstr("is u8[100, 172]"));
}

TEST_F(Bitsandbytes, APartThatIsMissingShortOrOfAnotherTypeIsRefusedByName) {
  for (const char* example : {"large.nested", "large.single", "large.int8"}) {
    for (const auto& [name, part] : parts_of(example)) {
      if (name.ends_with("weight_format")) continue;
      SCOPED_TRACE(name);
      TensorMap parts = parts_of(example);
      --parts.at(name).shape[0];
      EXPECT_THAT(refusal_of(parts), HasSubstr(name));
      parts.at(name) = {kI32, {1}, part.data};
      EXPECT_THAT(refusal_of(parts), HasSubstr(name));
      parts.erase(name);
      EXPECT_THAT(refusal_of(parts), HasSubstr(name + " is missing"));
    }
  }
}

TEST_F(Bitsandbytes, WhatCannotBeRepresentedOrIsBrokenIsRefused) {
  EXPECT_THAT(refusal_of(parts_of("halves.narrow"), {3, 509}), HasSubstr("a multiple of 64, but is 32"));
  EXPECT_THAT(refusal_of(parts_of("large.nested"), {172, 100}), HasSubstr("[172, 100], but is [100,172]"));
  EXPECT_THAT(refusal_of(with_state("{")), HasSubstr("not valid JSON"));
  EXPECT_THAT(refusal_of(with_state("[]")), HasSubstr("found array"));
  for (const std::string keys :
       {R"("quant_type": "fp4")", R"("nested_blocksize": 64)", R"("nested_dtype": "float16")",
        R"("nested_offset": 1e300)", R"("nested_offset": null)", R"("rotation": 1)"}) {
    Json json = Json::parse(state_text);
    json.update(Json::parse("{" + keys + "}"));
    EXPECT_THAT(refusal_of(with_state(json.dump())), HasSubstr(keys.substr(0, keys.find(':'))));
  }
  TensorMap parts = parts_of("large.nested");
  parts.at("q_proj.weight.nested_absmax") = HostTensor::from_floats({1, INFINITY}, {2});
  EXPECT_THAT(refusal_of(parts), HasSubstr("nested_absmax should hold finite numbers"));
}

#if __has_include(<rapidcheck.h>)
TEST_F(Bitsandbytes, AnyShapeAndBlockSizeFollowsTheFormula) {
  EXPECT_TRUE(rc::check([&] {
    const int64_t rows = *rc::gen::inRange(1, 300);
    const int64_t cols = *rc::gen::resize(100, rc::gen::inRange(1, 400));
    const int64_t block = 64 << *rc::gen::inRange(0, 4);
    const auto bytes = [](int64_t count) {
      std::vector<uint8_t> values(count);
      for (int64_t i = 0; i < count; ++i) values[i] = static_cast<uint8_t>(i * 37 % 251);
      return values;
    };
    const std::vector<uint8_t> codes = bytes(ceil_div(rows * cols, 2));
    const std::vector<uint8_t> scales = bytes(ceil_div(rows * cols, block));
    std::vector<float> groups(ceil_div(std::ssize(scales), 256));
    for (size_t i = 0; i < groups.size(); ++i) groups[i] = static_cast<float>(1 << i);  // products are exact
    Json json = Json::parse(state_text);
    json.update({{"shape", {rows, cols}}, {"blocksize", block}, {"nested_offset", 0.25}});
    TensorMap parts = with_state(json.dump());
    parts.at("q_proj.weight") = tensor_of(kU8, codes);
    parts.at("q_proj.weight.absmax") = tensor_of(kU8, scales);
    parts.at("q_proj.weight.nested_absmax") = tensor_of(kF32, groups);

    const std::vector<float> table = parts.at("q_proj.weight.quant_map").to_floats();
    const std::vector<float> scale_table = parts.at("q_proj.weight.nested_quant_map").to_floats();
    std::vector<float> wanted(rows * cols);
    for (int64_t i = 0; i < rows * cols; ++i) {
      const float scale = scale_table[scales[i / block]] * groups[i / block / 256] + 0.25F;
      wanted[i] = table[i % 2 == 0 ? codes[i / 2] / 16 : codes[i / 2] % 16] * scale;
    }
    const bool same = last_rows(load(parts, {rows, cols}), rows) == wanted;
    RC_ASSERT(same);
  }));
}

TEST_F(Bitsandbytes, ADamagedStateLoadsFiniteValuesOrGivesOneLine) {
  EXPECT_TRUE(rc::check([&] {
    std::string text = state_text;
    const size_t at = *rc::gen::resize(100, rc::gen::inRange<size_t>(0, text.size()));
    text.replace(at, *rc::gen::inRange(0, 3), *rc::gen::inRange(0, 12),
                 *rc::gen::oneOf(rc::gen::elementOf(std::string("0123456789-e,[]{}\"\n")),
                                 rc::gen::arbitrary<char>()));
    try {
      for (const float value : last_rows(load(with_state(text)), 2)) RC_ASSERT(std::isfinite(value));
    } catch (const Error& error) {
      const std::string message = error.what();
      RC_ASSERT(message.starts_with("folder: the tensor q_proj.weight") &&
                message.find('\n') == std::string::npos);
    }
  }));
}
#endif

TEST(RandomWeights, DifferBetweenMatricesAndRepeatWithTheSeed) {
  const auto weights = random_weights(1);
  const HostTensor first = weights->take("a", {100, 172});
  const std::string before = text_of(first);
  std::set<std::string> seen{before};
  for (int i = 0; i < 40; ++i) seen.insert(text_of(weights->take("a", {100, 172})));
  EXPECT_EQ(seen.size(), 41);
  EXPECT_EQ(text_of(first), before);
  EXPECT_EQ(text_of(random_weights(1)->take("a", {100, 172})), before);
  EXPECT_NE(text_of(random_weights(2)->take("a", {100, 172})), before);
  double squares = 0;
  for (const float value : first.to_floats()) squares += value * value;
  EXPECT_NEAR(std::sqrt(squares / 17200), 0.02, 0.001);
}

// The CPU keeps the embeddings, and drops each matrix that it quantises.
TEST(RandomWeights, ReuseTheMemoryOfDroppedMatricesAndHaveTheSameValuesAsKeptOnes) {
  const std::vector<int64_t> shape{2500, 2048};
  const auto keeping = random_weights(1), dropping = random_weights(1);
  std::vector<HostTensor> kept{dropping->take("a", shape), keeping->take("a", shape)};
  std::vector<uintptr_t> places;
  for (int i = 0; i < 3; ++i) {
    kept.push_back(keeping->take("a", shape));
    EXPECT_FALSE(are_equal(kept.back(), kept[i + 1]));
    const HostTensor dropped = dropping->take("a", shape);
    EXPECT_TRUE(are_equal(dropped, kept.back()));
    places.push_back(reinterpret_cast<uintptr_t>(dropped.data));
  }
  EXPECT_LT(places.back() - places.front(), kept[0].bytes());
  EXPECT_NE(kept[2].owner, kept[3].owner);
}

}  // namespace
}  // namespace temper
