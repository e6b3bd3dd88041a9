#include "formats/safetensors.h"

#include <array>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/integers.h"
#include "support/support.h"

namespace temper {
namespace {

std::string length_field(uint64_t length) {
  const auto bytes = std::bit_cast<std::array<char, 8>>(length);
  return {bytes.begin(), bytes.end()};
}

std::string file_with(const std::string& header, size_t data_bytes) {
  return length_field(header.size()) + header + std::string(data_bytes, '\0');
}

std::string entry(std::string_view name, std::string_view shape, std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"F32","shape":{},"data_offsets":{}}})", name, shape, offsets);
}

std::string stored_bytes_of(const HostTensor& tensor) {
  return {static_cast<const char*>(tensor.data), static_cast<size_t>(tensor.bytes())};
}

class Safetensors : public ::testing::Test {
 protected:
  std::string refusal_of(const std::string& bytes) {
    const Path file = folder.write("bad.safetensors", bytes);
    std::string message = error_of([&] { read_safetensors(file); });
    EXPECT_THAT(message, ::testing::StartsWith(file.string()));
    return message;
  }

  TemporaryFolder folder;
  const Path sample = fixture("safetensors/types.safetensors");
  const std::string sample_bytes = read_file(sample, kMiB);
};

TEST_F(Safetensors, ReadsWhatPythonWrote) {
  const TensorMap tensors = read_safetensors(sample);
  EXPECT_EQ(tensors.size(), 7);
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    const HostTensor& tensor = tensors.at(std::string(name_of(type)));
    EXPECT_EQ(tensor.type, type);
    EXPECT_THAT(tensor.shape, ElementsAre(2, 3));
    EXPECT_THAT(tensor.to_floats(), ElementsAre(0.0F, 1.0F, -2.5F, 0.15625F, 1024.0F, -0.001953125F));
  }
  std::array<int32_t, 3> integers{};
  ASSERT_EQ(tensors.at("i32").bytes(), sizeof(integers));
  std::memcpy(integers.data(), tensors.at("i32").data, sizeof(integers));
  EXPECT_THAT(integers, ElementsAre(-1, 0, INT32_MAX));
  EXPECT_THAT(tensors.at("scalar").to_floats(), ElementsAre(7.0F));
  EXPECT_THAT(tensors.at("empty").shape, ElementsAre(0, 4));
  EXPECT_THAT(tensors.at("odd \"name\" é").to_floats(), ElementsAre(1.0F, 1.0F, 1.0F));
}

TEST_F(Safetensors, WritesTheSameBytesAsPython) {
  write_safetensors(folder.path() / "copy", read_safetensors(sample));
  EXPECT_EQ(read_file(folder.path() / "copy", kMiB), sample_bytes);
}

TEST_F(Safetensors, TensorOutlivesItsMapAndARewriteOfItsFile) {
  const Path file = folder.write("model.safetensors", sample_bytes);
  const HostTensor scalar = read_safetensors(file).at("scalar");
  write_safetensors(file, {{"other", HostTensor::from_floats({1.0F}, {1})}});
  EXPECT_THAT(scalar.to_floats(), ElementsAre(7.0F));
}

TEST_F(Safetensors, ReleasingPagesKeepsTheValuesWhereverTheyLie) {
  const std::vector<float> values(100000, 3.0F);
  const HostTensor on_heap = HostTensor::from_floats(values, {100000});
  write_safetensors(folder.path() / "file", {{"a", on_heap}, {"b", on_heap}});
  const TensorMap mapped = read_safetensors(folder.path() / "file");
  for (const HostTensor& tensor :
       {on_heap, mapped.at("a"), mapped.at("b"), {DType::kF32, {100000}, values.data()}}) {
    release_pages(tensor);
    EXPECT_TRUE(tensor.to_floats() == std::vector<float>(100000, 3.0F));
  }
}

#ifdef __linux__
TEST_F(Safetensors, ReleasedPagesAreNotResident) {
  const Path file = folder.path() / "large";
  write_safetensors(file, {{"a", HostTensor::from_floats(std::vector<float>(kMiB, 1.0F), {kMiB})}});
  const auto resident_kib = [&] {
    const std::string maps = read_file("/proc/self/smaps", 64 * kMiB);
    return std::stoll(maps.substr(maps.find("\nRss:", maps.find(file.string())) + 5));
  };
  const HostTensor tensor = read_safetensors(file).at("a");
  EXPECT_EQ(tensor.to_floats().back(), 1.0F);
  EXPECT_GE(resident_kib(), 4096);
  release_pages(tensor);
  EXPECT_EQ(resident_kib(), 0);
}
#endif

TEST_F(Safetensors, RefusesAnotherTypeByTheTensorsName) {
  EXPECT_THAT(error_of([] { read_safetensors(fixture("safetensors/i64.safetensors")); }),
              AllOf(HasSubstr("i64.safetensors"), HasSubstr("\"positions\""), HasSubstr("\"I64\"")));
}

