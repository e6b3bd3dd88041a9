// Thinking and chat_template_kwargs, from the rows and the flags through the run to its uses.

#include "cli/program.h"

namespace temper {
namespace {

class Thinking : public Cli {
 protected:
  Thinking() {
    folder.write(
        "model/chat_template.jinja",
        "{{ tone }}{{ 'Ponder. ' if enable_thinking is not false }}{% for m in messages %}"
        "{{ '<think>' + m.thinking + '</think>' if m.thinking }}{{ m.content }}<|im_end|>{% endfor %}");
    folder.write("plain.jsonl", R"({"prompt": "Q", "completion": "A"})");
    folder.write("reasoned.jsonl", R"({"prompt": "Q", "completion": "<think>Hm</think>A"})");
  }

  Outcome succeed(const std::string& arguments, const std::string& input = "") const {
    Outcome outcome = temper(arguments, input);
    EXPECT_EQ(outcome.status, 0) << arguments << "\n" << outcome.err;
    return outcome;
  }
  Json prompt_tokens(const std::string& model) const {
    return succeed("generate " + model + " -p Q -n 1 --json").json()["prompt_tokens"];
  }
  // Of each row, up to its question.
  std::vector<std::string> starts(const std::string& arguments) const {
    std::vector<std::string> found;
    for (const Json& row : lines_of(succeed("preview " + arguments + " --json").out))
      found.push_back(row.value("text", "").substr(0, row.value("text", "").find('Q')));
    return found;
  }
};

TEST_F(Thinking, ATuneOnPlainAnswersIsUsedWithItOff) {
  EXPECT_THAT(succeed("train model plain.jsonl -o run --steps 1").err,
              HasSubstr("thinking is on in 0 rows and off in 1"));
  const Json off = prompt_tokens("model --thinking off"), on = prompt_tokens("model");
  ASSERT_NE(on, off);
  EXPECT_EQ(prompt_tokens("run"), off);
  EXPECT_EQ(prompt_tokens("run --thinking on"), on);
  EXPECT_EQ(prompt_tokens(R"(run --chat-template-kwargs '{"enable_thinking": true}')"), on);
  succeed("export run -o merged --format merged");
  EXPECT_EQ(prompt_tokens("merged"), off);
  EXPECT_THAT(starts("run reasoned.jsonl"), ElementsAre("Ponder. "));
}

TEST_F(Thinking, RowsChooseForThemselves) {
  folder.write("mixed.csv",
               "prompt,completion,chat_template_kwargs,enable_thinking\nQ,A,,\nQ,<think>Hm</think>A,,\n"
               "Q,A,{'tone': 'Dry. '},TRUE\nQ,A,\"{\"\"tone\"\": 1.5, \"\"other\"\": 1}\",\n");
  EXPECT_THAT(starts("model mixed.csv"), ElementsAre("", "Ponder. ", "Dry. Ponder. ", "1.5"));
  EXPECT_THAT(starts(R"(model mixed.csv --thinking on --chat-template-kwargs '{"tone": "Wry. "}')"),
              ElementsAre("Wry. Ponder. ", "Wry. Ponder. ", "Dry. Ponder. ", "1.5Ponder. "));
  EXPECT_THAT(succeed("train model mixed.csv -o run --steps 1").err, HasSubstr("not used: \"other\""));
  EXPECT_EQ(prompt_tokens("run"), prompt_tokens("model"));

  folder.write("bad.jsonl", R"({"prompt": "Q", "completion": "A", "chat_template_kwargs": {"tools": [1]}})");
  expect_failure("preview model bad.jsonl", R"(bad.jsonl:1: "chat_template_kwargs": "tools")");
  EXPECT_EQ(temper("preview model plain.jsonl --chat-template-kwargs '[1]'").status, 2);
  EXPECT_THAT(succeed(R"(preview model plain.jsonl --chat-template-kwargs '{"tune": 1}')").err,
              HasSubstr("does not read \"tune\""));
}

TEST_F(Thinking, KwargsOfAJobOrOfAllRowsAreTheRunsDefault) {
  folder.write("job.yaml",
               "model: model\ndata: plain.jsonl\nsteps: 1\nchat_template_kwargs:\n"
               "  tone: [True, '2', 3]\n  enable_thinking: true\n");
  succeed("train job.yaml -o job");
  EXPECT_THAT(starts("job plain.jsonl"), ElementsAre("[True, '2', 3]Ponder. "));
  EXPECT_THAT(starts("job plain.jsonl --thinking off"), ElementsAre("[True, '2', 3]"));
  EXPECT_THAT(starts(R"(job plain.jsonl --chat-template-kwargs '{"tone": null}')"), ElementsAre("Ponder. "));
  EXPECT_THAT(succeed("train model plain.jsonl -o job --resume").err, HasSubstr("finished already"));
  succeed("export job -o merged --format merged");
  EXPECT_EQ(prompt_tokens("merged"), prompt_tokens("job"));

  folder.write("dry.jsonl",
               R"({"prompt": "Q", "completion": "A", "chat_template_kwargs": {"tone": "Dry. "}})");
  succeed("train model dry.jsonl -o run --steps 1 --valid plain.jsonl");
  EXPECT_THAT(starts("run plain.jsonl"), ElementsAre("Dry. "));
  EXPECT_THAT(succeed("train model dry.jsonl -o run --valid plain.jsonl --resume").err,
              HasSubstr("finished already"));
}

TEST_F(Thinking, ARunThatDoesNotSayHowItsRowsThoughtHadTheTemplatesDefault) {
  succeed("train model plain.jsonl -o run --steps 1");
  Json record = Json::parse(read("run/run.json"));
  for (const char* key : {"thinking_by_row", "thinking"}) record["data"].erase(key);
  folder.write("run/run.json", record.dump());
  EXPECT_THAT(starts("run plain.jsonl"), ElementsAre("Ponder. "));
  EXPECT_EQ(prompt_tokens("run"), prompt_tokens("model"));
}

TEST_F(Thinking, ReasoningComesApartFromTheAnswer) {
  succeed("train model reasoned.jsonl -o run --steps 60 --lr 0.02 --train-embeddings --threads 1");
  const std::string generate = "generate run -p Q --temperature 0";
  const Json answer = succeed(generate + " --stop m --json").json();
  EXPECT_EQ(answer["reasoning"], "Hm");
  EXPECT_EQ(answer["text"], "A");
  for (const Outcome& shown : {succeed(generate), succeed("chat run --temperature 0", "Q\n")}) {
    EXPECT_EQ(shown.out, "A\n");
    EXPECT_THAT(shown.err, HasSubstr("Hm\n"));
  }
  EXPECT_THAT(succeed(generate + " --raw -n 3 --json").json()["reasoning"], "");

  // Only the answer differs from what was learnt.
  folder.write("other.jsonl", R"({"prompt": "Q", "completion": "<think>Hm</think>Z"})");
  const Json losses = succeed("eval run other.jsonl --json").json();
  EXPECT_EQ(losses["reasoning_tokens"], losses["tokens"].get<int>() - 2);
  EXPECT_LT(losses["reasoning_loss"], 0.1);
  EXPECT_GT(losses["answer_loss"], 2);
}

}  // namespace
}  // namespace temper
