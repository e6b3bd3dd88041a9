#include <set>

#include "cli/program.h"

namespace temper {
namespace {

TEST_F(Cli, AFailureUnderJsonHasACodeAndKeepsItsLineAndStatus) {
  const std::tuple<std::string, const char*, int> failures[] = {
      {"generate model -p Hi --top-p 2", "usage", 2},
      {"nonsense", "usage", 2},
      {"eval model absent.jsonl", "not_found", 1},
      {"tokenize absent", "not_found", 1},
      {"generate model -p Hi --memory-limit 1KiB", "out_of_memory", 1},
      {"eval model model/config.json", "failed", 1}};
  for (const auto& [arguments, code, status] : failures) {
    const Outcome outcome = temper(arguments + " --json");
    const Json error = outcome.json().at("error");
    EXPECT_EQ(error.at("code"), code) << arguments;
    EXPECT_EQ(outcome.status, status) << arguments;
    EXPECT_THAT(outcome.err, HasSubstr("error: " + error.at("message").get<std::string>() + "\n"));
  }
}

TEST_F(Cli, TheLogCanBeJson) {
  const Outcome outcome =
      shell("TEMPER_LOG=json \"$T\" train model rows.jsonl -o run --steps 1 --valid rows.jsonl --threads 1");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  std::set<Json> levels, events;
  for (const Json& entry : lines_of(outcome.err)) {
    levels.insert(entry.at("level"));
    if (entry.contains("event")) events.insert(entry.at("event").at("name"));
  }
  EXPECT_EQ(levels, (std::set<Json>{"info", "progress", "warning"}));
  EXPECT_EQ(events, (std::set<Json>{"device", "held_out_loss", "plan"}));
  EXPECT_EQ(lines_of(shell("TEMPER_LOG=json \"$T\" tokenize absent").err).back().at("level"), "error");
}

}  // namespace
}  // namespace temper
