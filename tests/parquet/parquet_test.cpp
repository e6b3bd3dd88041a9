#include "formats/parquet/parquet.h"

#include <array>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "formats/parquet/encodings.h"
#include "support/support.h"

namespace temper {
namespace {

Path sample(const std::string& name) { return fixture("parquet/" + name + ".parquet"); }
std::string bytes_of(const std::string& name) { return read_file(sample(name), kMiB); }
Json stored_rows(const std::string& name) { return Json::parse(read_file(fixture("parquet/" + name), kMiB)); }

Json rows_of(const Path& file) {
  Json rows = Json::array();
  read_parquet(file, [&](Json row, int64_t number) {
    rows.push_back(std::move(row));
    EXPECT_EQ(number, std::ssize(rows));
  });
  return rows;
}

constexpr std::array kChats = {"chat_pyarrow", "chat_plain",     "chat_gzip",
                               "chat_v2_zstd", "chat_checksums", "chat_delta",
                               "chat_polars",  "chat_duckdb",    "chat_duckdb_v2"};

TEST(Parquet, EveryWriterEncodingAndCodecGivesTheSameChats) {
  const std::string expected = stored_rows("chat.json").dump();
  for (const char* name : kChats) EXPECT_EQ(rows_of(sample(name)).dump(), expected) << name;
}

TEST(Parquet, ReadsWhatPandasWritesWithEitherEngine) {
  Json expected = stored_rows("chat.json");
  for (Json& row : expected) row.erase("messages");
  EXPECT_EQ(rows_of(sample("flat_pandas")).dump(), expected.dump());
  EXPECT_EQ(rows_of(sample("flat_fastparquet")).dump(), expected.dump());
}

TEST(Parquet, ReadsLegacyListsAndMapsAsPyarrowDoes) {
  EXPECT_EQ(rows_of(sample("legacy")).dump(), stored_rows("legacy.json").dump());
}

TEST(Parquet, ReadsAPageOfSeveralGzipMembers) {
  EXPECT_EQ(rows_of(sample("gzip_members")).dump(), R"([{"x":1},{"x":2}])");
}

TEST(Parquet, TheRowGroupsCountWhereTheFilesCountIsZero) {
  EXPECT_EQ(rows_of(sample("no_row_count")).dump(), R"([{"x":1},{"x":2}])");
}

TEST(Parquet, AnEmptyTableHasNoRows) { EXPECT_TRUE(rows_of(sample("empty")).empty()); }

TEST(Parquet, EachTypeHasItsJsonForm) {
  EXPECT_EQ(rows_of(sample("types")).dump(), Json::parse(R"([{
    "i8": -128, "u32": 4294967295, "u64": 18446744073709551615, "f16": -1.5, "f32": 0.25, "null": null,
    "date": "2024-02-29", "time": "23:59:58.25", "local": "1969-12-31T23:59:58.25",
    "utc": "1970-01-02T00:00:00Z", "decimal": "-0.050", "uuid": "0000abc0-0000-0000-0000-000000000000",
    "json": {"z": [1], "a": null}, "map": {"z": 3, "a": null}, "number_map": {"7": "x"}}])")
                                                 .dump());
}

TEST(Parquet, ColumnsOfBytesAreLeftOutWithAWarning) {
  testing::internal::CaptureStderr();
  const Json rows = rows_of(sample("images"));
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr("images.parquet: leaving out"), HasSubstr(R"("image.bytes", "blobs.value")")));
  EXPECT_EQ(rows.dump(), R"([{"image":{"path":"a.png"},"text":"A cat"}])");
}

TEST(Parquet, TheVisitorsErrorIsUnchanged) {
  EXPECT_EQ(error_of([] { read_parquet(sample("chat_plain"), [](const Json&, int64_t) { fail("mine"); }); }),
            "mine");
}

