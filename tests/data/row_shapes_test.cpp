#include "data/load_dataset.h"

namespace temper {
namespace {

TEST_F(LoadDataset, UnusedKeysGetOneWarning) {
  std::string warnings;
  load_with_warnings(
      lines({R"({"id": 1, "text": "a", "messages": null})", R"({"id": 2, "text": "a", "url": "b"})"}), {},
      warnings);
  EXPECT_THAT(warnings, HasSubstr("not used: \"id\", \"url\"\n"));
  EXPECT_EQ(std::count(warnings.begin(), warnings.end(), '\n'), 1);
}

TEST_F(DatasetShapes, EveryShapeOfOneChatGivesTheSameTargets) {
  for (
      const char* row :
      {R"({"system": "s", "messages": [{"role": "user", "content": "a\n\nb"}, {"role": "assistant", "content": "c"}]})",
       R"({"conversations": [{"from": "system", "value": "s"}, {"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]})",
       R"({"system": "s", "prompt": "a\n\nb", "completion": "c"})",
       R"({"system": "s", "prompt": [{"role": "user", "content": "a\n\nb"}], "completion": [{"role": "assistant", "content": "c"}]})",
       R"({"system": "s", "instruction": "a", "input": "b", "output": "c", "text": ""})"}) {
    EXPECT_THAT(marked(load(row)),
                ElementsAre("<|im_start|>system\ns<|im_end|>\n<|im_start|>user\na\n\nb<|im_end|>\n"
                            "<|im_start|>assistant\n<<c<|im_end|>>>\n"))
        << row;
  }
}

TEST_F(DatasetShapes, AlpacaHistoryIsTrainedButAPromptsMessagesAreNot) {
  EXPECT_THAT(marked(load(R"({"history": [["a", "b"]], "instruction": "c", "output": "d"})")),
              ElementsAre(AllOf(HasSubstr("<<b<|im_end|>>>"), HasSubstr("<<d<|im_end|>>>"))));
  EXPECT_THAT(
      marked(load(R"({"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"},)"
                  R"({"role": "user", "content": "c"}], "completion": "d"})")),
      ElementsAre(AllOf(HasSubstr("assistant\nb<|im_end|>"), HasSubstr("<<d<|im_end|>>>"))));
}

TEST_F(DatasetShapes, WithoutAChatTemplatePairsArePlainText) {
  folder_.write("tokenizer.json", read_file(fixture("tokenizers/smollm2/tokenizer.json"), kMiB));
  folder_.write("tokenizer_config.json", R"({"eos_token": "<|im_end|>"})");
  codec_ = TextCodec(folder_.path());
  EXPECT_THAT(
      marked(load(lines({R"({"prompt": "a", "completion": " b"})",
                         R"({"instruction": "a", "input": "b", "output": "c"})"}))),
      ElementsAre("a<< b<|im_end|>", "### Instruction:\na\n\n### Input:\nb\n\n### Response:\n<<c<|im_end|>"));
  EXPECT_THAT(error(kChat), HasSubstr("no chat template"));
}

TEST_F(DatasetShapes, ColumnsMapOtherNamesAndChooseTheShape) {
  const auto with = [](const char* columns) { return DatasetOptions{.read = {.columns = columns}}; };
  const auto expected = marked(load(R"({"prompt": "a", "completion": "b"})"));
  const char* row = R"({"text": "a", "chosen": "b", "rejected": "c"})";
  EXPECT_EQ(marked(load(row, with("prompt=text,completion=chosen"))), expected);
  EXPECT_EQ(marked(load_named("a.csv", "Q,A\na,b", with("instruction=Q, output=A"))), expected);
  EXPECT_THAT(error(row, with("prompt=text,completion=chosen,system=nope")),
              HasSubstr("expected the key \"nope\""));
  for (const char* columns :
       {"prompt", "prompt=", "=a", ",", "question=a", "text=a,text=b", "text=a,prompt=b"})
    EXPECT_THROW(load(row, with(columns)), UsageError) << columns;
}

std::string tool_row(const std::string& schema, const std::string& arguments) {
  return R"({"tools": [{"type": "function", "function": {"name": "f", "parameters": )" + schema +
         R"(}}], "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [)"
         R"({"function": {"name": "f", "arguments": )" +
         arguments + "}}]}]}";
}

