#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include <array>

#include "data/files/text_input.h"
#include "data/load_dataset.h"

namespace temper {
namespace {

std::string zstd_of(std::string_view text) {
  std::string bytes(ZSTD_compressBound(text.size()), '\0');
  bytes.resize(ZSTD_compress(bytes.data(), bytes.size(), text.data(), text.size(), 1));
  return bytes;
}

std::string gzip_of(std::string_view text) {
  const TemporaryFolder folder;
  gzFile file = gzopen((folder.path() / "a").c_str(), "wb1");
  gzwrite(file, text.data(), text.size());
  gzclose(file);
  return read_file(folder.path() / "a", kMiB);
}

std::string all_text(const Path& file, const std::string& encoding = "") {
  TextInput input(file);
  if (!encoding.empty()) input.convert_from(encoding);
  return std::string(input.look_ahead(kMiB));
}

TEST_F(DatasetShapes, CompressedFilesAreRead) {
  const std::string row = R"({"prompt": "a", "completion": "b"})"
                          "\n";
  for (const auto& [ending, pack] : {std::pair(".gz"s, &gzip_of), std::pair(".zst"s, &zstd_of)}) {
    expect_pairs("a.jsonl" + ending, pack(row) + pack("") + pack(row), {{"a", "b"}, {"a", "b"}});
    expect_pairs("a.tsv" + ending, pack("x\ty\n\xE9\tb"), {{"é", "b"}},
                 {.columns = "prompt=x,completion=y", .encoding = "latin1"});
    const std::string bytes = pack(row);
    EXPECT_THAT(refusal("a", bytes.substr(0, bytes.size() - 2), {.skip_bad_rows = true}),
                HasSubstr("cut short"));
    EXPECT_THAT(refusal("a", bytes + "other bytes"), HasSubstr(ending == ".gz" ? "gzip" : "zstd"));

    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    ASSERT_EQ(write(ends[1], bytes.data(), bytes.size()), std::ssize(bytes));
    close(ends[1]);
    EXPECT_EQ(marked(load_dataset(fmt::format("/dev/fd/{}", ends[0]), codec_, {})), marked(load(row)));
    close(ends[0]);
  }
}

TEST_F(DatasetShapes, AnotherEncodingIsNeverGuessedOrSkipped) {
  const std::string table = "prompt,completion\r\na,b\r\nThanks,You\x92re welcome\r\n";
  const std::string message = refusal("a.csv", table);
  EXPECT_THAT(message, AllOf(HasSubstr("a.csv:3: "), HasSubstr("save the file as UTF-8, or give --encoding"),
                             testing::Not(HasSubstr("skip"))));
  expect_pairs("a.csv", table, {{"a", "b"}, {"Thanks", "You’re welcome"}}, {.encoding = "windows-1252"});
  expect_pairs("a.csv", "\xEF\xBB\xBFprompt,completion\né,b", {{"é", "b"}}, {.encoding = "windows-1252"});
  EXPECT_THAT(refusal("a.csv", table, {.encoding = "ASCII"}),
              HasSubstr("a.csv:3: the text is not in the encoding ASCII"));
  EXPECT_THROW(load(kText, {.read = {.encoding = "no such"}}), UsageError);

  std::string wide;
  for (const char c : "prompt\tcompletion\r\n\xE9\tb\r\n"s) wide += {c, '\0'};
  EXPECT_THAT(refusal("a.txt", "\xFF\xFE" + wide), HasSubstr("--encoding UTF-16"));
  EXPECT_THAT(refusal("a.txt", wide), HasSubstr("--encoding NAME"));
  for (const char* name : {"UTF-16", "UTF-16LE"})
    expect_pairs("a.txt", "\xFF\xFE" + wide, {{"é", "b"}}, {.encoding = name});
}

TEST_F(LoadDataset, StreamsMaySpanReadBuffers) {
  std::string japanese = "a", utf8 = "a";
  for (int i = 0; i < 70000; ++i) {
    japanese += "\x95\x5C";
    utf8 += "表";
  }
  EXPECT_TRUE(all_text(folder_.write("a", japanese), "SHIFT_JIS") == utf8);
  EXPECT_THAT(error_of([&] { all_text(folder_.write("a", japanese + "\x95"), "SHIFT_JIS"); }),
              HasSubstr("not in the encoding"));
  EXPECT_TRUE(all_text(folder_.write("a", gzip_of(utf8))) == utf8);
  EXPECT_TRUE(all_text(folder_.write("a", zstd_of(utf8))) == utf8);
}

TEST_F(LoadDataset, ImagesInParquetAreLeftOutOnlyWhenAsked) {
  const Path file = fixture("parquet/images.parquet");
  EXPECT_THAT(error_of([&] { load_dataset(file, codec_, {}); }), HasSubstr("\"image.bytes\" holds bytes"));
  EXPECT_EQ(load_dataset(file, codec_, {.read = {.columns = "text=text"}}).rows_read, 1);
}

TEST_F(LoadDataset, OtherFormatsAreNamedWithTheWayOut) {
  const std::array<std::string, 3> cases[] = {
      {"a", "Some words\n", "ends in .csv"},
      {"a.xlsx", "PK\x03\x04", "an Excel workbook (.xlsx); save the sheet as CSV UTF-8"},
      {"a.xls", "\xD0\xCF\x11\xE0", "an Excel workbook (.xls)"},
      {"a.ods", "PK\x03\x04", "an OpenDocument workbook"},
      {"a.arrow", "\xFF\xFF\xFF\xFF", "to_parquet"},
      {"a.jsonl.bz2", "BZh91AY&SY", "a bzip2 archive; unpack it"},
      {"a.tgz", gzip_of("a" + std::string(256, '\0') + "ustar"), "a tar archive"}};
  for (const auto& [name, bytes, advice] : cases)
    EXPECT_THAT(refusal(name, bytes), AllOf(HasSubstr(name + ":1: "), HasSubstr(advice)));
}

}  // namespace
}  // namespace temper
