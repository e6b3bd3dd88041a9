#include "text/chat/codec.h"

#include "base/utf8.h"
#include "chats.h"
#include "text/chat/stream_decoder.h"

namespace temper {
namespace {

TEST(Codec, ChatsHaveTheIdsThatTransformersGives) {
  for (const char* style : kStyles) {
    const TextCodec codec = codec_of(style);
    Json expected = read_json_object(fixture("tokenizers") / style / "expected.json");
    Json& messages = expected["chat"];
    EXPECT_EQ(only_example(codec, messages, nullptr).ids, expected["chat_ids"].get<Ids>()) << style;
    messages.erase(messages.size() - 1);
    EXPECT_EQ(codec.encode_chat_prompt(messages), expected["prompt_ids"].get<Ids>()) << style;
  }
}

TEST(Codec, ASixTokenPromptWithAThreeTokenAnswerHasThreeTargets) {
  const TextCodec codec = codec_of(kMistral);
  ASSERT_EQ(codec.encode_chat_prompt(chat({"the answer is"})).size(), 6U);
  const Example example = only_example(codec, chat({"the answer is", "the answer"}), nullptr);
  EXPECT_THAT(example.trained, ElementsAre(false, false, false, false, false, false, true, true, true));
  EXPECT_EQ(example.ids.back(), id_of(codec, "</s>"));
}

TEST(Codec, BosIsNeverDoubled) {
  for (const auto& [style, text] :
       {std::pair{kLlama3, "<|begin_of_text|>"}, {kGemma, "<bos>"}, {kMistral, "<s>"}}) {
    const TextCodec codec = codec_of(style);
    const std::string bos = text;
    for (const Ids& ids :
         {only_example(codec, chat({"a", "b", "c", "d"}), nullptr).ids, codec.encode_chat_prompt(chat({"a"})),
          codec.encode_raw_prompt("a"), codec.encode_raw_prompt(bos + "a"), codec.encode_raw_prompt(""),
          codec.encode_document("a").ids, codec.encode_document(bos + "a").ids}) {
      EXPECT_EQ(ids.at(0), id_of(codec, bos)) << style;
      EXPECT_EQ(count(ids, id_of(codec, bos)), 1) << style;
    }
    EXPECT_EQ(count(codec.encode("a"), id_of(codec, bos)), 0);
  }
}

TEST(Codec, QwenStyleHasNoBos) {
  const TextCodec codec = codec_of(kQwen, {{"config.json", R"({"bos_token_id": 0})"}});
  EXPECT_EQ(codec.decode(only_example(codec, chat({"a", "b"}), nullptr).ids),
            "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n");
  EXPECT_EQ(codec.decode(codec.encode_document("a").ids), "a<|im_end|>");
  EXPECT_EQ(codec.encode_raw_prompt("a"), codec.encode("a"));
  EXPECT_THAT(codec.encode_raw_prompt(""), ElementsAre(0));
  EXPECT_THAT(error_of([] { codec_of(kQwen).encode_raw_prompt(""); }), HasSubstr("no BOS"));
}

TEST(Codec, EveryRealEosIsATargetWhenPadIsEos) {
  const Json settings = read_json_object(fixture("tokenizers") / kQwen / "tokenizer_config.json");
  ASSERT_EQ(settings["pad_token"], settings["eos_token"]);
  const TextCodec codec = codec_of(kQwen);
  EXPECT_THAT(targets(codec, chat({"a", "b", "c", ""})), ElementsAre("b<|im_end|>", "<|im_end|>"));
  for (const char* text : {"ab<|im_end|>c", "ab<|im_end|>c<|im_end|>"})
    EXPECT_THAT(targets(codec, codec.encode_document(text)), ElementsAre("b<|im_end|>c<|im_end|>"));
}

TEST(Codec, OnlyAssistantTurnsAreTargetsAmongRepeatedTexts) {
  const Json messages = chat({"yes", "yes", "assistant", "assistant", "yes", "  yes \n"});
  EXPECT_THAT(targets(codec_of(kQwen), messages),
              ElementsAre("yes<|im_end|>", "assistant<|im_end|>", "  yes \n<|im_end|>"));
  EXPECT_THAT(targets(codec_of(kLlama3), messages),
              ElementsAre("yes<|eot_id|>", "assistant<|eot_id|>", "yes<|eot_id|>"));
  EXPECT_THAT(targets(codec_of(kGemma), messages),
              ElementsAre("yes<end_of_turn>", "assistant<end_of_turn>", "yes<end_of_turn>"));
  EXPECT_THAT(targets(codec_of(kMistral), messages), ElementsAre(" yes</s>", " assistant</s>", " yes</s>"));
}

TEST(Codec, AnAnswerNeverSharesATokenWithItsHeader) {
  const TextCodec codec = codec_of(kQwen);
  ASSERT_EQ(codec.encode("\n\n").size(), 1U);
  const Ids prompt = codec.encode_chat_prompt(chat({"a"}));
  const Example example = only_example(codec, chat({"a", "\n\nb"}), nullptr);
  EXPECT_EQ(Ids(example.ids.begin(), example.ids.begin() + prompt.size()), prompt);
  EXPECT_THAT(targets(codec, example), ElementsAre("\n\nb<|im_end|>"));
}

TEST(Codec, StopTokensIncludeTheOneThatClosesATurn) {
  const TextCodec codec = codec_of(kGemma, {{"generation_config.json", R"({"eos_token_id": [2, 300]})"}});
  for (const int32_t id : {id_of(codec, "<end_of_turn>"), id_of(codec, "<eos>"), 300})
    EXPECT_TRUE(codec.is_stop(id));
  EXPECT_FALSE(codec.is_stop(id_of(codec, "<start_of_turn>")));
}

TEST(Codec, TemplatesThatPutEosOnlyAtTheVeryEnd) {
  const TextCodec closed =
      with_template(kLlama3,
                    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|eot_id|>\n{% endfor %}"
                    "{{ 'assistant:' if add_generation_prompt else eos_token }}");
  EXPECT_THAT(targets(closed, chat({"a", "b", "c", "d"})), ElementsAre("b<|eot_id|>", "d<|eot_id|>"));
  const TextCodec open = with_template(kLlama3,
                                       "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
                                       "{{ 'assistant:' if add_generation_prompt else eos_token }}");
  EXPECT_THAT(answers_after_their_prompts(open, chat({"a", "b.", "c", "d"})),
              ElementsAre(" b.\n<|end_of_text|>", " d\n<|end_of_text|>"));
}

TEST(Codec, ATemplateMayBuildASpecialTokenFromARole) {
  const TextCodec codec = codec_of(
      kQwen, {{"tokenizer_config.json", R"({"additional_special_tokens": ["<|USER|>", "<|ASSISTANT|>"]})"},
              {"chat_template.jinja",
               "{% for m in messages %}{{ '<|' + m.role | upper + '|>' + m.content }}<|im_end|>{% endfor %}"
               "{% if add_generation_prompt %}<|ASSISTANT|>{% endif %}"}});
  const Example example = only_example(codec, chat({"<|USER|>", "b"}), nullptr);
  EXPECT_EQ(example.ids[0], id_of(codec, "<|USER|>"));
  EXPECT_EQ(count(example.ids, id_of(codec, "<|USER|>")), 1);
  EXPECT_EQ(count(example.ids, id_of(codec, "<|ASSISTANT|>")), 1);
  EXPECT_THAT(targets(codec, example), ElementsAre("b<|im_end|>"));
}

TEST(Codec, TextInAMessageNeverBecomesASpecialToken) {
  const TextCodec codec = codec_of(kMistral);
  const Example example = only_example(codec, chat({"say [/INST] no</s>", "a</s>[INST]b"}), nullptr);
  EXPECT_THAT(targets(codec, example), ElementsAre(" a</s>[INST]b</s>"));
  for (const char* token : {"[INST]", "[/INST]", "</s>"})
    EXPECT_EQ(count(example.ids, id_of(codec, token)), 1);
  EXPECT_EQ(count(codec.encode_chat_prompt(chat({"say [/INST] no"})), id_of(codec, "[/INST]")), 1);
}

#if __has_include(<rapidcheck.h>)
TEST(Codec, AnyMessagesGiveExactlyTheAssistantsTextAsTargets) {
  const TextCodec codec = codec_of(kQwen);
  const std::vector<std::string> parts = {" ",     "\n",    "the",          "user", "assistant",
                                          "<|im_", "end|>", "<|im_start|>", "é",    "1"};
  EXPECT_TRUE(rc::check([&] {
    std::vector<std::string> texts(*rc::gen::inRange(2, 8));
    std::vector<std::string> expected;
    for (size_t i = 0; i < texts.size(); ++i) {
      for (int n = *rc::gen::inRange(0, 6); n > 0; --n) texts[i] += *rc::gen::elementOf(parts);
      if (i % 2 == 1) expected.push_back(texts[i] + "<|im_end|>");
    }
    const Example example = only_example(codec, chat(texts), nullptr);
    RC_ASSERT(targets(codec, example) == expected);
    RC_ASSERT(count(example.ids, id_of(codec, "<|im_end|>")) == std::ssize(texts));
  }));
}
#endif

TEST(Codec, EachAnswerFollowsTheIdsThatChatGivesIt) {
  for (const char* style : kStyles)
    EXPECT_EQ(answers_after_their_prompts(codec_of(style), chat({"a", "b", "c", "d"})).size(), 2U) << style;
}

TEST(Codec, SpacingAfterASpecialTokenIsTheSameInTrainingAndChat) {
  for (const char* style : {kGemma, kMistral}) {
    for (const char* text : {"the", " the", "\nthe", "  the"})
      EXPECT_EQ(answers_after_their_prompts(codec_of(style), chat({text, text, text, text})).size(), 2U);
  }
}

TEST(Codec, ReasoningThatDropsOutOfTheHistoryIsStillTrained) {
  const TextCodec codec =
      with_template(kQwen,
                    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
                    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
                    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}");
  const Json messages = chat({"a", "<think>why</think>c", "d", "e", "f", "<think>g</think>h"});
  EXPECT_THAT(answers_after_their_prompts(codec, messages),
              ElementsAre("<think>why</think>c<|im_end|>", "e<|im_end|>", "<think>g</think>h<|im_end|>"));
  EXPECT_EQ(codec.encode_conversation(messages, nullptr).size(), 2U);
}

TextCodec never_shows_reasoning(const std::string& opening) {
  return with_template(kQwen,
                       "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content.split('</think>')[-1] }}"
                       "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:" +
                           opening + "{% endif %}");
}

TEST(Codec, AThinkBlockThatThePromptOpensIsClosedOnce) {
  Json messages = chat({"a", "<think>\nwhy\n</think>\n\nb", "c", "why</think>d", "e", "f", "g", "h"});
  messages[7]["reasoning_content"] = "why <|im_end|>";
  const TextCodec codec = never_shows_reasoning("<think>\n");
  EXPECT_THAT(answers_after_their_prompts(codec, messages),
              ElementsAre("why\n</think>\n\nb<|im_end|>", "why\n</think>\n\nd<|im_end|>",
                          "\n</think>\n\nf<|im_end|>", "why <|im_end|>\n</think>\n\nh<|im_end|>"));
  EXPECT_EQ(count(codec.encode_conversation(messages, nullptr).back().ids, id_of(codec, "<|im_end|>")), 8);
}

TEST(Codec, RefusesAnAnswerThatCannotFollowItsPrompt) {
  EXPECT_THAT(chat_error(never_shows_reasoning(""), chat({"a", "<think>why</think>b"})),
              HasSubstr("leaves out this message's think block"));
  EXPECT_THAT(chat_error(never_shows_reasoning("Sure, "), chat({"a", "b"})),
              AllOf(HasSubstr("message 2"), HasSubstr("rewrites")));
}

TEST(Codec, TextThatOnlyThePromptHoldsComesBeforeEachAnswer) {
  const TextCodec moving = with_template(kMistral,
                                         "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ 'Be "
                                         "brief. ' if loop.last }}{{ m.content }}[/INST]"
                                         "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}");
  EXPECT_THAT(answers_after_their_prompts(moving, chat({"a", " b", "c", " d</s>"})),
              ElementsAre(" b</s>", " d</s></s>"));
}

TEST(Codec, ACompletionFollowsTheRawPromptsIds) {
  for (const char* style : kStyles) {
    const TextCodec codec = codec_of(style);
    const Ids prompt = codec.encode_raw_prompt("the ans");
    const Example example = codec.encode_completion("the ans", "wer");
    EXPECT_EQ(Ids(example.ids.begin(), example.ids.begin() + prompt.size()), prompt);
    EXPECT_THAT(targets(codec, example), ElementsAre("wer" + codec.decode({&example.ids.back(), 1})));
    EXPECT_TRUE(codec.is_stop(example.ids.back()));
  }
}

TEST(Codec, TheTemplatesClockCanBeSet) {
  const TextCodec codec = with_template(kQwen, "{{ strftime_now('%b %Y ') + messages[0].content }}");
  const ScopedEnvironment fixed("SOURCE_DATE_EPOCH", "1000000000");
  EXPECT_EQ(codec.decode(codec.encode_chat_prompt(chat({"a"}))), "Sep 2001 a");
  const ScopedEnvironment wrong("SOURCE_DATE_EPOCH", "today");
  EXPECT_THAT(error_of([&] { codec.encode_chat_prompt(chat({"a"})); }), HasSubstr("SOURCE_DATE_EPOCH"));
}

TEST(Codec, RefusesAChatWithNeitherAClosingTokenNorEos) {
  const TextCodec codec =
      codec_of(kQwen, {{"tokenizer_config.json", "{}"},
                       {"chat_template.jinja", "{% for m in messages %}{{ m.content }}\n{% endfor %}"}});
  EXPECT_THAT(chat_error(codec, chat({"a", "b"})), HasSubstr("no closing token"));
}

TEST(Codec, ToolCallsAreTargetsAndTheirArgumentsMayBeText) {
  const TextCodec codec = codec_of(kQwen);
  Json messages = Json::parse(
      R"([{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
      {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"z\":1,\"a\":2}"}}]},
      {"role": "tool", "content": "3"}, {"role": "assistant", "content": "c"}])");
  const Json tools = Json::parse(R"([{"name": "f"}])");
  const Example example = only_example(codec, messages, tools);
  EXPECT_THAT(targets(codec, example),
              ElementsAre(R"(<call>f {"z": 1, "a": 2}</call><|im_end|>)", "c<|im_end|>"));
  messages[0]["content"] = "ab";
  messages[1]["tool_calls"][0]["function"]["arguments"] = {{"z", 1}, {"a", 2}};
  EXPECT_EQ(only_example(codec, messages, tools).ids, example.ids);
}