TEST_F(Safetensors, SaysHowMuchOfATruncatedFileIsThere) {
  const size_t size = sample_bytes.size();
  EXPECT_THAT(refusal_of(sample_bytes.substr(0, size - 5)),
              HasSubstr(fmt::format("truncated: wanted {} bytes, found {}", size, size - 5)));
  EXPECT_THAT(refusal_of(length_field(100) + "{"), HasSubstr("truncated: wanted 108 bytes, found 9"));
  EXPECT_THAT(refusal_of(""), HasSubstr("truncated: wanted 8 bytes, found 0"));
  EXPECT_THAT(refusal_of(sample_bytes + "x"), HasSubstr(fmt::format("{} bytes, found {}", size, size + 1)));
}

TEST_F(Safetensors, RecognisesOtherKindsOfFile) {
  EXPECT_THAT(refusal_of("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
              HasSubstr("git lfs pull"));
  EXPECT_THAT(refusal_of("<!DOCTYPE html><html></html>"), HasSubstr("not a safetensors file"));
  EXPECT_THAT(refusal_of(length_field(UINT64_MAX) + "{}"), HasSubstr("not a safetensors file"));
}

TEST_F(Safetensors, RefusesAHeaderThatIsMalformedOrLies) {
  const std::string a = entry("a", "[2]", "[0,8]");
  const std::vector<std::pair<std::string, std::string>> cases{
      {"\"a\"", "not valid JSON"},
      {"\"a\":" + std::string(1000, '['), "nested"},
      {R"("a\nb":3)", R"(tensor "a\nb": expected an object)"},
      {R"("a":{"shape":[2],"data_offsets":[0,8]})", "\"dtype\""},
      {entry("a", "2", "[0,8]"), "\"shape\" to be a list"},
      {entry("a", "[2,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]", "[0,8]"), "at most 16"},
      {entry("a", "[-2]", "[0,8]"), "found -2"},
      {entry("a", "[2.5]", "[0,8]"), "found 2.5"},
      {entry("a", "[3]", "[0,8]"), "takes 12 bytes"},
      {entry("a", "[2]", "[8,0]"), "data_offsets are [8, 0]"},
      {entry("a", "[2]", "[0]"), "data_offsets are [0]"},
      {entry("a", "[2]", "[18446744073709551608,0]"), "found 18446744073709551608"},
      {entry("a", "[4294967296,4294967296]", "[0,0]"), "overflows"},
      {entry("a", "[4294967296,4294967296,0]", "[0,0]"), "overflows"},
      {entry("a", "[1099511627776]", "[0,4398046511104]"), "truncated"},
      {entry("a", "[1]", "[4,8]"), "expected it at offset 0, found 4"},
      {a + "," + entry("b", "[1]", "[4,8]"), R"(tensors "a" and "b" overlap)"},
      {a + "," + entry("a", "[1,2]", "[0,8]"), R"(tensor "a" is listed twice)"},
  };
  for (const auto& [entries, message] : cases)
    EXPECT_THAT(refusal_of(file_with("{" + entries + "}", 8)), HasSubstr(message)) << entries;
  EXPECT_THAT(refusal_of(file_with("[]", 0)), HasSubstr("found array"));
}

#if __has_include(<rapidcheck.h>)
TEST_F(Safetensors, AnyTensorsSurviveWritingAndReading) {
  EXPECT_TRUE(rc::check([&] {
    TensorMap written;
    for (int i = *rc::gen::inRange(0, 5); i > 0; --i) {
      HostTensor tensor{.type = static_cast<DType>(*rc::gen::inRange(0, 6))};
      tensor.shape.resize(*rc::gen::inRange(0, 4));
      for (int64_t& extent : tensor.shape) extent = *rc::gen::inRange(0, 5);
      const auto bytes = std::make_shared<std::string>(
          *rc::gen::container<std::string>(tensor.bytes(), rc::gen::arbitrary<char>()));
      tensor.data = bytes->data();
      tensor.owner = bytes;
      written[*rc::gen::container<std::string>(rc::gen::inRange<char>(0, 127))] = tensor;
    }
    write_safetensors(folder.path() / "random", written);
    const TensorMap read = read_safetensors(folder.path() / "random");
    RC_ASSERT(read.size() == written.size());
    for (const auto& [name, tensor] : written) {
      const HostTensor& copy = read.at(name);
      RC_ASSERT(copy.type == tensor.type && copy.shape == tensor.shape);
      RC_ASSERT(stored_bytes_of(copy) == stored_bytes_of(tensor));
      RC_ASSERT(reinterpret_cast<uintptr_t>(copy.data) % size_of(copy.type) == 0U);
    }
  }));
}

TEST_F(Safetensors, ADamagedFileIsRefusedInOneLineOrStaysInBounds) {
  EXPECT_TRUE(rc::check([&] {
    std::string bytes = sample_bytes;
    const size_t at = *rc::gen::resize(100, rc::gen::inRange<size_t>(0, bytes.size()));
    bytes[at] =
        *rc::gen::oneOf(rc::gen::elementOf(std::string("0123456789-,[]{}\"\n")), rc::gen::arbitrary<char>());
    const Path file = folder.write("damaged", bytes);
    try {
      for (const auto& [name, tensor] : read_safetensors(file))
        RC_ASSERT(bytes.find(stored_bytes_of(tensor)) != std::string::npos);
    } catch (const Error& error) {
      const std::string message = error.what();
      RC_ASSERT(message.starts_with(file.string()) && message.find('\n') == std::string::npos);
    }
  }));
}
#endif

}  // namespace
}  // namespace temper