TEST_F(DatasetShapes, ARowRendersAloneAsAmongRowsWithOtherTools) {
  const std::string row = tool_row(R"({"z": 1, "a": null})", R"({"z": 1})");
  const std::string alone = marked(load(row)).at(0);
  EXPECT_THAT(alone, HasSubstr(R"("parameters": {"z": 1, "a": null}})"));
  EXPECT_EQ(marked(load(lines({tool_row(R"({"b": 2})", R"({"b": 2})"), row}))).at(1), alone);
}

TEST_F(DatasetShapes, ToolArgumentsMayChangeTypeBetweenRows) {
  const std::string sharegpt =
      R"({"tools": "[{\"name\": \"f\", \"parameters\": {}}]", "conversations": [{"from": "human", "value": "a"},)"
      R"({"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"x\": 1}}"}]})";
  const auto texts = marked(load(lines({tool_row("{}", R"({"x": 1})"), tool_row("{}", R"("{\"x\":1}")"),
                                        sharegpt, tool_row("{}", R"({"x": ["y"]})")})));
  EXPECT_THAT(texts, ElementsAre(HasSubstr(R"(<<<call>f {"x": 1}</call>)"), texts[0], texts[0],
                                 HasSubstr(R"({"x": ["y"]})")));
}

TEST_F(DatasetShapes, CommonNamesAreReadWithALineThatSaysHow) {
  for (const char* header :
       {"question,answer", "Instruction,Response", "input,output", "query,response", "request,reply",
        "problem,solution", "User,Assistant", "Q,A", "source,target", "userMessage,Assistant Response"})
    expect_pairs("a.csv", header + "\na,b\n"s, {{"a", "b"}});
  expect_pairs("a.jsonl", R"({"Prompt": "a", " COMPLETION ": "b", "answer": "c"})", {{"a", "b"}});
  expect_pairs("a.jsonl",
               R"({"chat": [{"Role": "User", "Content": "a"}, {"Role": "Assistant", "Content": 7}]})",
               {{"a", "7"}});
  std::string said;
  load_with_warnings(R"({"system_prompt": "s", "Question": "a", "answer": "b"})", {}, said);
  EXPECT_THAT(said,
              HasSubstr("read as with --columns prompt=Question,completion=answer,system=system_prompt\n"));
}

TEST_F(DatasetShapes, TheHintForOtherNamesUsesThem) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"id": "123456", "tag": "x", "Frage": "Wo?", "Antwort": "Hier."})",
       "--columns prompt=Frage,completion=Antwort"},
      {R"({"the sql": "b", "question": "a"})", "--columns 'prompt=question,completion=the sql'"},
      {R"({"prompt": "a", "rejected": "ccc", "chosen": "b"})", "--columns prompt=prompt,completion=chosen"},
      {R"({"n": 1, "body": "a"})", "--columns text=body"},
      {R"({"turns": [{"role": "user", "content": "a"}]})", "--columns messages=turns"},
      {R"({"problem": "a", "solution": "b c", "answer": "c"})",
       "--columns prompt=problem,completion=answer or --columns prompt=problem,completion=solution"}};
  for (const auto& [row, hint] : cases) EXPECT_THAT(error(row), testing::EndsWith(hint));
  expect_pairs("a.csv", "\"a, b\",c\nx,y", {{"x", "y"}}, {.columns = "prompt=a, b,completion=c"});
}

TEST_F(DatasetShapes, SpeakersHaveManyNamesUnderEitherKey) {
  for (const auto& [user, assistant] :
       Pairs{{"User", "bot"}, {"human", "AI"}, {"prompter", "ChatGPT"}, {"user", "model"}}) {
    for (const auto& [role, content] : Pairs{{"from", "value"}, {"role", "content"}}) {
      const Json chat = {{{role, user}, {content, "a"}}, {{role, assistant}, {content, "b"}}};
      expect_pairs("a.jsonl", Json{{"conversations", chat}}.dump(), {{"a", "b"}});
    }
  }
}

TEST_F(DatasetShapes, SquadsHintGivesTheFirstAnswerAfterTheContext) {
  const char* row =
      R"({"title": "t", "context": "b c", "question": "a", "answers": {"text": ["c", "b c"], "answer_start": [2, 0]}})";
  const std::string columns = "prompt=question,input=context,completion=answers";
  EXPECT_THAT(error(row), testing::EndsWith(columns));
  expect_pairs("a.jsonl", row, {{"a\n\nb c", "c"}}, {.columns = columns});
}