TEST(Parquet, LiesAndUnsupportedPartsAreRefusedByName) {
  const std::map<std::string, std::string> reasons = {
      {"brotli", "column \"x\": Brotli compression is not supported"},
      {"lz4", "LZ4 compression is not supported"},
      {"only_bytes", "found only bytes or the like: \"x\""},
      {"footer_size", "a footer of 2147483647 bytes in a file of 20"},
      {"list_size", "cut short or damaged"},
      {"thrift_depth", "nested more than 32"},
      {"schema_depth", "nested more than 64"},
      {"children", "fewer fields than it states"},
      {"same_name", "two columns are named \"x\""},
      {"file_rows", "have 1 of the file's 1125899906842624 rows"},
      {"group_rows", "1 values for 1125899906842624 rows"},
      {"chunk_values", "row 2, column \"x\": damaged: the pages end"},
      {"page_values", "row 2, column \"x\": the data is cut short"},
      {"page_size", "over the limit of 512"},
      {"snappy_size", "does not decompress to its stated 268435456 bytes"},
      {"string_size", "wanted 2147483647 more bytes"},
      {"not_utf8", "row 2, column \"x\": expected UTF-8 text, found other bytes in \"caf\uFFFD\""},
      {"dictionary_size", "a dictionary of 2147483647 values in 5 bytes"},
      {"dictionary_index", "index 1 in a dictionary of 1"},
      {"delta_count", "cut short or damaged"},
      {"encoding", "DELTA_BINARY_PACKED is not supported"},
      {"extra_rows", "goes on after its row group ends"},
      {"uneven_lists", "row 1, column \"g.y\": damaged: expected repetition and definition levels 1 and 1"},
      {"endless_row", "the row takes more than the limit of 128"},
  };
  for (const auto& entry : std::filesystem::directory_iterator(fixture("parquet/refused"))) {
    EXPECT_THAT(error_of([&] { rows_of(entry.path()); }), AllOf(testing::StartsWith(entry.path().string()),
                                                                HasSubstr(reasons.at(entry.path().stem()))));
  }
}

TEST(Parquet, OtherFilesAndUnfinishedOnesAreRefused) {
  const TemporaryFolder folder;
  const auto error_for = [&](std::string_view bytes) {
    return error_of([&] { rows_of(folder.write("data.parquet", bytes)); });
  };
  EXPECT_THAT(error_for(""), HasSubstr("data.parquet: expected a Parquet file"));
  EXPECT_THAT(error_for("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("git-lfs"));
  EXPECT_THAT(error_for("PARE....PARE"), HasSubstr("encrypted"));
  EXPECT_THAT(error_for(bytes_of("chat_pyarrow").substr(0, 1000)), HasSubstr("cut short"));
  std::string changed = bytes_of("chat_checksums");
  changed[changed.find("Question 1")] = 'q';
  EXPECT_THAT(error_for(changed), HasSubstr("column \"messages.content\": damaged: a page does not match"));
}

#if __has_include(<rapidcheck.h>)
TEST(Parquet, ADamagedFileIsRefusedInOneLineOrGivesValidJson) {
  std::vector<std::string> names(kChats.begin(), kChats.end());
  names.insert(names.end(), {"types", "legacy", "gzip_members"});
  testing::internal::CaptureStderr();  // a changed type can bring a warning
  for (const std::string& name : names) {
    const std::string whole = bytes_of(name);
    EXPECT_TRUE(rc::check([&] {
      std::string bytes = whole;
      for (int left = *rc::gen::inRange(1, 4); left > 0; --left) {
        bytes[*rc::gen::resize(100, rc::gen::inRange<size_t>(0, bytes.size()))] =
            *rc::gen::resize(100, rc::gen::arbitrary<char>());
      }
      try {
        read_parquet_bytes(bytes, name,
                           [](const Json& row, int64_t) { RC_ASSERT(Json::accept(row.dump())); });
      } catch (const Error& error) {
        const std::string message = error.what();
        RC_ASSERT(message.starts_with(name + ": ") && message.find('\n') == std::string::npos);
      }
    })) << name;
  }
  const std::string report = testing::internal::GetCapturedStderr();
  EXPECT_FALSE(HasFailure()) << report;
}

TEST(Parquet, PackedRunsOfEveryWidthAreUnpacked) {
  EXPECT_TRUE(rc::check([] {
    const int bits = *rc::gen::resize(100, rc::gen::inRange(0, 33));
    auto values =
        *rc::gen::container<std::vector<uint32_t>>(16, rc::gen::resize(100, rc::gen::arbitrary<uint32_t>()));
    std::string bytes = "\x05" + std::string(2 * static_cast<size_t>(bits), '\0');  // two groups of eight
    for (int i = 0; i < 16 * bits; ++i) {
      bytes[1 + i / 8] =
          static_cast<char>(bytes[1 + i / 8] | (values[i / bits] >> (i % bits) & 1U) << (i % 8));
    }
    parquet::RunDecoder decoder(bytes, bits);
    for (const uint32_t value : values) RC_ASSERT(decoder.next() == value % (uint64_t{1} << bits));
    RC_ASSERT_THROWS_AS(decoder.next(), Error);
  }));
}
#endif

}  // namespace
}  // namespace temper
