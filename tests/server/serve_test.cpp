// `temper serve` as a process.

#include <list>

#include "server/serving.h"

namespace temper::server {
namespace {

using ::testing::Not;

class Serve : public Serving {
 protected:
  Json served(const std::string& model, const Json& sampling = {{"temperature", 0}}) const {
    Json body = {
        {"model", model}, {"messages", {{{"role", "user"}, {"content", kQuestion}}}}, {"max_tokens", 20}};
    body.update(sampling);
    const Json answer = Client(announced["port"]).post("/v1/chat/completions", body).json();
    return {answer.at("choices")[0]["message"]["content"], answer["usage"]["prompt_tokens"]};
  }

  Json fresh(const std::string& model, const std::string& sampling = "--temperature 0") const {
    const Json answer = temper(fmt::format("chat {} {} -n 20 --json", model, sampling), kQuestion).json();
    return {answer["text"], answer["prompt_tokens"]};
  }

  // A run folder of the tiny adapter, at another strength.
  void make_run(const std::string& name, const std::string& quantize = "none") const {
    fs::copy(folder.path() / "adapter", folder.path() / name);
    Json config = Json::parse(read("adapter/adapter_config.json"));
    config.update({{"lora_alpha", 24}, {"base_model_name_or_path", (folder.path() / "model").string()}});
    folder.write(name + "/adapter_config.json", to_text(config));
    folder.write(name + "/run.json", to_text({{"format_version", 1}, {"base", {{"quantize", quantize}}}}));
  }

  void expect_misuse(const std::string& arguments, const std::string& message) const {
    const Outcome outcome = temper("serve model --port 0 " + arguments);
    EXPECT_EQ(outcome.status, 2) << arguments;
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }

  static constexpr const char* kQuestion = "The kettle is on, and the cat is asleep. What now?";
};

TEST_F(Serve, EachAdapterAndTheBaseAnswerAsAFreshRunDoes) {
  make_run("run");
  const Json a = fresh("model --adapter adapter"), none = fresh("model"), b = fresh("run");
  ASSERT_TRUE(a != none && none != b && a != b);
  ASSERT_NO_FATAL_FAILURE(start("model --adapter a=adapter --adapter b=run"));
  EXPECT_EQ(announced["models"], Json({"model", "a", "b"}));
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(served("a"), a);
    EXPECT_EQ(served("model"), none);
    EXPECT_EQ(served("b"), b);
  }
  EXPECT_EQ(served("a", {{"temperature", 0.9}, {"top_p", 0.8}, {"seed", 5}}),
            fresh("model --adapter adapter", "--temperature 0.9 --top-p 0.8 --seed 5"));
  EXPECT_EQ(stop(SIGTERM), 130);

  ASSERT_NO_FATAL_FAILURE(start("--adapter a=adapter run/"));
  EXPECT_EQ(served("run"), b);
  EXPECT_EQ(served("base"), none);
  EXPECT_EQ(served("a"), a);
  EXPECT_EQ(stop(SIGINT), 130);

  ASSERT_NO_FATAL_FAILURE(start("model --adapter adapter"));
  EXPECT_EQ(served("model"), a);
  EXPECT_EQ(served("base"), none);
}

TEST_F(Serve, EachTuneHasItsOwnSystemMessageAndSampling) {
  for (const std::string name : {"a", "b"}) {
    make_run(name);
    folder.write(name + "/run.json",
                 to_text({{"format_version", 1}, {"system", name == "a" ? "Yes." : "Say no."}}));
  }
  folder.write("b/generation_config.json", R"({"do_sample": false})");
  ASSERT_NO_FATAL_FAILURE(start("a --adapter b=b"));
  EXPECT_EQ(served("a"), fresh("a --system Yes."));
  EXPECT_EQ(served("base"), fresh("model"));
  EXPECT_EQ(served("b", Json::object()), fresh("b --system 'Say no.'"));
  EXPECT_EQ(served("a", {{"seed", 5}}), fresh("a", "--temperature 1 --top-p 1 --seed 5"));
}

TEST_F(Serve, AMissingAdapterStopsTheStart) {
  expect_failure("serve model --port 0 --adapter a=adapter --adapter b=nowhere", "nowhere");
  expect_failure("serve model --port 0 --adapter nowhere", "nowhere");
}

TEST_F(Serve, RefusesTunesOfDifferentlyQuantisedBases) {
  make_run("run", "nf4");
  expect_failure("serve model --port 0 --adapter a=adapter --adapter b=run", "choose with --quantize");
}

TEST_F(Serve, WarnsOfATemplateWithoutToolsOnlyOnceARequestHasSome) {
  folder.write("model/chat_template.jinja",
               "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
               "{% if add_generation_prompt %}assistant: {% endif %}");
  ASSERT_NO_FATAL_FAILURE(start("model"));
  served("model");
  EXPECT_THAT(read("log"), Not(HasSubstr("warning")));
  served("model", Json::parse(R"({"tools": [{"function": {"name": "f"}}], "max_tokens": 1})"));
  EXPECT_THAT(read("log"), HasSubstr("no place for tools"));
}

TEST_F(Serve, RefusesWrongUsage) {
  const ScopedEnvironment no_key("TEMPER_API_KEY", std::nullopt);
  // Both are loopback addresses, so a broken rule would open nothing to the network.
  expect_misuse("--host 127.0.0.2", "needs --api-key");
  expect_misuse("--host ::1", "needs --api-key");
  expect_misuse("--host nowhere --api-key k", "wanted an IP address");
  expect_misuse("--api-key ''", "empty");
  expect_misuse("--api-key 'a b'", "without spaces");
  expect_misuse("--adapter =adapter", "wanted NAME=DIR");
  expect_misuse("--adapter model=adapter", "two models would be named 'model'");
}

TEST_F(Serve, TakesMoreConnectionsThanTheShellsLimitOfOpenFiles) {
  ASSERT_NO_FATAL_FAILURE(start("", "ulimit -Sn 32 &&"));
  std::list<Client> clients;
  for (int i = 0; i < 64; ++i) ASSERT_EQ(clients.emplace_back(announced["port"]).get("/health").status, 200);
  EXPECT_EQ(clients.front().get("/health").status, 200);
}

TEST_F(Serve, TakesItsKeyFromTheEnvironmentAndNeverShowsIt) {
  ASSERT_NO_FATAL_FAILURE(start("model", "TEMPER_API_KEY=sesame"));
  Client client(announced["port"]);
  EXPECT_EQ(client.get("/health").status, 200);
  EXPECT_EQ(client.get("/v1/models").status, 401);
  EXPECT_EQ(client.ask(request_text("GET /v1/models", "", "Authorization: Bearer sesame\r\n")).status, 200);
  expect_failure("serve model --port " + to_text(announced["port"]), "it is in use");
  EXPECT_EQ(stop(SIGTERM), 130);
  EXPECT_THAT(read("log") + to_text(announced), Not(HasSubstr("sesame")));
}

}  // namespace
}  // namespace temper::server
