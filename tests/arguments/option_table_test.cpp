// What follows from an option's declaration: its parsing, its place in run.json, and its description.

#include "base/error.h"
#include "cli/command_line.h"
#include "cli/commands.h"
#include "jobs/train/resuming.h"
#include "options/job_file.h"
#include "options/option_text.h"
#include "options/recorded_options.h"
#include "support/support.h"

namespace temper {
namespace {

struct ToyOptions {
  std::string model, file;
  int64_t count = 3;
  std::optional<double> rate;
  bool shuffle = true;
  std::optional<bool> mode;
  std::optional<int64_t> limit;
  std::vector<std::string> words;

  void declare(OptionTable& table) {
    const auto add = table.section({"Toys"});
    add("model", model, "A model", {.positional = true});
    add("count", count, "How many", {.letter = 'n', .range = {1, 9}, .variable = "TEMPER_TEST_COUNT"});
    add("rate", rate, "How fast",
        {.for_text = "2", .for_images = "0.5", .aliases = {"speed"}, .before = "7"});
    add("no-shuffle", OptionField::negation(shuffle), "In order", {.excludes = {"mode"}});
    add("mode", OptionField::words(mode, {{"auto", std::nullopt}, {"full", true}}), "Which way");
    add("limit", OptionField(limit).as(OptionType::kBytes), "A FILE's size");
    add("file", file, "Where", {.path = PathRole::kPath});
    table.declare_needing("file", [&] { add("word", words, "What"); });
  }
};

class Toys : public ::testing::Test {
 protected:
  void parse(const std::vector<std::string>& arguments) {
    parse_arguments(table, arguments);
    table.finish();
  }

  ToyOptions toys;
  OptionTable table{toys};
};

TEST_F(Toys, ArgumentsSetTheirFields) {
  parse({"m", "-n", "1e0", "--rate=2.5", "--mode=full", "--limit=2KiB", "--file=f", "--word=[a,b]",
         "--word=c"});
  EXPECT_EQ(std::tie(toys.model, toys.count, toys.rate, toys.mode, toys.limit, toys.shuffle),
            std::make_tuple("m", 1, 2.5, true, 2048, true));
  EXPECT_THAT(toys.words, ElementsAre("[a,b]", "c"));
}

TEST(OptionTable, AMistakeNamesItsOption) {
  for (const auto& [arguments, message] : std::vector<std::pair<std::vector<std::string>, std::string>>{
           {{"--count=10"}, "--count: wanted a whole number from 1 to 9, got '10'"},
           {{"--rate=nan"}, "--rate: wanted a number"},
           {{"--file="}, "--file: the value is empty"},
           {{"--mode=half"}, "--mode: half not in {auto,full}"},
           {{"--mode=full", "--no-shuffle"}, "excludes"},
           {{"--word=a"}, "--word needs --file"}}) {
    ToyOptions toys;
    OptionTable table(toys);
    EXPECT_THAT(error_of([&, &given = arguments] {
                  parse_arguments(table, given);
                  table.finish();
                }),
                HasSubstr(message));
  }
}

TEST_F(Toys, TheEnvironmentStandsInForAnOptionThatIsNotGiven) {
  const ScopedEnvironment set("TEMPER_TEST_COUNT", "5");
  parse({});
  EXPECT_EQ(toys.count, 5);
  parse({"--count=2"});
  EXPECT_EQ(toys.count, 2);
}

TEST_F(Toys, AJobsPathsAreThoseThatAreDeclaredSo) {
  take_job(table, "model: a/b\nfile: f\nlimit: 1K\nshuffle: false\n", "jobs/job.yaml");
  EXPECT_EQ(std::tie(toys.model, toys.file, toys.limit, toys.shuffle),
            std::make_tuple("a/b", "jobs/f", 1024, false));
  EXPECT_THAT(error_of([&] { take_job(table, "speed: 1", "job.yaml"); }), HasSubstr("the nearest is 'rate'"));
}

TEST_F(Toys, HelpHasTheDefaultThatTheFieldHas) {
  EXPECT_EQ(help_of(table.at("count")), "How many (default: 3)");
  EXPECT_EQ(help_of(table.at("rate")), "How fast (default: 2; for images, 0.5)");
  EXPECT_EQ(to_json(table.at("rate"), true)["kinds"]["image"]["default"], 0.5);
  EXPECT_EQ(placeholder_of(table.at("mode")), "auto|full");
}

TEST_F(Toys, ARecordThatLacksAKeyHasTheDeclaredValue) {
  const RunRecord empty(Json::object(), "run"), full({{"options", {{"count", 4}, {"rate", 1}}}}, "run");
  EXPECT_EQ(recorded_value(empty, table.at("count")), 3);
  EXPECT_EQ(recorded_value(empty, table.at("rate")), 7);
  EXPECT_EQ(recorded_value(full, table.at("count")), 4);
  EXPECT_EQ(recorded_value(full, table.at("rate")), 1);
}

// Valid arguments that are not the option's default.
std::vector<std::string> other_arguments(const Option& option) {
  if (option.field.type == OptionType::kSwitch) return {"true"};
  if (!option.choices.empty()) return {option.choices.back()};
  return {option.field.type == OptionType::kNumber || option.name == "valid" ? "0.25" : "32"};
}

TEST(TrainOptions, EachIsRecordedComparedAndReadBackAsItIsDeclared) {
  const Json facts = Json::object();
  for (const Option& declared : train_option_defaults()) {
    if (declared.recorded == Recorded::kNo) continue;
    SCOPED_TRACE(declared.name);
    EXPECT_TRUE(declared.is_on_page()) << "the page could not resume a run that has it";
    TrainOptions options;
    OptionTable table(options);
    table.at(declared.name).set(other_arguments(declared));
    const RunRecord record(new_record(options, declared.only_for.value_or(ModelKind::kImage), facts), "run");
    const Json value = table.at(declared.name).field.get();

    TrainOptions whole = options_of_run(record), resumed;
    EXPECT_EQ(OptionTable(whole).at(declared.name).field.get(), value);
    take_recorded_options(record, resumed);
    EXPECT_EQ(OptionTable(resumed).at(declared.name).field.get() == value,
              declared.recorded == Recorded::kInherited);

    RunRecord lacking = record;
    lacking.document[Json::json_pointer(declared.key).parent_pointer()].erase(
        Json::json_pointer(declared.key).back());
    EXPECT_EQ(changes_between(lacking, record).size(), declared.recorded == Recorded::kNoted ? 0 : 1);
  }
}

TEST(TrainOptions, ADamagedRecordIsAnErrorThatNamesTheKey) {
  EXPECT_THAT(error_of([] { RunRecord({{"data", {{"file", 5}}}}, "run"); }),
              AllOf(HasSubstr("run/run.json"), HasSubstr("file")));
  EXPECT_THAT(error_of([] { options_of_run({{{"options", {{"rank", -1}}}}, "run"}); }),
              HasSubstr("run/run.json: /options/rank: wanted a whole number"));
}

TEST(Commands, NameOnlyOptionsThatTheyHave) {
  for (const cli::Command& command : cli::all_commands()) {
    for (const Option& option : command.table) {
      std::vector<std::string> others = option.excludes;
      if (!option.needs.empty()) others.push_back(option.needs);
      for (const std::string& other : others)
        EXPECT_NE(command.table.find(other), nullptr) << command.name << option.flag();
    }
  }
}

}  // namespace
}  // namespace temper