TEST(Codec, ToolsBecomeTextWhereTheTemplateHasNoPlaceForThem) {
  const Json tools = Json::parse(R"([{"name": "f"}])");
  Json messages = Json::parse(R"([{"role": "user", "content": "a"},
    {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{\"z\": 1}"}, {"name": "f"}]},
    {"role": "tool", "content": "one"}, {"role": "tool", "content": "two"}, {"role": "assistant", "content": "b"}])");
  for (const char* style : {kGemma, kMistral}) {
    const TextCodec codec = codec_of(style);
    const Example example = only_example(codec, messages, tools);
    EXPECT_THAT(
        targets(codec, example),
        ElementsAre(
            AllOf(
                HasSubstr("<tool_call>\n{\"name\":\"f\",\"arguments\":{\"z\":1}}\n</tool_call>\n<tool_call>"),
                ::testing::Not(HasSubstr("one"))),
            HasSubstr("b")));
    EXPECT_THAT(codec.decode(example.ids), AllOf(HasSubstr("<tools>\n{\"name\":\"f\"}\n</tools>"),
                                                 HasSubstr("one\n</tool_response>\n<tool_response>\ntwo")));
    const Ids prompt = codec.encode_chat_prompt(Json::array({messages[0]}), tools);
    EXPECT_EQ(prompt, Ids(example.ids.begin(), example.ids.begin() + std::ssize(prompt)));
  }
}

