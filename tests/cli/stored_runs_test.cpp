// Run folders that a released Temper wrote. They are never made again: a release that cannot open or continue
// them has broken its users' runs.

#include "cli/program.h"

namespace temper {
namespace {

class StoredRuns : public Cli {
 protected:
  static constexpr const char* kResume = "train model sums.jsonl --threads 1 --rank 1 --resume --json -o ";

  StoredRuns() {
    fs::copy(fixture("runs") / "with_defaults", folder.path(), fs::copy_options::recursive);
    Json config = Json::parse(read("model/config.json"));
    config["max_position_embeddings"] = 4096;
    folder.write("model/config.json", to_text(config));
  }

  Json result_of(const std::string& run) const { return Json::parse(read(run + "/run.json"))["result"]; }
};

TEST_F(StoredRuns, OpenWholeAndAreExportedOnTheRowsThatTheyHeldOut) {
  for (const std::string run : {"finished", "stopped", "stopped/best"}) {
    const Json result = result_of(run);
    const Outcome exported = temper("export " + run + " -o out --overwrite --format merged --json");
    ASSERT_EQ(exported.status, 0) << exported.err;
    EXPECT_NEAR(exported.json()["adapter_loss"], result.value("best_valid_loss", result["valid_loss_after"]),
                1e-5);
    EXPECT_EQ(temper("generate " + run + " -p Hi -n 2").status, 0);
    EXPECT_LT(temper("eval " + run + " sums.jsonl --max-length 2048 --json").json()["loss"],
              temper("eval model sums.jsonl --max-length 2048 --json").json()["loss"]);
  }
}

TEST_F(StoredRuns, TheSameCommandResumesToTheLossesOfAnUnbrokenRun) {
  const Outcome resumed = temper(std::string(kResume) + "stopped");
  ASSERT_EQ(resumed.status, 0) << resumed.err;
  EXPECT_THAT(resumed.err, HasSubstr("Resuming after step"));
  EXPECT_NEAR(resumed.json()["valid_loss_after"], result_of("finished")["valid_loss_after"], 1e-5);
  const std::vector<Json> wanted = lines_of(read("finished/metrics.jsonl"));
  const std::vector<Json> metrics = lines_of(read("stopped/metrics.jsonl"));
  ASSERT_EQ(metrics.size(), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_NEAR(metrics[i]["loss"], wanted[i]["loss"], 1e-4) << i;

  const Outcome exported = temper("export stopped -o out --format merged --json");
  EXPECT_NEAR(exported.json()["adapter_loss"], resumed.json()["valid_loss_after"], 1e-5) << exported.err;
}

TEST_F(StoredRuns, TheSameCommandFindsAFinishedRunFinished) {
  const Outcome again = temper(std::string(kResume) + "finished");
  EXPECT_THAT(again.err, HasSubstr("finished already"));
  EXPECT_EQ(again.json()["valid_loss_after"], result_of("finished")["valid_loss_after"]);
}

TEST_F(StoredRuns, ARunThatStartedFromALastAdapterResumesThoughItsNameMeansTheBest) {
  const std::string train = "train finished rows.jsonl -o next --steps 1 --resume";
  ASSERT_EQ(temper(train).status, 0);
  Json record = Json::parse(read("finished/run.json"));
  record["result"]["best_valid_loss"] = 1;
  folder.write("finished/run.json", to_text(record));
  folder.write("finished/best/adapter_model.safetensors", read("stopped/adapter_model.safetensors"));
  EXPECT_THAT(temper("eval finished rows.jsonl").err, HasSubstr("Using the best"));
  EXPECT_THAT(temper(train).err, HasSubstr("finished already"));
}

}  // namespace
}  // namespace temper
