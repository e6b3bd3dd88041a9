// The web page trains, resumes and uses a tune as the command line does.

#include "server/page.h"

namespace temper::server {
namespace {

TEST_F(Page, ReachesTheBestAndTheLastAdapterAndDefaultsToWhatTheRunMeans) {
  std::string held_out;
  for (int i = 0; i < 6; ++i)
    held_out += to_text({{"text", fmt::format("{} zebras quiz {}", i, 977 * i)}}) + "\n";
  folder.write("runs/other.jsonl", held_out);
  folder.write("runs/one.jsonl", R"({"prompt": "Say one", "completion": "one"})");
  const std::string train = "train runs/tiny runs/one.jsonl --threads 1 -o runs/";
  ASSERT_EQ(
      temper(train + "over --valid runs/other.jsonl --train-embeddings --lr 2e-2 --steps 40 --eval-every 4")
          .status,
      0);
  ASSERT_EQ(temper(train + "plain --steps 1").status, 0);
  ASSERT_NO_FATAL_FAILURE(start_page());
  EXPECT_EQ(run("plain")["adapters"], Json::array());
  const Json over = run("over"), &adapters = over["adapters"];
  ASSERT_EQ(adapters.size(), 2) << over;
  EXPECT_EQ(adapters[0]["name"], "best");
  EXPECT_EQ(adapters[1]["step"], 40);

  const auto continued = [&](const std::string& query) {
    const Json question = {{"prompt", "The"}, {"temperature", 0}, {"max_tokens", 12}};
    return accepted("POST /api/run/v1/completions?run=over" + query, question)["choices"][0]["text"];
  };
  std::vector<Json> texts;
  for (size_t i = 0; i < 2; ++i) {
    const std::string name = adapters[i]["name"];
    texts.push_back(continued("&adapter=" + name));
    EXPECT_EQ(
        texts[i],
        temper("generate runs/over/" + name + " --raw -p The --temperature 0 -n 12 --json").json()["text"]);
    accepted("POST /api/run/export?run=over",
             {{"format", "merged"}, {"type", "f32"}, {"adapter", name}, {"check", true}});
    ASSERT_TRUE(exports("over", i)) << run("over");
    const Json exported = run("over")["exports"][i];
    EXPECT_EQ(exported["folder"], "exports/merged-f32-" + name);
    EXPECT_NEAR(exported["result"]["export_loss"], adapters[i]["valid_loss"], 1e-3);
  }
  EXPECT_NE(texts[0], texts[1]);
  EXPECT_EQ(continued(""), texts[0]);
  EXPECT_EQ(accepted("POST /api/run/v1/completions?run=over",
                     {{"prompt", "The"}, {"seed", 3}})["choices"][0]["text"],
            temper("generate runs/over --raw -p The --seed 3 -n 16 --json").json()["text"]);
  EXPECT_THAT(refusal("POST /api/run/v1/completions?run=over&adapter=../plain"), HasSubstr("best or last"));
  EXPECT_THAT(refusal("POST /api/run/export?run=over", {{"format", "gguf"}, {"adapter", "../x"}}),
              HasSubstr("best or last"));
}

TEST_F(Page, PreviewsTrainsAndRestartsWithTheTextOptions) {
  folder.write("runs/latin.csv", "prompt,completion\ncaf\xe9,<|im_start|>\ntea,no\n");
  folder.write("runs/own.jinja",
               "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>"
               "{% if m.role == 'user' and enable_thinking is false %}(quick){% endif %}{% endfor %}"
               "{% if add_generation_prompt %}[assistant]{% endif %}");
  ASSERT_NO_FATAL_FAILURE(start_page());
  EXPECT_EQ(accepted("GET /api/choices")["templates"], Json({"own.jinja"}));
  const Json wanted = recipe({{"encoding", "latin1"},
                              {"system", "--Be\nbrief."},
                              {"thinking", "off"},
                              {"chat-template", "own.jinja"},
                              {"special-tokens", "<|im_start|>"},
                              {"allow-cut-rows", true},
                              {"allow-untrained-tokens", true},
                              {"steps", 2}},
                             "tiny", "latin.csv");
  const Json spans = accepted("POST /api/preview", wanted)["rows"][0]["spans"];
  EXPECT_EQ(spans[0]["text"], "[system]--Be\nbrief.<|im_end|>[user]café<|im_end|>(quick)[assistant]");
  accepted("PUT /api/run?run=page", wanted);
  ASSERT_TRUE(becomes("page", "finished")) << run("page");
  EXPECT_EQ(run("page")["system"], "--Be\nbrief.");

  // Given the tune's system message, the base gets the tune's prompt.
  const Json user = {{"role", "user"}, {"content", "Hi"}},
             system = {{"role", "system"}, {"content", "--Be\nbrief."}};
  const auto prompt_tokens = [&](Json question) {
    question["max_tokens"] = 1;
    return accepted("POST /api/run/v1/chat/completions?run=page", question)["usage"]["prompt_tokens"];
  };
  const Json trained = temper("generate runs/page -p Hi -n 1 --json").json()["prompt_tokens"];
  EXPECT_EQ(prompt_tokens({{"messages", {user}}}), trained);
  EXPECT_EQ(prompt_tokens({{"model", "base"}, {"messages", {system, user}}}), trained);

  // As the command line leaves it when it is killed before its first checkpoint.
  ASSERT_EQ(shell("mkdir runs/typed && cp runs/page/.lock runs/page/metrics.jsonl runs/typed").status, 0);
  accepted("POST /api/run/resume?run=typed");
  ASSERT_TRUE(becomes("typed", "finished")) << run("typed");
  EXPECT_TRUE(read("runs/typed/adapter_model.safetensors") == read("runs/page/adapter_model.safetensors"));

  stop(SIGTERM);
  ASSERT_NO_FATAL_FAILURE(start_page("runs/page"));
  EXPECT_EQ(accepted("GET /api/about")["served_systems"], Json({{"runs/page", "--Be\nbrief."}}));
}

}  // namespace
}  // namespace temper::server