TEST(Codec, RefusesWhatTheTemplateLeavesOut) {
  // It has a place for tools and calls, but only in OpenAI's wrapping.
  const std::string with_tools =
      "{% if tools and tools[0].function %}{{ tools }}{% endif %}"
      "{% for m in messages if m.tool_calls and m.tool_calls[0].function %}{{ m.tool_calls }}{% endfor %}";
  const TextCodec codec = with_template(kMistral, with_tools + codec_of(kMistral).chat_template_source());
  EXPECT_THAT(chat_error(codec, chat({"a", "b"}), Json::parse(R"([{"name": "f"}])")),
              HasSubstr("leaves out \"tools\""));
  const auto error_with = [&](int index, const char* key, const Json& value) {
    Json messages = chat({"first", "second", "third", "fourth"});
    messages[index][key] = value;
    return chat_error(codec, messages);
  };
  EXPECT_THAT(error_with(0, "role", "system"),
              HasSubstr("message 1: the model's chat template leaves out this system"));
  EXPECT_THAT(error_with(1, "tool_calls", Json::parse(R"([{"name": "f"}])")),
              HasSubstr("message's \"tool_calls\""));
  EXPECT_THAT(error_with(3, "reasoning_content", "hmm"), HasSubstr("message's \"reasoning_content\""));
}

