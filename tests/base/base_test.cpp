#include <cmath>

#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "quant/dtype.h"
#include "support/support.h"

namespace temper {
namespace {

TEST(DType, EveryF16HasItsValue) {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10;
    const double value =
        exponent == 0 ? std::ldexp(bits, -24) : std::ldexp(1024 + (bits & 1023), exponent - 25);
    ASSERT_EQ(f16_to_float(bits), value);
    ASSERT_EQ(f16_to_float(bits | 0x8000), -value);
  }
  EXPECT_EQ(f16_to_float(0xfc00), -INFINITY);
  EXPECT_TRUE(std::isnan(f16_to_float(0x7c01)));
}

TEST(DType, Bf16RoundsToNearestEven) {
  const auto rounded = [](float value) { return bf16_to_float(float_to_bf16(value)); };
  EXPECT_EQ(rounded(257), 256);
  EXPECT_EQ(rounded(259), 260);
  EXPECT_EQ(rounded(-257.01F), -258);
  EXPECT_TRUE(std::isnan(rounded(std::bit_cast<float>(0x7f800001))));
}

TEST(Files, AnUnfinishedWriteLeavesTheOldFileAndNothingElse) {
  const TemporaryFolder folder;
  const Path path = folder.write("file", "old");
  AtomicFile(path).write("new");
  EXPECT_EQ(read_file(path, 3), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
  EXPECT_THAT(error_of([&] { read_file(path, 2); }), HasSubstr("limit"));
  EXPECT_THAT(error_of([&] { read_file(folder.path(), 2); }), HasSubstr("directory"));
}

TEST(Files, ATemporaryFileIsKnownByItsName) {
  const TemporaryFolder folder;
  const AtomicFile unfinished(folder.path() / "a.png");
  EXPECT_TRUE(AtomicFile::is_temporary(entries_of(folder.path()).at(0)));
  for (const char* name : {"a.png", "a.png.tmp", "a.png.old-1.tmp", "a.1-2.tmp.png", "a.1-2.tmp/b"})
    EXPECT_FALSE(AtomicFile::is_temporary(name)) << name;
}

TEST(Json, ErrorsHaveTheLineAndLimitsAreKept) {
  EXPECT_THAT(error_of([] { parse_json("{\n\"a\": 1,\n}", "file", 10); }),
              HasSubstr("file:12: not valid JSON"));
  EXPECT_THAT(error_of([] { parse_json(std::string(100000, '['), "file"); }), HasSubstr("nested"));
  EXPECT_EQ(parse_json("\xef\xbb\xbf\"\\\"" + std::string(200, '[') + "\"", "file").get<std::string>().size(),
            201);
  std::string wide = "{";
  for (int key = 0; key <= kMaxOrderedKeys; ++key) wide += "\"" + std::to_string(key) + "\": {},";
  wide.back() = '}';
  EXPECT_THAT(error_of([&] { parse_json(wide, "file"); }), HasSubstr("keys"));
  EXPECT_EQ(parse_json<SortedJson>(wide, "file").size(), kMaxOrderedKeys + 1);
}

// Stored runs rely on a seed meaning the same for ever. Seed 0 is SplitMix64's published sequence.
TEST(Random, IsSplitMix64) {
  Random random(0);
  EXPECT_EQ(random.next(), 0xe220a8397b1dcdafULL);
  EXPECT_EQ(random.next(), 0x6e789e6aa1b965f4ULL);
}

TEST(Log, FormatsSizesAndTimes) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(3 * kGiB / 2), "1.50 GiB");
  EXPECT_EQ(format_duration(59.7), "1:00");
  EXPECT_EQ(format_duration(3725), "1:02:05");
}

}  // namespace
}  // namespace temper
