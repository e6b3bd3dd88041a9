// Which rows a run trains on and holds out, and how much of each.

#include <fmt/format.h>

#include "cli/program.h"

namespace temper {
namespace {

class RunRows : public Cli {
 protected:
  static std::string row(const std::string& prompt, const std::string& completion) {
    return to_text({{"prompt", prompt}, {"completion", completion}}) + "\n";
  }

  static std::string sums(int count, int copies = 1) {
    std::string rows;
    for (int i = 0; i < count * copies; ++i)
      rows += row(std::to_string(i % count), std::to_string(i % count * 7));
    return rows;
  }

  // Trains a step on `rows`, and gives the record.
  Json train(const std::string& rows, const std::string& options = "") {
    folder.write("data.jsonl", rows);
    const Outcome outcome =
        temper("train model data.jsonl -o run --overwrite --steps 1 --threads 1 " + options);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    said = outcome.err;
    return Json::parse(read("run/run.json"));
  }

  void set_context(int tokens) const {
    Json config = Json::parse(read("model/config.json"));
    config["max_position_embeddings"] = tokens;
    folder.write("model/config.json", to_text(config));
  }

  std::string said;
};

TEST_F(RunRows, RowsAreWholeUpToTheContextAndPlainTextIsDivided) {
  set_context(100000);
  const Json record = train(row("a", std::string(2100, '7')));
  EXPECT_EQ(record["data"]["targets"], 2101);
  EXPECT_GE(record["options"]["max_length"], record["data"]["length_needed"]);
  EXPECT_LT(record["plan"]["micro_batch_tokens"], 2400);
  EXPECT_EQ(temper("eval model data.jsonl --json").json()["tokens"], 2101);
  EXPECT_THAT(temper("train model data.jsonl --dry-run --memory-limit 4MiB").err, HasSubstr("--max-length"));

  folder.write("long.txt", std::string(5000, '7'));
  EXPECT_THAT(temper("preview model long.txt").err, HasSubstr("pieces of 2048 tokens"));
  EXPECT_THAT(temper("preview model long.txt --max-length 3000").err, HasSubstr("pieces of 3000 tokens"));
}

TEST_F(RunRows, CuttingIsShownAndStopsARunAboveATenthOfTheTargets) {
  const std::string rows = row("a", std::string(99, '7'));
  const int64_t needed = train(rows)["data"]["length_needed"];
  EXPECT_EQ(train(rows, fmt::format("--max-length {}", needed - 10))["data"]["targets_cut"], 10);

  const std::string limit = fmt::format(" --max-length {}", needed - 11);
  const std::string figures =
      fmt::format("loses 11 of 100 targets (11.0%); the longest needs {} tokens", needed);
  expect_failure("train model data.jsonl -o cut" + limit,
                 fmt::format("give --max-length {}, or give --allow-cut-rows", needed));
  expect_failure("train model rows.jsonl -o cut --valid data.jsonl" + limit,
                 "data.jsonl: cutting rows loses 11.0%");
  train(rows, "--allow-cut-rows" + limit);
  EXPECT_THAT(said, HasSubstr(figures));
  for (const std::string command :
       {"eval model", "preview model", "export run -o out --format merged --valid"})
    EXPECT_THAT(temper(command + " data.jsonl" + limit).err, HasSubstr(figures)) << command;

  set_context(64);
  expect_failure("train model data.jsonl -o cut", "the model's context is 64");
}

TEST_F(RunRows, EqualRowsStayOnOneSide) {
  const Json data = train(sums(20, 5), "--valid 0.3")["data"];
  EXPECT_THAT(said, HasSubstr("80 of 100 rows repeat another"));
  EXPECT_EQ(data["rows_held_out"], 30);
  EXPECT_EQ(data["distinct_rows_held_out"], 6);
  const Outcome exported = temper("export run -o out --format merged");
  EXPECT_THAT(exported.out, HasSubstr("30 "));
  EXPECT_THAT(exported.err, ::testing::Not(HasSubstr("data.jsonl")));

  // A row that is most of the data is never the one held out.
  for (const char* seed : {"1", "2", "3"}) {
    EXPECT_EQ(
        train(sums(1, 50) + sums(4), "--valid 0.5 --seed " + std::string(seed))["data"]["rows_held_out"], 2);
  }
}

// The fingerprint is that of commit 1406a5a.
TEST_F(RunRows, DataWithoutEqualRowsKeepsItsSplit) {
  EXPECT_EQ(train(sums(60), "--valid 0.2")["data"]["valid_fingerprint"], "aecebc0a8c56b8790db927cc08dc351c");
}

TEST_F(RunRows, OverlapWithTheValidFileIsCounted) {
  folder.write("valid.jsonl", sums(3) + row("5", "five") + row("new", "row"));
  EXPECT_EQ(train(sums(10), "--valid valid.jsonl")["data"]["rows_held_out_and_trained"], 3);
  EXPECT_THAT(said, AllOf(HasSubstr("3 of 5 held-out rows are also trained on"),
                          HasSubstr("1 of 5 held-out rows have the prompt")));
}

TEST_F(RunRows, ATinyHeldOutSetIsCalledThatAndDecidesNothing) {
  folder.write("few.jsonl",
               row("a", "No") + row("a", "No") + row("a", "No") + row("a", "No") + row("a", "No"));
  const Json result = train(sums(20), "--lr 1 --valid few.jsonl")["result"];
  EXPECT_GT(result["valid_loss_after"], result["valid_loss_before"]);
  EXPECT_THAT(said, AllOf(HasSubstr("tiny (one row)"), ::testing::Not(HasSubstr("has risen"))));
  train(sums(20), "--lr 0.05 --valid rows.jsonl");
  EXPECT_THAT(said, AllOf(::testing::Not(HasSubstr("tiny")), HasSubstr("has risen")));
}

TEST_F(RunRows, ARunWithTooFewHeldOutRowsIsExportedOnASampleOfItsOwn) {
  for (const char* valid : {"0", "0.01"}) {
    train(sums(200), "--valid " + std::string(valid));
    EXPECT_THAT(temper("export run -o out --overwrite --format merged").out, HasSubstr(" 64 ")) << valid;
  }
}

TEST_F(RunRows, AnExportNeverWaitsForThePipeThatARunReadFrom) {
  // The export's standard input is a FIFO that never ends.
  ASSERT_EQ(shell("mkfifo fifo silent").status, 0);
  for (const char* training :
       {R"(cat rows.jsonl | "$T" train model /dev/stdin)", R"(cat rows.jsonl >fifo & "$T" train model fifo)",
        R"(cat rows.jsonl >fifo & "$T" train model rows.jsonl --valid fifo)"}) {
    const Outcome outcome = shell(fmt::format(
        R"({} -o run --overwrite --steps 1 && "$T" export run -o out --overwrite --format merged 0<>silent)",
        training));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr("from a pipe")) << training;
  }
}

TEST_F(RunRows, EmptyPromptsAndSpelledSpecialTokensAreCounted) {
  const Json data = train(row("a", "b") + row(" ", "Bye") + row("c", "d <|im_start|> e"))["data"];
  EXPECT_EQ(data["rows_with_empty_prompt"], 1);
  EXPECT_EQ(data["rows_spelling_special_tokens"], 1);
  EXPECT_THAT(said, AllOf(HasSubstr("1 of 3 rows have an empty prompt (line 2)"),
                          HasSubstr("spell a special token (line 3)"), HasSubstr("--special-tokens")));
}

TEST_F(RunRows, APreviewShowsControlCharactersAndNeverObeysThem) {
  folder.write("data.jsonl", row("a \x1b[2J\x1b]0;title\a ⟦x⟧", "ok\xc2\x9b"));
  EXPECT_THAT(
      temper("preview model data.jsonl").out,
      AllOf(HasSubstr(R"(a \u001b[2J\u001b]0;title\u0007 \u27e6x\u27e7)"), HasSubstr(R"(⟦ok\u009b)")));
  EXPECT_THAT(temper("preview model data.jsonl --json").json()["text"].get<std::string>(),
              HasSubstr("\x1b[2J"));
}

TEST_F(RunRows, OptionsThatAreNotGivenAgainAreTheRunsOwn) {
  train(sums(30), "--lr 0.03 --rank 2 --alpha 5 --batch-size 7 --warmup 1 --schedule linear --max-length 50");
  EXPECT_THAT(temper("train model data.jsonl -o run --resume").err, HasSubstr("finished already"));
  expect_failure("train model data.jsonl -o run --resume --batch-size 3", "--batch-size was 7 and is now 3");
  expect_failure("train model data.jsonl -o run --resume --epochs 1", "--steps was 1 and is now 5");
}

}  // namespace
}  // namespace temper
