// The tune that is used is the tune that was trained.

#include <fmt/format.h>

#include "cli/program.h"

namespace temper {
namespace {

using ::testing::Not;

class Tunes : public Cli {
 protected:
  Json json_of(const std::string& arguments, const std::string& input = "") {
    const Outcome outcome = temper(arguments + " --json", input);
    EXPECT_EQ(outcome.status, 0) << arguments << "\n" << outcome.err;
    messages = outcome.err;
    return outcome.status == 0 ? outcome.json() : Json::object();
  }
  Json answer(const std::string& model) { return json_of("generate " + model + " -p Hello -n 12 --seed 3"); }
  double loss(const std::string& model) { return json_of("eval " + model + " rows.jsonl").at("loss"); }

  void write_chats(const std::vector<std::string>& systems) const {
    std::string rows;
    for (const std::string& system : systems)
      rows +=
          to_text({{"system", system}, {"prompt", fmt::format("Q{}", rows.size())}, {"completion", "A"}}) +
          "\n";
    folder.write("chats.jsonl", rows);
  }

  void patch(const std::string& name, const Json& changes) const {
    Json json = Json::parse(read(name));
    json.merge_patch(changes);
    folder.write(name, json.dump());
  }

  std::string messages;  // of the last json_of()
};

TEST_F(Tunes, ASystemMessageThatAllRowsShareIsTheDefaultEverywhere) {
  const std::string system = "Say \"ja\"\\\n{{ x }} é";
  write_chats({system, system, system});
  json_of("train model chats.jsonl -o run --steps 2 --lr 0.01");
  const Json wanted = answer("run --system '" + system + "'");
  EXPECT_EQ(answer("run"), wanted);
  EXPECT_THAT(messages, HasSubstr("Chats without a system message get the run's"));
  EXPECT_EQ(answer("model --adapter run"), wanted);
  EXPECT_EQ(json_of("chat run -n 12 --seed 3", "Hello\n"), wanted);
  for (const std::string format : {"merged", "gguf"}) {
    json_of(fmt::format("export run -o {0} --format {0} --type f32 --no-check", format));
    EXPECT_EQ(answer(format), wanted);
    EXPECT_EQ(answer(format + " --system Hi"), answer("run --system Hi"));
  }
  EXPECT_EQ(answer("run --no-system")["prompt_tokens"], answer("model")["prompt_tokens"]);

  // Training on keeps it, for rows that have none.
  write_chats({"", ""});
  json_of("train run chats.jsonl -o more --steps 1");
  EXPECT_EQ(answer("more")["prompt_tokens"], wanted["prompt_tokens"]);

  write_chats({"Be brief.", "Be brief."});
  json_of("train model chats.jsonl -o run --overwrite --steps 1");
  json_of("export run -o gguf --format gguf --overwrite --no-check");
  EXPECT_THAT(read("gguf.Modelfile"), HasSubstr("\nSYSTEM \"\"\"Be brief.\"\"\"\n"));
}

TEST_F(Tunes, ADevelopersMessageThatAllRowsShareKeepsItsRole) {
  const auto chat = [](const char* question) {
    return to_text({{"messages",
                     {{{"role", "developer"}, {"content", "Be brief."}},
                      {{"role", "user"}, {"content", question}},
                      {{"role", "assistant"}, {"content", "A"}}}}}) +
           "\n";
  };
  folder.write("chats.jsonl", chat("Q") + chat("R"));
  folder.write("bare.jsonl", R"({"prompt": "Q", "completion": "A"})");
  json_of("train model chats.jsonl -o run --steps 1");
  EXPECT_TRUE(json_of("export run -o merged --format merged").at("export_loss").is_number());
  json_of("export run -o gguf --format gguf --no-check");
  json_of("train run bare.jsonl -o more --steps 1");
  for (const std::string model : {"run", "merged", "gguf", "more"}) {
    EXPECT_THAT(temper("preview " + model + " bare.jsonl").out,
                HasSubstr("\n<|im_start|>developer\nBe brief.<|im_end|>\n<|im_start|>user"))
        << model;
  }
}

TEST_F(Tunes, HeldOutRowsAreReadAgainAsTrainingReadThem) {
  write_chats({"", "", "", "", ""});
  folder.write("bare.jsonl", read("chats.jsonl"));
  write_chats({"Be brief.", "Be brief."});
  for (const std::string system : {"", " --system Hi"}) {
    const std::string train = "train model chats.jsonl -o run --steps 1 --valid bare.jsonl" + system;
    const double trained = json_of(train + " --overwrite").at("valid_loss_after");
    json_of(train + " --resume");
    for (const std::string flags : {"", " --no-system", " --system Ho"}) {
      EXPECT_NEAR(
          json_of("export run -o out --format merged --type f32 --overwrite" + flags).at("export_loss"),
          trained, 1e-3);
    }
  }
}

TEST_F(Tunes, AGgufAdapterComesWithTheTemplateThatItNeeds) {
  write_chats({"Be brief.", "Be brief."});
  json_of("train model chats.jsonl -o run --steps 1");
  json_of("export run -o lora.gguf --format gguf-lora --no-check");
  EXPECT_THAT(messages, HasSubstr("--format gguf --chat-template lora.gguf.jinja`"));
  json_of("export model -o base.gguf --format gguf --chat-template lora.gguf.jinja --no-check");
  EXPECT_EQ(answer("base.gguf")["prompt_tokens"], answer("run")["prompt_tokens"]);
  json_of("export run -o lora.gguf --format gguf-lora --no-check --no-system --overwrite");
  EXPECT_FALSE(fs::exists(folder.path() / "lora.gguf.jinja"));
}

TEST_F(Tunes, ASystemMessageThatOnlySomeRowsHaveIsNoDefault) {
  for (const auto& systems : {std::vector<std::string>{"A", "A", "B"}, {"A", "A", ""}, {"", "A", "A"}}) {
    write_chats(systems);
    json_of("train model chats.jsonl -o run --overwrite --steps 1");
    EXPECT_EQ(answer("run")["prompt_tokens"], answer("model")["prompt_tokens"]);
  }
}

TEST_F(Tunes, TheTemplateAndThinkingOfTrainingAreTheDefault) {
  folder.write("own.jinja",
               "{% for m in messages %}{{ m.content }}<|im_end|>{% if m.role == 'user' %}"
               "{{ 'No thought. ' if enable_thinking is false }}{% endif %}{% endfor %}");
  write_chats({"", ""});
  const std::string flags = " --chat-template own.jinja --thinking off";
  json_of("train model chats.jsonl -o run --steps 1" + flags);
  const Json wanted = answer("model" + flags)["prompt_tokens"];
  fs::remove(folder.path() / "own.jinja");
  EXPECT_EQ(answer("run")["prompt_tokens"], wanted);
  EXPECT_LT(answer("run --thinking on")["prompt_tokens"], wanted);
  json_of("export run -o merged --format merged --no-check");
  EXPECT_EQ(answer("merged")["prompt_tokens"], wanted);
  json_of("train model chats.jsonl -o run --steps 1 --resume");
  EXPECT_THAT(messages, HasSubstr("finished already"));
}

TEST_F(Tunes, ARunKeepsItsTemplateWhenItsBaseGetsAnother) {
  json_of("train model rows.jsonl -o run --steps 1");
  const Json wanted = answer("run");
  EXPECT_THAT(messages, Not(HasSubstr("template")));
  folder.write("model/chat_template.jinja", "{{ messages[-1].content }}<|im_end|>");
  EXPECT_EQ(answer("run"), wanted);
  EXPECT_THAT(messages, HasSubstr("the chat template of its training"));

  fs::remove(folder.path() / "model/chat_template.jinja");
  patch("model/tokenizer_config.json", {{"chat_template", nullptr}});
  json_of("train model rows.jsonl -o run --overwrite --steps 1");
  const Json raw = answer("run");
  folder.write("model/chat_template.jinja", "Q: {{ messages[-1].content }}<|im_end|>");
  EXPECT_EQ(answer("run"), raw);
}

TEST_F(Tunes, TheTemplateBesideAnotherProgramsAdapterIsUsed) {
  const std::string own = "{{ messages[-1].content }}<|im_end|>";
  folder.write("own.jinja", own);
  const Json wanted = answer("model --adapter adapter --chat-template own.jinja");
  ASSERT_NE(answer("model --adapter adapter"), wanted);
  folder.write("adapter/tokenizer_config.json", to_text({{"chat_template", own}}));
  EXPECT_EQ(answer("model --adapter adapter"), wanted);
  json_of("export model --adapter adapter -o merged --format merged --type f32 --no-check");
  EXPECT_EQ(answer("merged"), wanted);
  folder.write("adapter/tokenizer_config.json", "{");
  expect_failure("generate model --adapter adapter -p Hi", "adapter/tokenizer_config.json:1:");
}

TEST_F(Tunes, AnAdaptersOwnTokenizerIsUsedExportedAndKeptByARun) {
  Json tokenizer = Json::parse(read("model/tokenizer.json"));
  tokenizer["added_tokens"].back()["content"] = "<STORM>";
  folder.write("adapter/tokenizer.json", tokenizer.dump());
  folder.write("adapter/tokenizer_config.json", read("model/tokenizer_config.json"));
  const Json wanted = Json::array({tokenizer["added_tokens"].back()["id"]});
  json_of("train model rows.jsonl --adapter adapter -o run --steps 1 --valid 0.25");
  fs::remove_all(folder.path() / "adapter");
  json_of("train run rows.jsonl -o run --steps 1 --valid 0.25 --overwrite");
  for (const std::string format : {"merged", "gguf"})
    json_of("export run -o " + format + " --format " + format);
  for (const std::string model : {"run", "run/best", "merged", "gguf"})
    EXPECT_EQ(json_of("tokenize " + model, "<STORM>")["ids"], wanted) << model;

  json_of("train model rows.jsonl -o run --steps 1 --overwrite");
  EXPECT_NE(json_of("tokenize run", "<STORM>")["ids"], wanted);
  EXPECT_FALSE(fs::exists(folder.path() / "run/tokenizer"));
}

TEST_F(Tunes, SamplingIsTheFlagsOrElseTheModelsOrElseOurs) {
  const std::string flags = " --temperature 1.5 --top-k 9 --top-p 0.8 --min-p 0.01 --repetition-penalty 1.2";
  const Json ours = answer("model"), theirs = answer("model" + flags),
             greedy = answer("model --temperature 0");
  ASSERT_TRUE(ours != theirs && ours != greedy);
  EXPECT_EQ(answer("model --temperature 0.7 --top-p 0.95"), ours);
  for (const std::string format : {"merged", "gguf"}) {
    for (const auto& [given, wanted] : {std::pair(flags, theirs), {"", ours}, {" --temperature 0", greedy}}) {
      json_of(fmt::format("export model -o {0} --format {0} --type f32 --overwrite --no-check{1}", format,
                          given));
      EXPECT_EQ(answer(format), wanted) << format << given;
    }
  }
  EXPECT_THAT(read("gguf.Modelfile"),
              AllOf(HasSubstr("PARAMETER temperature 0\n"), HasSubstr("PARAMETER repeat_penalty 1\n")));

  folder.write("model/generation_config.json", R"({"do_sample": true, "temperature": 1.5, "top_k": 9,
      "top_p": 0.8, "min_p": 0.01, "repetition_penalty": 1.2})");
  EXPECT_EQ(answer("model"), theirs);
  EXPECT_EQ(json_of("chat model -n 12 --seed 3", "Hello\n"), theirs);
  EXPECT_EQ(answer("model --temperature 0.7 --top-k 0 --top-p 0.95 --min-p 0 --repetition-penalty 1"), ours);
  folder.write("model/generation_config.json", R"({"do_sample": false, "temperature": 1.5, "top_k": -1})");
  EXPECT_EQ(answer("model"), greedy);
  folder.write("model/generation_config.json", R"({"top_p": 7})");
  expect_failure("generate model -p Hi", "generation_config.json");
}

TEST_F(Tunes, AReplacedBaseIsRefusedWhereItIsImpliedAndWarnedOfWhereItIsNamed) {
  json_of("train model rows.jsonl -o run --steps 2 --lr 0.01");
  json_of("export run -o other --format merged --no-check");
  const std::string weights = read("model/model.safetensors");
  folder.write("model/model.safetensors", read("other/model.safetensors"));
  for (const std::string command :
       {"eval run rows.jsonl", "generate run -p Hi", "chat run", "serve run --port 0",
        "train run rows.jsonl -o more", "export run -o out --format merged --no-check",
        "export run -o out --format gguf-lora --no-check"})
    expect_failure(command, "run was trained on other weights than those of");
  EXPECT_FALSE(fs::exists(folder.path() / "out"));
  loss("model --adapter run");
  EXPECT_THAT(messages, HasSubstr("warning: run was trained on other weights"));

  folder.write("model/model.safetensors", weights);
  loss("run");
  EXPECT_THAT(messages, Not(HasSubstr("was trained on")));
}

TEST_F(Tunes, ABasesConfigurationMayBeWrittenOtherwiseButNotComputeOtherwise) {
  json_of("train model rows.jsonl -o run --steps 1");
  const double wanted = loss("run");
  Json scaling = Json::parse(read("model/config.json")).at("rope_parameters");
  const Json theta = scaling.at("rope_theta");
  scaling.erase("rope_theta");
  patch("model/config.json", {{"transformers_version", "4.50.0"},
                              {"use_cache", false},
                              {"pad_token_id", 0},
                              {"mlp_bias", nullptr},
                              {"rope_parameters", nullptr},
                              {"rope_theta", theta},
                              {"rope_scaling", scaling}});
  EXPECT_EQ(loss("run"), wanted);
  EXPECT_THAT(messages, Not(HasSubstr("was trained on")));

  const std::string config = read("model/config.json");
  for (const char* change : {R"({"rms_norm_eps": 0.5})", R"({"rope_theta": 200})",
                             R"({"hidden_act": "gelu"})", R"({"rope_scaling": {"factor": 2}})"}) {
    folder.write("model/config.json", config);
    patch("model/config.json", Json::parse(change));
    expect_failure("eval run rows.jsonl", "run was trained on another configuration");
  }
}

TEST_F(Tunes, ARunMeansItsBestAdapterWhereTheLastIsClearlyWorse) {
  std::string others;
  for (const char* text : {"QZ#X", "J%K@9", "V+Y=7", "G&8/U", "F*5~L"})
    others += to_text({{"text", text}}) + "\n";
  folder.write("others.jsonl", others);
  const std::string train = "train model rows.jsonl -o run --overwrite --steps 100 --lr 0.02 --eval-every 4";
  const Json result = json_of(train + " --valid others.jsonl");
  EXPECT_THAT(messages, HasSubstr("run means that one"));
  const double best = result.at("best_valid_loss"), last = result.at("valid_loss_after");
  ASSERT_GT(last, 1.05 * best);
  const auto held_out = [&](const std::string& model) {
    return json_of("eval " + model + " others.jsonl").at("loss").get<double>();
  };
  for (const char* name : {"run/best", "run/", "model --adapter run", "run"})
    EXPECT_NEAR(held_out(name), best, 1e-4);
  EXPECT_THAT(messages, AllOf(HasSubstr("Using the best adapter"), HasSubstr("run/last")));
  for (const char* name : {"run/last", "run/last/", "model --adapter run/last"})
    EXPECT_NEAR(held_out(name), last, 1e-4);
  EXPECT_NEAR(json_of("export run -o out --format merged --type f32").at("export_loss"), best, 1e-3);
  EXPECT_NEAR(json_of("export run/last -o out --format merged --type f32 --overwrite").at("export_loss"),
              last, 1e-3);

  // Four rows decide nothing.
  folder.write("others.jsonl", others.substr(others.find('\n') + 1));
  const Json few = json_of(train + " --valid others.jsonl");
  ASSERT_GT(few.at("valid_loss_after"), 1.05 * few.at("best_valid_loss").get<double>());
  EXPECT_NEAR(held_out("run"), few.at("valid_loss_after"), 1e-4);
}

TEST_F(Tunes, AnUnfinishedRunSaysSo) {
  json_of("train model rows.jsonl -o run --steps 2 --save-every 1 --valid 0.25");
  loss("run");
  EXPECT_THAT(messages, Not(HasSubstr("unfinished")));
  patch("run/run.json", {{"result", {{"interrupted", true}, {"steps", 1}}}});
  for (const char* name : {"run", "run/best", "model --adapter run/last"}) {
    loss(name);
    EXPECT_THAT(messages, HasSubstr("run is unfinished: it stopped after step 1 of 2"));
  }
  for (const char* name : {"run.json", "adapter_config.json"}) fs::remove(folder.path() / "run" / name);
  expect_failure("generate run -p Hi", "run is unfinished, and has no adapter yet");
}

TEST_F(Tunes, ChatRefusesALineWithoutEnd) {
  const Outcome outcome = shell("\"$T\" chat model </dev/zero");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("a line of standard input is over 1.00 MiB"));
}

}  // namespace
}  // namespace temper
