#include "base/error_json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "base/log_entry.h"
#include "base/quote.h"
#include "base/strings.h"
#include "support/support.h"

namespace temper {
namespace {

using ::testing::ElementsAre;

template <class Action>
Error thrown_by(Action action) {
  try {
    action();
  } catch (const std::exception& exception) {
    return as_error(exception);
  }
  return Error("nothing was thrown");
}

TEST(Errors, ACodeSurvivesNamingAndJson) {
  const Error error = thrown_by([] { naming("rows", [] { read_file("/no/such/file", 1); }); });
  EXPECT_EQ(
      to_text(error_json(error)),
      R"({"error":{"code":"not_found","message":"rows: /no/such/file: cannot open: No such file or directory"}})");
  const Error read = error_in(error_json(error)).value();
  EXPECT_EQ(read.code(), ErrorCode::kNotFound);
  EXPECT_STREQ(read.what(), error.what());
}

TEST(Errors, AnyExceptionHasACode) {
  EXPECT_EQ(thrown_by([] { throw std::bad_alloc(); }).code(), ErrorCode::kOutOfMemory);
  EXPECT_EQ(thrown_by([] { throw std::runtime_error("x"); }).code(), ErrorCode::kFailed);
  EXPECT_EQ(thrown_by([] { TEMPER_ASSERT(false); }).code(), ErrorCode::kInternal);
}

TEST(Errors, OtherMessagesAreNoErrorsAndAnUnknownCodeIsAFailure) {
  for (const char* text : {"1", "[]", "{}", R"({"error": "x"})", R"({"error": {"message": 1}})"})
    EXPECT_FALSE(error_in(Json::parse(text))) << text;
  EXPECT_EQ(error_in(Json::parse(R"({"error": {"code": "new", "message": "x"}})"))->code(),
            ErrorCode::kFailed);
}

TEST(LogEntry, IsReadBackFromEitherForm) {
  const LogEntry entry{LogLevel::kWarning, "error: two\nlines", {{"name", "plan"}}};
  EXPECT_EQ(LogEntry::parse(to_text(entry.json())).json(), entry.json());
  EXPECT_EQ(LogEntry::parse("error: x").json(), Json({{"level", "error"}, {"message", "x"}}));
  for (const char* other : {"a driver's remark", R"({"message": "x"})", "{", "3"})
    EXPECT_EQ(LogEntry::parse(other).json(), Json({{"level", "info"}, {"message", other}}));
}

TEST(LogFilter, SeesLevelsAndGivesWayToTheOuterOne) {
  std::vector<LogLevel> levels;
  const LogFilter outer([&](LogLevel level, std::string_view) { return levels.push_back(level), false; });
  {
    const LogFilter inner([](LogLevel, std::string_view) { return false; });
    warn("hidden");
  }
  inform("warning: only text");
  warn("x");
  show_progress("x", true);
  EXPECT_THAT(levels, ElementsAre(LogLevel::kInfo, LogLevel::kWarning, LogLevel::kProgress));
}

TEST(JsonFields, NamesTheKeyAtFaultAndRefusesThoseNotAskedFor) {
  const Json object = Json::parse(R"({"n": 5.0, "none": null, "inner": {"list": [1]}, "other": 1})");
  const JsonFields fields(object, "file");
  EXPECT_EQ(fields.whole("n", 1, 5), 5);
  EXPECT_EQ(fields.flag("none"), std::nullopt);
  EXPECT_EQ(error_of([&] { fields.number("n", 0, 1); }),
            R"(file: "n" should be a number from 0 to 1, but is 5.0)");
  EXPECT_EQ(error_of([&] { fields.section("inner").texts("list"); }),
            R"(file: "inner.list" should be a list of strings, but is [1])");
  EXPECT_EQ(error_of([&] { fields.at("none"); }), R"(file: "none" is missing)");
  EXPECT_EQ(error_of([&] { fields.refuse_unknown_keys(); }),
            R"(file: "other" is not a key that Temper knows)");
}

TEST(Strings, SplitCountAndShorten) {
  EXPECT_THAT(split(",a,", ','), ElementsAre("", "a", ""));
  EXPECT_EQ(ascii_lower("AZ[\xC3\x89"), "az[\xC3\x89");
  EXPECT_EQ(parse_count("12"), 12);
  for (const char* text : {"", "-0", "1x", "9223372036854775808"}) EXPECT_FALSE(parse_count(text)) << text;
  EXPECT_EQ(quote("a\n\xC3\x89", 3), R"("a\n...")");
}

}  // namespace
}  // namespace temper
