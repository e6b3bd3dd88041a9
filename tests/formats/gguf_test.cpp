#include "formats/gguf/gguf.h"

#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/random.h"
#include "quant/quantize.h"
#include "quant/type_choices.h"
#include "support/support.h"

namespace temper {
namespace {

constexpr std::array kBlockTypes{DType::kQ80, DType::kQ40, DType::kQ50, DType::kQ4K, DType::kQ5K,
                                 DType::kQ6K, DType::kQ41, DType::kQ51, DType::kQ3K, DType::kQ2K};

std::string_view raw_bytes(const HostTensor& tensor) {
  return {static_cast<const char*>(tensor.data), static_cast<size_t>(tensor.bytes())};
}

std::vector<float> block_values(const HostTensor& matrix, int64_t first_row = 0) {
  const int64_t rows = matrix.shape[0] - first_row;
  std::vector<float> values(rows * matrix.shape[1]);
  dequantize(matrix.type, matrix.data, matrix.shape[0], matrix.shape[1], first_row, rows, values.data());
  return values;
}

std::string gguf_refusal(const std::string& bytes) {
  const TemporaryFolder folder;
  return error_of([&] { read_gguf(folder.write("bad.gguf", bytes)); });
}

// blocks.gguf, with a number put `offset` bytes after the end of `marker`.
template <class T>
std::string blocks_with(std::string_view marker, size_t offset, T number) {
  std::string bytes = read_file(fixture("gguf/blocks.gguf"), kMiB);
  std::memcpy(&bytes.at(bytes.find(marker) + marker.size() + offset), &number, sizeof(T));
  return bytes;
}

TEST(Gguf, BlocksHaveTheValuesOfTheGgufPackageBitForBit) {
  const TensorMap tensors = read_gguf(fixture("gguf/blocks.gguf")).tensors;
  for (const DType type :
       types_where([](DType type) { return is_quantized(type) && traits_of(type).gguf_id; })) {
    const std::string name(name_of(type));
    const HostTensor& matrix = tensors.at(name);
    ASSERT_EQ(matrix.type, type);
    ASSERT_THAT(matrix.shape, ElementsAre(2, 256));
    const std::string_view wanted = raw_bytes(tensors.at(name + ".values"));
    EXPECT_TRUE(raw_bytes(HostTensor::from_floats(block_values(matrix), {512})) == wanted) << name;
    EXPECT_TRUE(raw_bytes(HostTensor::from_floats(block_values(matrix, 1), {256})) == wanted.substr(1024))
        << name;
  }
  for (const char* name : {"f16", "bf16"}) {
    EXPECT_THAT(tensors.at(name).shape, ElementsAre(1, 2, 3));
    EXPECT_THAT(tensors.at(name).to_floats(), ElementsAre(0, 1, 2, 3, 4, 5));
  }
}

TEST(Gguf, AStackOfQuantisedMatricesIsReadAndWritten) {
  const TensorMap tensors = read_gguf(fixture("gguf/blocks.gguf")).tensors;
  const HostTensor& stack = tensors.at("stack");
  EXPECT_THAT(stack.shape, ElementsAre(2, 2, 128));
  EXPECT_TRUE(stack.view() == tensors.at("mxfp4").view());
  const TemporaryFolder folder;
  GgufWriter writer(folder.path() / "x", {}, {{"w", stack.type, stack.shape}});
  writer.write({stack.type, {4, 128}, stack.data});
  writer.commit();
  const HostTensor again = read_gguf(folder.path() / "x").tensors.at("w");
  EXPECT_TRUE(again.shape == stack.shape && again.view() == stack.view());
}

TEST(Gguf, ReadsEveryTypeOfValue) {
  const GgufMetadata metadata = read_gguf_metadata(fixture("gguf/blocks.gguf"));
  const std::map<std::string, int64_t> numbers{
      {"uint8", 200},         {"int8", -100},         {"uint16", 60000},     {"int16", -30000},
      {"uint32", 4000000000}, {"int32", -2000000000}, {"uint64", 1LL << 40}, {"int64", -(1LL << 40)}};
  for (const auto& [key, number] : numbers) {
    EXPECT_EQ(metadata.whole_number(key), number);
    const bool fits = std::abs(number) <= INT32_MAX;
    EXPECT_EQ(metadata.values.at(key + "s"), fits ? GgufValue(std::vector<int32_t>(2, number)) : GgufValue());
  }
  EXPECT_EQ(metadata.at<float>("float32"), 0.25F);
  EXPECT_THAT(metadata.at<std::vector<float>>("float64s"), ElementsAre(-1.5F, -1.5F));
  EXPECT_TRUE(metadata.at<bool>("bool"));
  EXPECT_THAT(metadata.at<std::vector<std::string>>("strings"), ElementsAre("naïve", "naïve"));
  EXPECT_EQ(metadata.find<float>("absent"), nullptr);
  EXPECT_EQ(error_of([&] { metadata.whole_number("string"); }),
            R"(expected "string" to be a whole number, found a string)");
}

TEST(Gguf, AnotherTypeIsRefusedByNameButLeavesTheMetadataReadable) {
  EXPECT_THAT(error_of([] { read_gguf(fixture("gguf/tq1_0.gguf")); }),
              AllOf(HasSubstr("tq1_0.gguf: tensor \"w\""), HasSubstr("found TQ1_0")));
  EXPECT_EQ(read_gguf_metadata(fixture("gguf/tq1_0.gguf")).at<std::string>("general.architecture"), "llama");
}

TEST(Gguf, ALyingSizeIsRefused) {
  constexpr uint64_t kHuge = uint64_t{1} << 60;
  EXPECT_THAT(gguf_refusal(blocks_with("GGUF", 4, kHuge)), HasSubstr("at most 65536 tensors"));
  EXPECT_THAT(gguf_refusal(blocks_with("GGUF", 12, kHuge)), HasSubstr("at most 65536 keys"));
  EXPECT_THAT(gguf_refusal(blocks_with("GGUF", 20, kHuge)), HasSubstr("a name of at most"));
  EXPECT_THAT(gguf_refusal(blocks_with("strings", 8, kHuge)), HasSubstr("cut short or damaged"));
  EXPECT_THAT(gguf_refusal(blocks_with("strings", 16, kHuge)), HasSubstr("cut short or damaged"));
  EXPECT_THAT(gguf_refusal(blocks_with("q8_0", 0, uint32_t{1000})), HasSubstr("at most 4 dimensions"));
  EXPECT_THAT(gguf_refusal(blocks_with("q8_0", 4, kHuge)), HasSubstr("2^48"));
  EXPECT_THAT(gguf_refusal(blocks_with("q8_0", 4, uint64_t{48})), HasSubstr("blocks of 32"));
  EXPECT_THAT(gguf_refusal(blocks_with("q8_0", 12, uint64_t{1} << 30)), HasSubstr("truncated"));
  EXPECT_THAT(gguf_refusal(blocks_with("q8_0", 24, kHuge)), HasSubstr("expected it at offset"));
  EXPECT_THAT(gguf_refusal(blocks_with("general.alignment", 4, uint32_t{0})), HasSubstr("power of two"));
}

TEST(Gguf, OtherFilesAreToldApart) {
  EXPECT_THAT(gguf_refusal(""), HasSubstr("not a GGUF file"));
  EXPECT_THAT(gguf_refusal("<!DOCTYPE html>"), HasSubstr("found \"<!DO\""));
  EXPECT_THAT(gguf_refusal("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("git lfs pull"));
  EXPECT_THAT(gguf_refusal(blocks_with("GGUF", 0, uint32_t{1})), HasSubstr("version 2 or 3, found 1"));
  EXPECT_THAT(gguf_refusal(blocks_with("GGUF", 0, uint32_t{3} << 24)), HasSubstr("big-endian"));
  const TemporaryFolder folder;
  EXPECT_TRUE(is_gguf_file(folder.write("sha256-0123", "GGUF")));
  EXPECT_FALSE(is_gguf_file(folder.write("config.json", "{}")));
  EXPECT_FALSE(is_gguf_file(folder.path()));
}

TEST(Gguf, ASplitModelIsReadFromAnyPartAndNeedsThemAll) {
  const char* first = "split-00001-of-00002.gguf";
  const char* second = "split-00002-of-00002.gguf";
  for (const char* name : {first, second}) {
    const GgufFile file = read_gguf(fixture("gguf") / name);
    EXPECT_EQ(file.tensors.size(), 3);
    EXPECT_THAT(file.tensors.at("t2").to_floats(), ElementsAre(2, 2, 2));
    EXPECT_EQ(file.metadata.at<std::string>("general.architecture"), "llama");
  }
  const TemporaryFolder folder;
  const std::string bytes = read_file(fixture("gguf") / first, kMiB);
  const Path file = folder.write(first, bytes);
  EXPECT_THAT(error_of([&] { read_gguf(file); }), HasSubstr(fmt::format("{}: cannot open", second)));
  folder.write(second, bytes);
  EXPECT_THAT(error_of([&] { read_gguf(file); }), HasSubstr("expected part 2 of 2"));
  EXPECT_THAT(gguf_models_in(folder.path()), ElementsAre(file));
  EXPECT_THAT(gguf_refusal(bytes), HasSubstr("found part 1 of 2"));
}

TEST(Gguf, AnUnfinishedFileNeverAppears) {
  const TemporaryFolder folder;
  {
    const GgufWriter writer(folder.path() / "x.gguf", {}, {{"w", DType::kF32, {2}}});
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

HostTensor bell_shaped(int64_t rows, int64_t cols, float scale = 0.02F) {
  Random random(1);
  std::vector<float> values(rows * cols);
  for (float& value : values)
    value = random.symmetric(scale) + random.symmetric(scale) + random.symmetric(scale);
  return HostTensor::from_floats(std::move(values), {rows, cols});
}

double rounding_error(const HostTensor& matrix, DType type) {
  const std::vector<float> wanted = matrix.to_floats();
  const std::vector<float> values = block_values(quantize(matrix, type));
  double error = 0, size = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    error += std::pow(double{values[i]} - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  return std::sqrt(error / size);
}

// Plain rounding to b bits over the range of 32 such values errs by about 1.3 / 2^b of their size.
TEST(GgufQuantize, ErrsLessThanPlainRounding) {
  constexpr std::array kBits{8, 4, 5, 4, 5, 6, 4, 5, 3, 2};
  for (size_t i = 0; i < kBlockTypes.size(); ++i) {
    for (const float scale : {0.02F, 3000.0F})
      EXPECT_LT(rounding_error(bell_shaped(11, 768, scale), kBlockTypes[i]), 1.3 / (1 << kBits[i])) << i;
  }
}

TEST(GgufQuantize, KeepsZerosConstantsAndLoneValues) {
  for (const DType type : kBlockTypes) {
    for (const float tiny : {0.0F, 1e-30F})
      EXPECT_EQ(block_values(quantize(bell_shaped(1, 256, tiny), type)), std::vector<float>(256, 0));
    for (const float value : {0.5F, -0.5F, 65504.0F, -65504.0F}) {
      std::vector<float> values(512, value);
      std::fill(values.begin() + 257, values.end(), 0.0F);
      EXPECT_LT(rounding_error(HostTensor::from_floats(values, {2, 256}), type), 2e-3)
          << name_of(type) << " " << value;
    }
  }
}

TEST(GgufQuantize, Mxfp4KeepsValuesThatItHolds) {
  const HostTensor weights = bell_shaped(11, 768);
  EXPECT_LT(rounding_error(weights, DType::kMxfp4), 0.115);
  const HostTensor held =
      HostTensor::from_floats(block_values(quantize(weights, DType::kMxfp4)), weights.shape);
  EXPECT_EQ(rounding_error(held, DType::kMxfp4), 0);
}

TEST(GgufQuantize, TheBytesDoNotDependOnTheThreads) {
  const HostTensor matrix = bell_shaped(1025, 768);
  for (const DType type : kBlockTypes)
    EXPECT_TRUE(raw_bytes(quantize(matrix, type, 1)) == raw_bytes(quantize(matrix, type, 3)));
}

TEST(GgufQuantize, RefusesWhatBlocksCannotHold) {
  EXPECT_THAT(error_of([] { quantize(bell_shaped(8, 96), DType::kQ4K); }),
              HasSubstr("multiple of 256 values, found 96"));
  EXPECT_THAT(error_of([] { quantize(bell_shaped(1, 32, 1e6), DType::kQ80); }), HasSubstr("at most 65504"));
  EXPECT_THAT(error_of([] { quantize(bell_shaped(1, 32, NAN), DType::kQ40); }), HasSubstr("finite"));
}

#if __has_include(<rapidcheck.h>)
TEST(Gguf, WhatIsWrittenIsRead) {
  const TemporaryFolder folder;
  EXPECT_TRUE(rc::check([&] {
    using rc::gen::arbitrary;
    const GgufMetadata metadata{{{"a", *arbitrary<bool>()},
                                 {"b", *arbitrary<uint32_t>()},
                                 {"c", *arbitrary<int64_t>()},
                                 {"d", *arbitrary<float>()},
                                 {"e", *arbitrary<std::string>()},
                                 {"f", *arbitrary<std::vector<int32_t>>()},
                                 {"g", *arbitrary<std::vector<float>>()},
                                 {"h", *arbitrary<std::vector<std::string>>()}}};
    const std::vector<HostTensor> tensors{
        bell_shaped(*rc::gen::inRange(1, 5), *rc::gen::inRange(1, 20)),
        quantize(bell_shaped(*rc::gen::inRange(1, 3), 256), *rc::gen::elementOf(kBlockTypes))};
    GgufWriter writer(folder.path() / "x", metadata,
                      {{"1", tensors[0].type, tensors[0].shape}, {"0", tensors[1].type, tensors[1].shape}});
    for (const HostTensor& tensor : tensors) writer.write(tensor);
    writer.commit();
    const GgufFile file = read_gguf(folder.path() / "x");
    RC_ASSERT((file.metadata.values == metadata.values ? 1 : 0) == 1);
    RC_ASSERT(raw_bytes(file.tensors.at("1")).compare(raw_bytes(tensors[0])) == 0);
    RC_ASSERT(block_values(file.tensors.at("0")) == block_values(tensors[1]));
  }));
}

TEST(Gguf, ADamagedHeaderIsRefusedOrStaysWithinTheFile) {
  const TemporaryFolder folder;
  const std::string whole = read_file(fixture("gguf/blocks.gguf"), kMiB);
  EXPECT_TRUE(rc::check([&] {
    std::string bytes = whole;
    bytes[*rc::gen::resize(100, rc::gen::inRange(0, 1500))] = *rc::gen::arbitrary<char>();
    if (*rc::gen::arbitrary<bool>())
      bytes.resize(*rc::gen::resize(100, rc::gen::inRange<size_t>(0, bytes.size())));
    const Path file = folder.write("damaged", bytes);
    try {
      for (const auto& [name, tensor] : read_gguf(file).tensors)
        RC_ASSERT(bytes.find(raw_bytes(tensor)) != std::string::npos);
    } catch (const Error& error) {
      const std::string message = error.what();
      RC_ASSERT(message.starts_with(file.string()) && message.find('\n') == std::string::npos);
    }
  }));
}
#endif

}  // namespace
}  // namespace temper