TEST_F(DatasetShapes, ATidiedPromptOrASwitchBesideAChatIsNoLoss) {
  const std::string chat = std::string(kChat).substr(1);
  expect_pairs("a.jsonl", R"({"prompt": "A.", "reasoning": "off", )" + chat, {{"a", "b"}});
  EXPECT_THAT(error(R"({"prompt": "Be brief.", )" + chat), HasSubstr("would be lost"));
  EXPECT_THAT(error(R"({"instructions": "x", "input": "a", "output": "b"})"), HasSubstr("would be lost"));
}

TEST_F(DatasetShapes, AnAnswerMayBeAnyJsonValue) {
  for (const std::string answer : {"1.5", "1.50", "1e3", "-7", "123456789012345678901234", "true",
                                   R"({"z":"é","a":[1]})", R"(["a"])", "[]"})
    expect_pairs("a.jsonl", R"({"prompt": "a", "completion": )" + answer + "}", {{"a", answer}});
  expect_pairs("a.jsonl", R"({"prompt": "a", "completion": {"role": "assistant", "content": "b"}})",
               {{"a", "b"}});
}

TEST_F(DatasetShapes, AFieldThatRepeatsOthersIsPassedOver) {
  for (
      const char* row :
      {R"({"instruction": "Say hi", "input": "", "output": "Hi", "text": "### Instruction:\nSay hi\n\n### Response:\nHi"})",
       R"({"instruction": "Say hi", "output": "Hi", "prompt": "### Instruction:\nSay hi"})",
       R"({"prompt": "Say hi", "completion": "Hi", "text": "Q: Say hi A: Hi", "input": "hi"})",
       R"({"prompt": "Say hi", "text": "Say hi Hi", "answer": "x", "messages": [{"role": "user", "content": "Say hi"}, {"role": "assistant", "content": "Hi"}]})"})
    expect_pairs("a.jsonl", row, {{"Say hi", "Hi"}});
}

TEST_F(DatasetShapes, AnInputOrAContextFollowsThePrompt) {
  expect_pairs(
      "a.jsonl",
      lines({R"({"prompt": "Translate", "input": "cat", "completion": "chat"})",
             R"({"prompt": "Translate", "input": "late", "completion": "tard"})",
             R"({"instruction": "a", "context": "b", "response": "c"})",
             R"({"context": "b", "question": "a", "answer": "c"})"}),
      {{"Translate\n\ncat", "chat"}, {"Translate\n\nlate", "tard"}, {"a\n\nb", "c"}, {"a\n\nb", "c"}});
  EXPECT_THAT(
      refusal("a.csv", "prompt,input,completion\nTranslate,late,tard\nTranslate,cat,chat"),
      AllOf(HasSubstr("a.csv:3: "), HasSubstr("--columns prompt=prompt,input=input,completion=completion")));
}

TEST_F(DatasetShapes, AFieldThatWouldBeLostIsRefusedWithTheColumnsToGive) {
  const char* article = R"({"instruction": "Summarise", "text": "Cats. And more.", "output": "Cats."})";
  const std::string chat = R"({"messages": [{"role": "user", "content": "a"}], )";
  const std::pair<std::string, std::string> cases[] = {
      {article, "instruction=instruction,input=text,output=output"},
      {R"({"text": "a b", "output": "b"})", "prompt=text,completion=output"},
      {R"({"prompt": "a", "text": "b"})", "prompt=prompt,completion=text"},
      {R"({"question": "a", "choices": ["x", "y"], "answer": "b"})",
       "prompt=question,input=choices,completion=answer"},
      {R"({"instruction": "a", "question": "q", "answer": "b"})",
       "instruction=instruction,input=question,output=answer"},
      {R"({"prompt": "a", "reasoning": "r", "completion": "b"})",
       "prompt=prompt,reasoning=reasoning,completion=completion"},
      {R"({"prompt": "a", "history": [["x", "y"]], "completion": "b"})",
       "instruction=prompt,output=completion,history=history"},
      {chat + R"("response": "b"})", "prompt=messages,completion=response"},
      {chat + R"("context": "b"})", "messages=messages"}};
  for (const auto& [row, columns] : cases)
    EXPECT_THAT(error(row), AllOf(HasSubstr("would be lost"), HasSubstr("--columns " + columns + " to ")));
  expect_pairs("a.jsonl", article, {{"Summarise\n\nCats. And more.", "Cats."}}, {.columns = cases[0].second});
  expect_pairs("a.jsonl", article, {{"Summarise", "Cats."}},
               {.columns = "instruction=instruction,output=output"});
  expect_pairs("a.jsonl", cases[7].first, {{"a", "b"}}, {.columns = cases[7].second});
}

}  // namespace
}  // namespace temper
