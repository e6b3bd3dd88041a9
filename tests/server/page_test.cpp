// The web page's routes, without a browser. tests/verify/test_web_*.py have one.

#include <fcntl.h>
#include <sys/stat.h>

#include "base/files.h"
#include "server/page.h"
#include "web/locks.h"
#include "web/runs.h"

namespace temper::server {
namespace {

using ::testing::Not;

TEST_F(Page, IsServedWithoutAModelAndWritesNothingUntilAsked) {
  ASSERT_NO_FATAL_FAILURE(start_page("--workspace fresh"));
  const Reply page = ask("GET /");
  EXPECT_THAT(page.body, StartsWith("<!doctype html>"));
  EXPECT_THAT(page.head, HasSubstr("Content-Security-Policy: default-src 'none'"));
  EXPECT_EQ(accepted("GET /health")["status"], "ok");
  EXPECT_EQ(accepted("GET /v1/models")["data"], Json::array());
  EXPECT_THAT(refusal("POST /v1/chat/completions"), HasSubstr("no model"));
  EXPECT_EQ(accepted("GET /api/runs")["runs"], Json::array());
  const Json cpu = accepted("GET /api/devices")["devices"].back();
  for (const char* key :
       {"memory_used_bytes", "memory_total_bytes", "load_percent", "temperature_celsius", "power_watts"})
    EXPECT_TRUE(cpu.at(key).is_number() || cpu.at(key).is_null()) << key;
  EXPECT_EQ(stop(SIGTERM), 130);
  EXPECT_FALSE(fs::exists(folder.path() / "fresh"));
  EXPECT_EQ(temper("serve --port 0 --context 9").status, 2);
  expect_failure("serve --port 0 --workspace rows.jsonl", "must be a folder");
}

TEST_F(Page, ShowsNothingOfTheWorkspaceWithoutTheTokenOfThisStart) {
  ASSERT_EQ(temper("train runs/tiny rows.jsonl -o runs/tune --steps 1").status, 0);
  ASSERT_NO_FATAL_FAILURE(start_page());
  const std::string stale = token();
  stop(SIGTERM);
  ASSERT_NO_FATAL_FAILURE(start_page("model"));
  EXPECT_EQ(announced["url"], "http://127.0.0.1:" + to_text(announced["port"]));
  EXPECT_EQ(announced["page_url"], announced["url"].get<std::string>() + "/?token=" + token());
  EXPECT_EQ(token().size(), 32);

  const std::string host = "Host: localhost\r\n";
  for (const std::string line :
       {"GET /api/about", "GET /api/choices", "POST /api/preview", "POST /api/plan", "GET /api/runs",
        "GET /api/run", "PUT /api/run", "DELETE /api/run", "GET /api/run/metrics", "POST /api/run/stop",
        "POST /api/run/resume", "POST /api/run/export", "POST /api/run/download", "GET /api/image",
        "PUT /api/upload", "POST /api/upload", "DELETE /api/upload", "POST /api/run/v1/completions",
        "POST /api/run/v1/chat/completions"}) {
    for (const std::string& headers : {host, host + "Authorization: Bearer " + stale + "\r\n"}) {
      const Reply reply = ask(line + "?run=tune", "", headers);
      ASSERT_EQ(reply.status, 401) << line;
      EXPECT_EQ(reply.error()["code"], "invalid_token");
    }
  }
  for (const char* open : {"/", "/page/main.js", "/health", "/v1/models", "/api/devices"}) {
    const Reply reply = ask(std::string("GET ") + open, "", host);
    EXPECT_EQ(reply.status, 200) << open;
    EXPECT_THAT(reply.head + reply.body, Not(HasSubstr(token())));
  }
  EXPECT_EQ(ask("POST /v1/completions", R"({"prompt": "a"})", host).status, 200);

  // The address may be followed from another page, such as a notebook's, and leaves no cookie.
  const Reply page = ask("GET /?token=" + token(), "", host + "Sec-Fetch-Site: cross-site\r\n");
  EXPECT_EQ(page.status, 200);
  EXPECT_THAT(page.head, AllOf(Not(HasSubstr("Set-Cookie")), HasSubstr("Referrer-Policy: strict-origin")));
  EXPECT_EQ(run("tune")["state"], "finished");
  EXPECT_THAT(read("log"), Not(HasSubstr(token())));
}

TEST_F(Page, RefusesOtherSitesEvenWithTheKey) {
  ASSERT_NO_FATAL_FAILURE(start_page("--api-key k --allow-host Box.test"));
  const auto status = [&](const std::string& headers, const char* line = "GET /api/runs") {
    return ask(line, "", "Authorization: Bearer k\r\n" + headers + "\r\n").status;
  };
  for (const char* own :
       {"Host: localhost:1\r\nOrigin: http://localhost:1", "Host: 192.0.2.1:80", "Host: [2001:db8::1]",
        "Host: box.test\r\nOrigin: https://box.test", "Host: 127.0.0.1:1\r\nOrigin: https://box.test"})
    EXPECT_EQ(status(own), 200) << own;
  for (const char* other :
       {"Host: site.test", "Host: box.test.site.test", "Host: 192.0.2.1.site.test",
        "Host: localhost\r\nOrigin: null", "Host: localhost:1\r\nOrigin: http://localhost:2",
        "Host: localhost\r\nSec-Fetch-Site: same-site"})
    EXPECT_EQ(status(other), 403) << other;
  EXPECT_EQ(status("Host: site.test", "GET /"), 403);
  EXPECT_EQ(status("Host: localhost\r\nSec-Fetch-Site: cross-site", "GET /"), 200);
  EXPECT_EQ(status("Host: site.test", "GET /v1/models"), 200);
  EXPECT_EQ(announced["page_url"], announced["url"].get<std::string>() + "/");
  EXPECT_EQ(ask("GET /").status, 200);
  EXPECT_EQ(ask("GET /api/runs").status, 401);
  EXPECT_EQ(ask("GET /download/guess").status, 404);
}

TEST_F(Page, AKeyToAModelGivesNoWorkspaceUnlessOneIsNamed) {
  const std::string key = "Host: localhost\r\nAuthorization: Bearer k\r\n";
  ASSERT_NO_FATAL_FAILURE(start_page("model --api-key k"));
  EXPECT_EQ(ask("GET /api/devices", "", key).status, 200);
  EXPECT_EQ(ask("PUT /api/upload?name=a.txt", "a", key).status, 404);
  stop(SIGTERM);
  ASSERT_NO_FATAL_FAILURE(start_page("model --api-key k --workspace runs"));
  const std::string served = ask("GET /api/choices", "", key).json()["served"];
  EXPECT_EQ(ask("POST /api/preview", to_text(recipe(Json::object(), served)), key).json()["rows"].size(), 8);
}

TEST_F(Page, ReadsAndWritesNothingOutsideItsWorkspace) {
  fs::create_symlink("../rows.jsonl", inside("link.jsonl"));
  fs::create_symlink("..", inside("up"));
  make_folders(inside("mixed"));
  fs::create_symlink("../../rows.jsonl", inside("mixed/rows.jsonl"));
  ASSERT_EQ(mkfifo(inside("pipe.jsonl").c_str(), 0600), 0);
  folder.write("runs/job.yaml", "model: ../model\ndata: ../rows.jsonl\n");
  ASSERT_EQ(temper("train model rows.jsonl -o runs/foreign --steps 1").status, 0);
  ASSERT_EQ(temper("train runs/tiny rows.jsonl -o runs/half --steps 1 --valid 0.5").status, 0);
  ASSERT_NO_FATAL_FAILURE(start_page());

  const Json none = Json::object();
  for (const std::string& data : {(folder.path() / "rows.jsonl").string(), std::string("../rows.jsonl"),
                                  std::string("tiny/../../rows.jsonl")})
    EXPECT_THAT(refusal("POST /api/preview", recipe(none, "tiny", data)), HasSubstr("outside the workspace"));
  for (const char* data : {"link.jsonl", "up/rows.jsonl", "mixed"}) {
    EXPECT_THAT(refusal("POST /api/preview", recipe(none, "tiny", data)), HasSubstr("symbolic link"));
    EXPECT_THAT(refusal("POST /api/plan", recipe({{"valid", data}})), HasSubstr("symbolic link"));
  }
  EXPECT_THAT(refusal("POST /api/preview", recipe(none, "tiny", "pipe.jsonl")),
              HasSubstr("not a readable file"));
  EXPECT_THAT(refusal("POST /api/plan", recipe(none, "up/model")), HasSubstr("symbolic link"));
  EXPECT_THAT(refusal("POST /api/plan", recipe(none, "job.yaml")), HasSubstr("job files"));
  EXPECT_THAT(refusal("POST /api/plan", recipe({{"adapter", "../adapter"}})), HasSubstr("outside"));
  EXPECT_THAT(refusal("POST /api/preview", recipe({{"chat-template", "../rows.jsonl"}})),
              HasSubstr("outside"));
  EXPECT_THAT(refusal("POST /api/plan", recipe({{"helper-adapter", "../adapter"}})), HasSubstr("outside"));
  EXPECT_THAT(refusal("POST /api/plan", recipe({{"helper-adapter", "up/adapter"}})),
              HasSubstr("symbolic link"));
  EXPECT_THAT(refusal("POST /api/plan", recipe({{"output", "../out"}})), HasSubstr("no option"));
  EXPECT_THAT(refusal("POST /api/plan", recipe({{"lr", "1 --help"}})), HasSubstr("got '1 --help'"));
  for (const char* name :
       {"../out", "up/out", "%2Fout", ".temper/out", "uploads/out", "half/out", "tiny", "a%00b", ""})
    refusal(std::string("PUT /api/run?run=") + name, recipe());

  // These have recorded a base, or data, that lies outside.
  const Json gguf = {{"format", "gguf"}, {"check", true}};
  for (const char* model : {"foreign", "foreign/last"})
    EXPECT_THAT(refusal("POST /api/plan", recipe(none, model)), HasSubstr("outside"));
  EXPECT_THAT(refusal("POST /api/run/v1/completions?run=foreign"), HasSubstr("outside"));
  EXPECT_THAT(refusal("POST /api/run/export?run=foreign", gguf), HasSubstr("outside"));
  EXPECT_THAT(refusal("POST /api/run/export?run=half", gguf), HasSubstr("outside"));
  EXPECT_THAT(refusal("DELETE /api/run?run=half"), HasSubstr("not made here"));
  refusal("POST /api/run/download?run=half&part=../../rows.jsonl");
  refusal("POST /api/run/download?run=tiny");
  refusal("GET /api/image?name=rows.jsonl");

  fs::create_symlink("..", inside("uploads"));
  for (const char* name : {"out.txt", "../../out.txt"}) refusal(std::string("PUT /api/upload?name=") + name);
  refusal("PUT /api/upload?batch=1&name=out.txt");
  refusal("DELETE /api/upload?batch=1");
  EXPECT_TRUE(fs::exists(folder.path() / "rows.jsonl"));
  EXPECT_FALSE(fs::exists(folder.path() / "out.txt") || fs::exists(folder.path() / "out"));
}

TEST_F(Page, StoresAnUploadWholeOrNotAtAllAndReplacesNothing) {
  ASSERT_NO_FATAL_FAILURE(start_page());
  std::string rows;
  while (rows.size() < 5 * kMiB) rows += fmt::format("row {}\n", rows.size());
  EXPECT_EQ(ask("PUT /api/upload?name=a+b/%C3%A9.txt", rows).status, 200);
  EXPECT_EQ(ask("PUT /api/upload?name=a+b/%C3%A9.txt", "other").status, 409);
  EXPECT_TRUE(read("runs/uploads/a b/é.txt") == rows);
  EXPECT_THAT(refusal("PUT /api/upload?name=page.html"), HasSubstr("wanted .jsonl"));
  EXPECT_EQ(accepted("GET /api/choices")["data"]["text"], Json({"rows.jsonl", "uploads/a b"}));

  const std::string head = "PUT /api/upload?name=cut/a.txt HTTP/1.1\r\n" + own_headers() + "Content-Length: ";
  EXPECT_EQ(Client(announced["port"]).ask(head + "17179869185\r\n\r\n").status, 413);
  {
    const Client leaving(announced["port"]);
    leaving.send(head + "100\r\n\r\nhalf");
    ASSERT_TRUE(eventually([&] { return !fs::is_empty(inside("uploads/cut")); }));
  }
  EXPECT_TRUE(eventually([&] { return fs::is_empty(inside("uploads/cut")); }));
}

TEST_F(Page, RemovesAnUploadThatAKilledServerLeft) {
  ASSERT_NO_FATAL_FAILURE(start_page());
  const auto stored = [&] { return entries_of(inside("uploads")).size(); };
  const Client cut_off(announced["port"]);
  cut_off.send("PUT /api/upload?name=a.txt HTTP/1.1\r\n" + own_headers() + "Content-Length: 100\r\n\r\nhalf");
  ASSERT_TRUE(eventually([&] { return stored() == 1; }));
  stop(SIGKILL);
  ASSERT_NO_FATAL_FAILURE(start_page());
  accepted("PUT /api/upload?name=b.txt");
  EXPECT_EQ(shell("ls -A runs/uploads").out, "b.txt\n");
}

TEST_F(Page, OffersAnUploadedFolderOnlyOnceItIsWhole) {
  ASSERT_NO_FATAL_FAILURE(start_page());
  const auto offered = [&] { return accepted("GET /api/choices")["data"]["text"]; };
  for (const char* query : {"batch=1&name=a.txt", "batch=2&name=a.txt", "batch=3&name=a.txt"})
    accepted(std::string("PUT /api/upload?") + query);
  for (const char* query : {"batch=1&name=../b.txt", "batch=1/..&name=b.txt"})
    refusal(std::string("PUT /api/upload?") + query);
  EXPECT_THAT(refusal("POST /api/upload?batch=1&name=both&files=2"), HasSubstr("1 of its 2 files"));
  EXPECT_EQ(offered(), Json({"rows.jsonl"}));

  ASSERT_EQ(shell("touch -t 202001010000 runs/uploads/.batch-3").status, 0);
  accepted("PUT /api/upload?batch=1&name=deep/b.txt");
  EXPECT_THAT(refusal("POST /api/upload?batch=1&name=../both&files=2"), HasSubstr("outside"));
  accepted("POST /api/upload?batch=1&name=both&files=2");
  EXPECT_THAT(refusal("POST /api/upload?batch=2&name=both&files=1"), HasSubstr("exists already"));
  accepted("DELETE /api/upload?batch=2");
  EXPECT_EQ(offered(), Json({"rows.jsonl", "uploads/both"}));
  EXPECT_EQ(shell("test \"$(ls -A runs/uploads)\" = both && test -f runs/uploads/both/deep/b.txt").status, 0);
}

TEST_F(Page, RunsTakeTurnsAndOutliveTheServer) {
  ASSERT_NO_FATAL_FAILURE(start_page());
  accepted("PUT /api/run?run=long", recipe({{"steps", 100000000}}));
  accepted("PUT /api/run?run=cancelled", recipe());
  accepted("PUT /api/run?run=wrong", recipe({{"rank", 0}}));
  const std::string name = std::string(120, 'n');  // too long for a plain tar header
  accepted("PUT /api/run?run=" + name, recipe({{"steps", 3}, {"lr", "1e-2"}}));
  ASSERT_TRUE(eventually([&] { return run("long")["step"].is_number(); }));
  EXPECT_EQ(run(name)["position"], 3);
  accepted("POST /api/run/stop?run=cancelled");
  EXPECT_THAT(refusal("POST /api/run/resume?run=long"), HasSubstr("in use"));
  EXPECT_THAT(refusal("DELETE /api/run?run=long"), HasSubstr("in use"));

  stop(SIGKILL);
  ASSERT_NO_FATAL_FAILURE(start_page());
  EXPECT_EQ(run("long")["state"], "running");
  EXPECT_EQ(run(name)["position"], 2);
  accepted("POST /api/run/stop?run=long");
  ASSERT_TRUE(becomes(name, "finished"));
  EXPECT_EQ(run("long")["state"], "stopped");
  EXPECT_EQ(run("cancelled")["step"], nullptr);
  EXPECT_EQ(run("wrong")["error"], "--rank: wanted a whole number from 1 to 1024, got '0'");

  // It is the command line's run, and tar reads what is downloaded.
  folder.write("got.tar", download("run=" + name));
  ASSERT_EQ(shell("tar xf got.tar && \"$T\" train model rows.jsonl -o typed --steps 3 --lr 1e-2 --threads 1")
                .status,
            0);
  EXPECT_TRUE(read(name + "/adapter_model.safetensors") == read("typed/adapter_model.safetensors"));
  EXPECT_EQ(download("part=run.json&run=" + name), read("runs/" + name + "/run.json"));

  accepted("POST /api/run/export?run=" + name, {{"format", "merged"}});
  ASSERT_TRUE(eventually([&] { return run(name)["exports"][0]["state"] == "finished"; })) << run(name);
  EXPECT_EQ(temper("generate runs/" + name + "/exports/merged -p Hi -n 1").status, 0);
  for (const char* format : {"mlx", "mlx-lora"}) {
    const size_t earlier = run(name)["exports"].size();
    accepted("POST /api/run/export?run=" + name, {{"format", format}});
    ASSERT_TRUE(exports(name, earlier)) << run(name);
    EXPECT_EQ(temper("generate runs/" + name + "/exports/" + format + " -p Hi -n 1").status, 0);
  }

  // The page's job says nothing of a run that replaces it later.
  ASSERT_EQ(shell("touch -t 202001010000 runs/.temper/1.log && \"$T\" train model rows.jsonl -o runs/long "
                  "--overwrite --steps 1")
                .status,
            0);
  EXPECT_EQ(run("long")["model"], fs::canonical(folder.path() / "model").string());
  EXPECT_EQ(run("long")["log"], nullptr);
}

TEST_F(Page, DeletesNoRunOfTheCommandLine) {
  ASSERT_NO_FATAL_FAILURE(start_page());
  accepted("PUT /api/run?run=ours", recipe({{"steps", 1}}));
  ASSERT_TRUE(becomes("ours", "finished"));
  ASSERT_EQ(temper("train runs/ours rows.jsonl -o runs/ours/more --steps 1").status, 0);
  EXPECT_THAT(refusal("DELETE /api/run?run=ours"), HasSubstr("holds the run \"ours/more\""));

  // Another run gets the name, and is cut short.
  ASSERT_EQ(shell("rm -r runs/ours && touch -t 202001010000 runs/.temper/1.log && \"$T\" train runs/tiny "
                  "runs/rows.jsonl -o runs/ours --steps 1 && rm runs/ours/run.json")
                .status,
            0);
  EXPECT_THAT(refusal("DELETE /api/run?run=ours"), HasSubstr("not made here"));
  accepted("POST /api/run/resume?run=ours");
  ASSERT_TRUE(becomes("ours", "finished")) << run("ours");
  EXPECT_THAT(refusal("DELETE /api/run?run=ours"), HasSubstr("not made here"));
}

TEST_F(Page, ResumesAStoppedRunThatOverwritesAnother) {
  const std::string train = "train runs/tiny runs/rows.jsonl -o runs/tune --threads 1 ";
  ASSERT_EQ(temper(train + "--steps 1").status, 0);
  temper("--piped " + train + "--steps 3 --overwrite", "go\nstop\n");
  ASSERT_NO_FATAL_FAILURE(start_page());
  EXPECT_EQ(run("tune")["state"], "stopped");
  EXPECT_EQ(run("tune")["replacing"], true);
  accepted("POST /api/run/resume?run=tune");
  ASSERT_TRUE(becomes("tune", "finished")) << run("tune");
  EXPECT_THAT(run("tune")["log"].get<std::string>(), HasSubstr("Resuming after step 2 of 3"));
}

TEST_F(Page, ResumesAnImageRunOfTheCommandLineToAnUnbrokenRunsAdapter) {
  fs::copy(fixture("image_run"), inside(""), fs::copy_options::recursive);
  ASSERT_EQ(shell("gzip -d runs/pipeline/transformer/*.gz").status, 0);
  const std::string train =
      "train runs/pipeline runs/photos --threads 1 --steps 3 --rank 2 --resolution 32 --trigger sks --flip-x "
      "--repeats 2 "
      "--caption-dropout 0.5 --helper-adapter none --sample-prompt '[trigger], red' --sample-size 32 "
      "--sample-steps 1 -o runs/";
  ASSERT_EQ(temper(train + "whole").status, 0);
  temper("--piped " + train + "broken", "stop\n");
  ASSERT_NO_FATAL_FAILURE(start_page());
  EXPECT_EQ(run("broken")["state"], "stopped");
  EXPECT_EQ(run("stopped")["resume_problem"], "its record does not hold its resolutions and prompts");
  accepted("POST /api/run/resume?run=broken");
  ASSERT_TRUE(becomes("broken", "finished")) << run("broken");
  ASSERT_EQ(run("broken")["samples"], run("whole")["samples"]);
  for (const std::string& file :
       {run("whole")["samples"].back().get<std::string>(), std::string("adapter_model.safetensors")})
    EXPECT_TRUE(read("runs/broken/" + file) == read("runs/whole/" + file)) << file;
}

TEST_F(Page, ARunTakesTheDeviceFromTheChat) {
  ASSERT_EQ(temper("train runs/tiny rows.jsonl -o runs/tune --steps 1").status, 0);
  ASSERT_NO_FATAL_FAILURE(start_page());
  const Json question = {{"prompt", "The"}, {"temperature", 0}, {"max_tokens", 200}};
  EXPECT_EQ(accepted("POST /api/run/v1/completions?run=tune", question)["choices"][0]["text"],
            temper("generate runs/tune --raw -p The --temperature 0 -n 200 --json").json()["text"]);
  EXPECT_THAT(refusal("POST /api/run/v1/completions?run=tune", {{"prompt", "a"}, {"n", 0}}), HasSubstr("n"));
#ifdef __linux__
  const auto is_loaded = [&] {
    return shell(fmt::format("grep -qsF '{}' /proc/[0-9]*/maps", fs::canonical(inside("tiny")).string()))
               .status == 0;
  };
  EXPECT_TRUE(is_loaded());
  accepted("PUT /api/run?run=next", recipe({{"rank", 0}}));
  ASSERT_TRUE(becomes("next", "failed"));
  EXPECT_FALSE(is_loaded());
#endif
}

TEST_F(Page, ShowsOldAndDamagedRunsAndSaysWhyAQueueCannotBeRead) {
  fs::copy(fixture("runs/with_defaults/finished"), inside("old"));
  make_folders(inside("odd"));
  folder.write("runs/odd/metrics.jsonl", "{\"step\": \"x\", \"loss\": []}\n{\"step\"");
  folder.write("runs/odd/.lock", R"({"options": 5, "base": [], "device": {}, "data": "x"})");
  folder.write("runs/odd/run.json", R"({"result": [1]})");
  ASSERT_NO_FATAL_FAILURE(start_page());
  EXPECT_EQ(accepted("GET /api/runs")["runs"].size(), 2);
  EXPECT_EQ(run("old")["state"], "finished");
  EXPECT_EQ(run("old")["steps"], 33);
  EXPECT_EQ(run("odd")["resume_problem"], "its record is damaged");
  make_folders(inside(".temper"));
  folder.write("runs/.temper/queue.json", R"({"format_version": 2})");
  EXPECT_THAT(refusal("PUT /api/run?run=new", recipe()), HasSubstr("a newer Temper"));
  folder.write("runs/.temper/queue.json", R"({"format_version": 1, "jobs": [{}]})");
  EXPECT_THAT(refusal("GET /api/runs"), HasSubstr("damaged"));
}

TEST(PageMetrics, ComeInWholeLinesAndStartAgainWhenStepsAreTakenAgain) {
  const TemporaryFolder run;
  std::string cursor;
  const auto next = [&](const char* text) {
    run.write("metrics.jsonl", text);
    const Json part = web::read_metrics(run.path(), cursor);
    cursor = part["cursor"];
    return std::pair<bool, std::string>(part["reset"], part["lines"]);
  };
  using Part = std::pair<bool, std::string>;
  EXPECT_EQ(next("1a\n2"), Part(true, "1a\n"));
  EXPECT_EQ(next("1a\n2a\n"), Part(false, "2a\n"));
  EXPECT_EQ(next("1a\n2a\n"), Part(false, ""));
  EXPECT_EQ(next("1a\n2b\n3b\n"), Part(true, "1a\n2b\n3b\n"));
  EXPECT_EQ(next("1a\n"), Part(true, "1a\n"));
}

TEST(PageLocks, OnlyAHolderIsSignalled) {
  const TemporaryFolder folder;
  const Path file = folder.write("lock", "");
  const web::Descriptor reading(open(file.c_str(), O_RDONLY));
  const pid_t reader = web::spawn({.program = "/bin/sleep", .arguments = {"600"}}, reading.get(), -1, -1);
  EXPECT_FALSE(web::is_locked(file));
  {
    const FileLock ours(file);
    EXPECT_TRUE(web::is_locked(file));
    EXPECT_FALSE(web::terminate_holders(file));
  }
  int status = 0;
  kill(reader, SIGKILL);
  waitpid(reader, &status, 0);
  EXPECT_EQ(WTERMSIG(status), SIGKILL);
}

#if __has_include(<rapidcheck.h>)
TEST(PageNames, NoneThatIsAcceptedLeavesTheWorkspace) {
  const TemporaryFolder folder;
  make_folders(folder.path() / "in/a");
  fs::create_symlink("../..", folder.path() / "in/a/up");
  const web::Workspace workspace(folder.path() / "in");
  const std::vector<std::string> pieces{"a", "/", "/", "..", ".", "up", "-", "\\", std::string(1, '\0'), "é"};
  int accepted = 0;
  EXPECT_TRUE(rc::check([&] {
    for (int round = 0; round < 20; ++round) {
      std::string name;
      for (int left = *rc::gen::inRange(0, 8); left > 0; --left) name += *rc::gen::elementOf(pieces);
      try {
        const Path real = fs::weakly_canonical(workspace.path_of(name).c_str());
        RC_ASSERT(real.string().starts_with(workspace.root().string() + "/"));
        RC_ASSERT(workspace.name_of(real).value_or("") == name);
        ++accepted;
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      }
    }
  }));
  EXPECT_GT(accepted, 50);
}
#endif

}  // namespace
}  // namespace temper::server
