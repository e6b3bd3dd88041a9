// What the web page's queue stores, and what it refuses to destroy.

#include <boost/algorithm/string/replace.hpp>

#include "server/page.h"

namespace temper::server {
namespace {

TEST_F(Page, TakesOverAQueueOfFormat1AndFinishesItsJobs) {
  fs::copy(fixture("queue/workspace"), inside(""), fs::copy_options::recursive);
  for (const auto& entry : fs::recursive_directory_iterator(inside(""))) {
    if (!entry.is_regular_file()) continue;
    const std::string text = read_file(entry, kMiB), root = fs::canonical(inside("")).string();
    write_file(entry, boost::replace_all_copy(text, "@WORKSPACE@", root));
  }
  for (const char* empty : {"wrong", "next"}) make_folders(inside(empty));
  ASSERT_EQ(shell("touch -t 202001010000 runs/done/.lock runs/done/*.safetensors").status, 0);
  ASSERT_NO_FATAL_FAILURE(start_page());

  ASSERT_TRUE(exports("done", 1)) << run("done");
  std::map<std::string, std::string> states;
  const Json listed = accepted("GET /api/runs");
  for (const Json& each : listed["runs"]) states[each["name"]] = each["state"];
  EXPECT_EQ(Json(states), Json({{"done", "finished"}, {"next", "finished"}, {"wrong", "failed"}}));
  EXPECT_THAT(run("wrong")["error"].get<std::string>(), StartsWith("--rank: wanted"));
  EXPECT_EQ(run("next")["step"], 3);
  EXPECT_EQ(run("next")["options"]["rank"], 2);
  EXPECT_EQ(run("next")["data"]["skip_bad_rows"], true);

  const Json done = run("done"), &earlier = done["exports"][0], &waited = done["exports"][1];
  EXPECT_THAT(done["log"].get<std::string>(), HasSubstr("Held-out loss before"));
  EXPECT_EQ(earlier["state"], "finished");
  EXPECT_EQ(earlier["outdated"], false);
  EXPECT_TRUE(download("run=done&part=exports/gguf-lora-f16/done.gguf") ==
              read_file(fixture("queue/workspace/done/exports/gguf-lora-f16/done.gguf"), kMiB));
  EXPECT_EQ(waited["folder"], "exports/merged-f32");
  EXPECT_NEAR(waited["result"]["export_loss"], done["result"]["valid_loss_after"], 1e-4);
  accepted("DELETE /api/run?run=done");
}

}  // namespace
}  // namespace temper::server