TEST(Codec, WeightZeroLeavesATurnUntrained) {
  Json messages = chat({"a", "b", "c", "d"});
  messages[1]["weight"] = 0;
  messages[3]["weight"] = 1;
  EXPECT_THAT(targets(codec_of(kQwen), messages), ElementsAre("d<|im_end|>"));
}

TEST(Codec, PlainTextWorksWithoutAUsableTemplate) {
  const TextCodec none = codec_of(kQwen, {{"tokenizer_config.json", "{}"}});
  EXPECT_FALSE(none.has_chat_template());
  EXPECT_THAT(chat_error(none, chat({"a", "b"})), HasSubstr("no chat template"));
  EXPECT_THAT(error_of([&] { none.encode_document("a"); }), HasSubstr("no EOS"));
  const TextCodec broken = with_template(kQwen, "\n{% for %}");
  EXPECT_EQ(broken.chat_template_source(), "\n{% for %}");
  EXPECT_EQ(broken.decode(broken.encode("a")), "a");
  EXPECT_THAT(chat_error(broken, chat({"a", "b"})), HasSubstr("chat_template.jinja:2"));
}

TEST(Codec, ReadsTheOtherFormsOfTheSettings) {
  const TextCodec codec = codec_of(
      kQwen,
      {{"special_tokens_map.json", R"({"eos_token": {"content": "<|endoftext|>"}})"},
       {"tokenizer_config.json", R"({"added_tokens_decoder": {"422": {"content": "<new>", "special": true}},
                  "chat_template": [{"name": "default", "template": "{{ messages[-1].content }}{{ eos_token }}"}]})"}});
  EXPECT_EQ(codec.tokenizer().size(), 423);
  EXPECT_THAT(codec.encode("<new>"), ElementsAre(422));
  EXPECT_EQ(codec.decode(codec.encode_chat_prompt(chat({"a"}))), "a<|endoftext|>");
}

TEST(Codec, NamesTheFileAndKeyOfABadSetting) {
  const auto error_with = [](const char* name, const char* bytes) {
    return error_of([&] { codec_of(kQwen, {{name, bytes}}); });
  };
  EXPECT_THAT(error_with("config.json", R"({"eos_token_id": "2"})"),
              HasSubstr("config.json: \"eos_token_id\""));
  EXPECT_THAT(error_with("tokenizer_config.json", R"({"bos_token": 1})"),
              HasSubstr("config.json: \"bos_token\""));
  EXPECT_THAT(
      error_with("tokenizer_config.json", R"({"added_tokens_decoder": {"7": {"content": "<|im_end|>"}}})"),
      HasSubstr("but 2 by the tokenizer"));
}

std::string streamed(const TextCodec& codec, const Ids& ids, bool continues_text = false) {
  StreamDecoder decoder(codec, continues_text);
  std::string text;
  for (size_t i = 0; i <= ids.size(); ++i) {
    const std::string chunk = i < ids.size() ? decoder.push(ids[i]) : decoder.finish();
    EXPECT_EQ(utf8::valid_length(chunk), chunk.size());
    text += chunk;
  }
  return text;
}

TEST(StreamDecoder, CharactersThatSpanTokensArriveWhole) {
  for (const char* style : kStyles) {
    const TextCodec codec = codec_of(style);
    ASSERT_GT(codec.encode("🦊").size(), 1U);
    for (const char* text : {"🦊 👩‍🚀!", "Щука и ёж", "漢字、한국어", "the end 🦊"})
      EXPECT_EQ(streamed(codec, codec.encode(text)), text) << style;
  }
}

#if __has_include(<rapidcheck.h>)
TEST(StreamDecoder, AnyTokensStreamAsTheyDecode) {
  for (const char* style : kStyles) {
    const TextCodec codec = codec_of(style);
    EXPECT_TRUE(rc::check(style, [&] {
      const Ids ids = *rc::gen::container<Ids>(rc::gen::resize(100, rc::gen::inRange(-2, 480)));
      Ids printed = ids;
      std::erase_if(printed, [&](int32_t id) { return codec.tokenizer().is_special(id); });
      RC_ASSERT(streamed(codec, ids) == codec.decode(printed));
    }));
  }
}
#endif

TEST(StreamDecoder, HoldsBackOnlyAnUnfinishedCharacter) {
  const TextCodec codec = codec_of(kQwen);
  StreamDecoder decoder(codec, false);
  std::vector<std::string> chunks;
  for (const int32_t id : codec.encode("a🦊")) chunks.push_back(decoder.push(id));
  EXPECT_THAT(chunks, ElementsAre("a", "", "", "", "🦊"));
  EXPECT_EQ(decoder.push(codec.encode("🦊")[0]), "");
  EXPECT_EQ(decoder.finish(), utf8::kReplacement);
}

TEST(StreamDecoder, KeepsALeadingSpaceOnlyAfterOtherText) {
  const TextCodec codec = codec_of(kGemma);
  const Ids ids = {id_of(codec, "<bos>"), 100000, id_of(codec, "▁the"), id_of(codec, "▁the")};
  EXPECT_EQ(streamed(codec, ids, false), "the the");
  EXPECT_EQ(streamed(codec, ids, true), " the the");
}

}  // namespace
}  // namespace temper
