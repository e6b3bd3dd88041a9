#include "base/quote.h"

#include "base/json.h"
#include "base/log.h"
#include "support/support.h"

namespace temper {
namespace {

TEST(EscapeControls, LeavesTextAndShowsWhatATerminalWouldObey) {
  EXPECT_EQ(escape_controls("a\tb\né 語 👩\u200d💻 \\n"), "a\tb\né 語 👩\u200d💻 \\n");
  EXPECT_EQ(escape_controls("\x1b[2J\r\x7f\xc2\x9b"), R"(\u001b[2J\u000d\u007f\u009b)");
  EXPECT_EQ(escape_controls("\u202ea\u202c\u2066b\u2069"), R"(\u202ea\u202c\u2066b\u2069)");
  EXPECT_EQ(escape_controls("\x9b \xc0\x9b \xe8\xaa"), R"(\x9b \xc0\x9b \xe8\xaa)");
  EXPECT_EQ(escape_controls("⟦x", U"⟦"), R"(\u27e6x)");
}

TEST(EscapeControls, AppliesToEveryLineOfTheLog) {
  ::testing::internal::CaptureStderr();
  warn("the key {}", "\x1b]0;title\a");
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "warning: the key \\u001b]0;title\\u0007\n");
}

#if __has_include(<rapidcheck.h>)
TEST(EscapeControls, AnyBytesGiveUtf8ThatNeedsNoMoreEscaping) {
  EXPECT_TRUE(rc::check([](const std::vector<uint8_t>& bytes) {
    const std::string shown = escape_controls(std::string(bytes.begin(), bytes.end()));
    RC_ASSERT(escape_controls(shown) == shown);
    RC_ASSERT(Json::parse(Json(shown).dump()) == shown);  // dump() throws on anything but UTF-8
  }));
}
#endif

}  // namespace
}  // namespace temper
