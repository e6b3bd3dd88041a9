// What the web page's queue stores, and what it refuses to destroy.

#include <boost/algorithm/string/replace.hpp>

#include "server/page.h"

namespace temper::server {
namespace {

using ::testing::EndsWith;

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

TEST_F(Page, AChildsCodeLevelsAndEventsReachThePage) {
  ASSERT_NO_FATAL_FAILURE(start_page());
  const auto code_of = [&](const std::string& line, const Json& body) {
    return ask(line, to_text(body)).error()["code"];
  };
  EXPECT_EQ(code_of("POST /api/plan", recipe({{"memory-limit", "1KiB"}})), "out_of_memory");
  EXPECT_EQ(code_of("POST /api/plan", recipe({{"rank", "0"}})), "usage");
  EXPECT_EQ(code_of("GET /api/run?run=absent", Json::object()), "not_found");

  const Json leaky = recipe({{"valid", "rows.jsonl"}, {"steps", "1"}});
  const Json log = accepted("POST /api/plan", leaky)["log"];
  EXPECT_TRUE(std::ranges::any_of(log, [](const Json& entry) { return entry.at("level") == "warning"; }))
      << log;
  accepted("PUT /api/run?run=leaky", leaky);
  ASSERT_TRUE(becomes("leaky", "finished"));
  const Json done = run("leaky");
  EXPECT_THAT(done["log"].get<std::string>(), HasSubstr("warning: "));
  EXPECT_EQ(done["events"].back(),
            Json({{"name", "held_out_loss"}, {"step", 1}, {"loss", done["result"]["valid_loss_after"]}}));
}

TEST_F(Page, NeitherDeletesNorReplacesAnExportThatIsAnothersBase) {
  ASSERT_NO_FATAL_FAILURE(start_page());
  for (const std::string name : {"a", "a2"}) accepted("PUT /api/run?run=" + name, recipe({{"steps", 1}}));
  ASSERT_TRUE(becomes("a2", "finished"));
  const Json merged = {{"format", "merged"}};
  accepted("POST /api/run/export?run=a2", merged);
  ASSERT_TRUE(exports("a2", 0)) << run("a2");
  accepted("PUT /api/run?run=b", recipe({{"steps", 1}}, "a2/exports/merged"));
  ASSERT_TRUE(becomes("b", "finished"));
  const std::string reason = R"(since "b" needs "a2/exports/merged" as its base)";
  EXPECT_EQ(refusal("DELETE /api/run?run=a2"), R"("a2" is not deleted, )" + reason);
  EXPECT_EQ(refusal("POST /api/run/export?run=a2", merged),
            R"("a2/exports/merged" is not replaced, )" + reason);
  accepted("DELETE /api/run?run=a");

  // A bare adapter counts too, however deep it lies.
  ASSERT_EQ(shell("mkdir -p runs/1/2/3/4/5 && cp runs/b/adapter_* runs/1/2/3/4/5").status, 0);
  accepted("DELETE /api/run?run=b");
  EXPECT_THAT(refusal("DELETE /api/run?run=a2"), HasSubstr(R"("1/2/3/4/5" needs)"));
  fs::remove_all(inside("1"));

  stop(SIGTERM);
  ASSERT_NO_FATAL_FAILURE(start_page("runs/a2/exports/merged"));
  EXPECT_THAT(refusal("DELETE /api/run?run=a2"), HasSubstr("the server's own model"));
  stop(SIGTERM);
  ASSERT_NO_FATAL_FAILURE(start_page());
  accepted("DELETE /api/run?run=a2");
  EXPECT_FALSE(fs::exists(inside("a2")));
}

TEST_F(Page, DeletesNothingThatAJobOrARunStillNeeds) {
  ASSERT_NO_FATAL_FAILURE(start_page());
  accepted("PUT /api/run?run=a", recipe({{"steps", 1}}));
  ASSERT_TRUE(becomes("a", "finished"));
  fs::copy(inside("rows.jsonl"), inside("a/own.jsonl"));
  folder.write("runs/a/own.jinja", "{{ messages }}");

  // A run needs the adapter that it started from only until it is finished.
  accepted("PUT /api/run?run=long", recipe({{"steps", 100000000}}, "a/last"));
  ASSERT_TRUE(eventually([&] { return run("long")["step"].is_number(); })) << run("long");
  const std::pair<Json, const char*> waiting[] = {
      {recipe({{"adapter", "a/last"}}), "adapter to start from"},
      {recipe({{"valid", "a/own.jsonl"}}), "held-out data"},
      {recipe({{"chat-template", "a/own.jinja"}}), "chat template"},
      {recipe(Json::object(), "tiny", "a/own.jsonl"), "data"}};
  EXPECT_THAT(refusal("DELETE /api/run?run=a"), HasSubstr(R"("long" needs "a/last" as its model)"));
  accepted("POST /api/run/stop?run=long");
  ASSERT_TRUE(becomes("long", "stopped"));
  fs::rename(inside("long"), inside("moved"));  // which has no job
  EXPECT_THAT(refusal("DELETE /api/run?run=a"),
              HasSubstr(R"("moved" needs "a" as its adapter to start from)"));
  fs::remove_all(inside("moved"));

  accepted("PUT /api/run?run=first", recipe({{"steps", 100000000}}));
  for (const auto& [wanted, role] : waiting) {
    accepted("PUT /api/run?run=next", wanted);
    EXPECT_THAT(refusal("DELETE /api/run?run=a"), EndsWith(std::string("as its ") + role));
    accepted("POST /api/run/stop?run=next");
    accepted("DELETE /api/run?run=next");
  }
  accepted("POST /api/run/stop?run=first");

  ASSERT_EQ(temper("train runs/a runs/a/own.jsonl -o runs/rows --steps 1").status, 0);
  EXPECT_THAT(refusal("DELETE /api/run?run=a"), HasSubstr(R"("rows" needs "a/own.jsonl" as its data)"));
  ASSERT_EQ(temper("train runs/a runs/rows.jsonl -o runs/rows --steps 1 --overwrite").status, 0);
  accepted("DELETE /api/run?run=a");
  EXPECT_EQ(temper("generate runs/rows -p Hi -n 1").status, 0);
}

}  // namespace
}  // namespace temper::server
