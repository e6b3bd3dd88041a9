#include "export/exports.h"

#include <unistd.h>

#include <csignal>

#include "jobs/export/staging.h"

namespace temper {
namespace {

TEST_F(Exports, TheNextOneRemovesWhatAKilledOneLeft) {
  const auto killed_while_writing = [&] {
    const Staging staging(at("out"));
    const AtomicFile file(staging.folder() / "model.safetensors");
    std::raise(SIGKILL);
  };
  const Staging live(at("out"));
  EXPECT_EXIT(killed_while_writing(), ::testing::KilledBySignal(SIGKILL), "");
  ASSERT_EQ(names_in(at("out")).size(), 2);

  result("export model -o out/a.gguf --format gguf");
  EXPECT_THAT(names_in(at("out")),
              ::testing::UnorderedElementsAre("a.gguf", "a.Modelfile", live.folder().filename().string()));
}

// The second message waits until the first has its answer, and the file has changed.
TEST_F(Exports, AModelThatChangesUnderItsUserEndsItWithALine) {
  result("export model -o first.gguf --format gguf --type f16");
  result("export model --adapter adapter -o other.gguf --format gguf --type f16");
  ASSERT_EQ(fs::file_size(at("first.gguf")), fs::file_size(at("other.gguf")));
  for (const char* change : {"cp other.gguf used.gguf", ": >used.gguf"}) {
    const Outcome outcome = shell(fmt::format(
        "cp first.gguf used.gguf; touch -t 202001010000 used.gguf; : >answers\n"
        "{{ echo Hi; for i in $(seq 600); do [ -s answers ] && break; sleep 0.1; done; {}; echo Again; }} |"
        "\"$T\" chat used.gguf -n 2 --json >answers",
        change));
    EXPECT_EQ(outcome.status, 1) << change;
    EXPECT_THAT(outcome.last_line(),
                AllOf(StartsWith("error: "), HasSubstr("used.gguf: the file was overwritten")));
  }
}

}  // namespace
}  // namespace temper
