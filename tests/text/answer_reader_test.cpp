// Reasoning and tool calls, read back from what each kind of template writes. The templates here are
// sketches; tests/verify/test_answers.py has the real ones.
#include "text/chat/answer_reader.h"

#include "base/random.h"
#include "base/utf8.h"
#include "chats.h"

namespace temper {

void PrintTo(const AnswerPart& part, std::ostream* out) {
  *out << "reasoning " << Json(part.reasoning) << ", text " << Json(part.text);
  for (const ToolCall& call : part.calls) *out << ", " << call.name << call.arguments;
}

namespace {

// `answer` writes an assistant's message `m`. Its calls are `calls`, with their ids.
TextCodec writing(const std::string& answer, const std::string& opening = "", const char* style = kQwen) {
  const Json special = {"<|im_start|>", "<|start|>",  "<|channel|>", "<|constrain|>", "<|message|>",
                        "<|end|>",      "<|channel>", "<channel|>",  "<|q|>",         "[THINK]",
                        "[/THINK]",     "[CALLS]",    "[ARGS]",      "[ID]",          "<|tool_call|>"};
  const std::string source =
      "{% macro bare(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
      "{% for k, x in v | items %}{{ k }}:{{ bare(x) }}{{ ',' if not loop.last }}{% endfor %}}"
      "{% elif v is sequence %}[{% for x in v %}{{ bare(x) }}{{ ',' if not loop.last }}{% endfor %}]"
      "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
      "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
      "{% set calls = m.tool_calls | default([]) | map(attribute='function') | list %}" +
      answer +
      "{% else %}:{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
      "{% if add_generation_prompt %}<|start|>assistant" +
      opening + "{% endif %}";
  return codec_of(style, {{"tokenizer_config.json",
                           to_text({{"eos_token", "<|im_end|>"}, {"additional_special_tokens", special}})},
                          {"chat_template.jinja", source}});
}

const std::string kTagged =
    "{{ m.content }}{% for f in calls %}\n<call>\n{{ f | tojson }}\n</call>{% endfor %}";
const std::string kXml =
    "{{ m.content }}{% for f in calls %}<call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items "
    "%}"
    "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor "
    "%}</function>\n</call>"
    "{% endfor %}";
const std::string kPythonic =
    "{{ m.content }}{% if calls %}[CALLS][{% for f in calls %}{{ f.name }}({% for k, v in f.arguments | "
    "items %}"
    "{{ k }}={{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}"
    "{% endfor %}]{% endif %}";
const std::string kQuoted =
    "{{ '<|channel>thought\n' + m.reasoning + '\n<channel|>' if m.reasoning }}"
    "{% for f in calls %}[CALLS]call:{{ f.name }}{{ bare(f.arguments) }}<|end|>{% endfor %}{{ m.content }}";
const std::string kNamed =
    "{{ '[THINK]' + m.reasoning + '[/THINK]' if m.reasoning }}{{ m.content }}{% for c in m.tool_calls %}"
    "[CALLS]{{ c.function.name }}[ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}";
const std::string kHarmony =
    "{{ '<|channel|>analysis<|message|>' + m.thinking + '<|end|><|start|>assistant' if m.thinking }}"
    "{% if calls %} to=functions.{{ calls[0].name }}<|channel|>commentary json<|message|>"
    "{{ calls[0].arguments | tojson }}{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}";

const Json kOffered =
    Json::parse(R"([{"function": {"name": "add_all"}}, {"function": {"name": "add", "parameters":
  {"properties": {"text": {"type": "string"}, "count": {"type": "integer"}, "on": {"type": "boolean"},
                  "list": {"type": "array"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
                  "level": {"enum": ["1", "2"]}}}}}])");

AnswerPart read_ids(const TextCodec& codec, const Ids& prompt, const Ids& ids, const Json& tools) {
  AnswerReader reader(codec, prompt, tools);
  AnswerPart whole;
  for (const int32_t id : ids) {
    const AnswerPart part = reader.push(id);
    EXPECT_TRUE(utf8::is_valid(part.reasoning) && utf8::is_valid(part.text));
    whole += part;
  }
  return whole += reader.finish();
}

AnswerPart read_text(const TextCodec& codec, const std::string& text, const Json& tools = kOffered) {
  return read_ids(codec, codec.encode_chat_prompt(chat({"a"}), tools), codec.encode(text), tools);
}

Json arguments_in(const AnswerPart& part) { return Json::parse(part.calls.at(0).arguments); }

TEST(Reasoning, ComesApartInEachKindOfTags) {
  const AnswerPart wanted{"Hm.\n\nSo.", "Yes. "};
  EXPECT_EQ(read_text(writing(kTagged), "\n<think>\nHm.\n\nSo.\n</think>\n\nYes. "), wanted);
  EXPECT_EQ(read_text(writing(kQuoted), "<|channel>thought\nHm.\n\nSo.\n<channel|>Yes. "), wanted);
  EXPECT_EQ(read_text(writing(kNamed), "[THINK]Hm.[/THINK][THINK]So.[/THINK]Yes. "), wanted);
  const TextCodec own = writing("{{ '<mull>' + m.thinking + '<said>' if m.thinking }}{{ m.content }}");
  EXPECT_EQ(read_text(own, "<mull>Hm.\n\nSo.<said>Yes. "), wanted);
}

TEST(Reasoning, StartsAtOnceIfThePromptOpensItsBlock) {
  const TextCodec codec = writing("<think>{{ m.reasoning }}</think>{{ m.content }}", "<think>\n");
  EXPECT_EQ(read_text(codec, "Hm.\n</think>\n\nYes."), (AnswerPart{"Hm.", "Yes."}));
  EXPECT_EQ(read_text(codec, "<think>Hm.</think>Yes."), (AnswerPart{"Hm.", "Yes."}));
  EXPECT_EQ(read_text(codec, "\n</think>\n\nYes."), (AnswerPart{"", "Yes."}));
  EXPECT_EQ(read_text(codec, "Cut at </thi"), (AnswerPart{"Cut at </thi", ""}));
  const TextCodec closed = writing("<think></think>{{ m.content }}", "<think></think>");
  EXPECT_EQ(read_text(closed, "Yes."), (AnswerPart{"", "Yes."}));
}

TEST(Reasoning, IsNotATagThatTheAnswerSpeaksOf) {
  const TextCodec codec = writing(kNamed);
  for (const char* text : {" Write <think>a</think> b", "<thin", " \n", "<b>"})
    EXPECT_EQ(read_text(codec, text), (AnswerPart{"", text}));
  const std::string spelled = "[THINK]a[/THINK][CALLS]add[ID]x[ARGS]{}";
  const ByteRange all(0, spelled.size());
  const Ids characters = ids_of(codec.tokenizer().encode(spelled, {.plain = {&all, 1}}));
  EXPECT_EQ(read_ids(codec, {1}, characters, kOffered), (AnswerPart{"", spelled}));
}

TEST(Reasoning, AndTextAreNotHeldBack) {
  const TextCodec codec = writing(kTagged);
  AnswerReader reader(codec, Ids{1}, kOffered);
  const auto push = [&](const char* text) {
    AnswerPart part;
    for (const int32_t id : codec.encode(text)) part += reader.push(id);
    return part;
  };
  EXPECT_EQ(push("<think>a <b"), (AnswerPart{"a <b"}));
  EXPECT_EQ(push("</think> c <d> {} <ca"), (AnswerPart{"", "c <d> {}"}));
}

TEST(Reasoning, IsAPartOfTheTargets) {
  const TextCodec codec = writing(kNamed);
  Json messages = chat({"a", "b", "c", "d"});
  messages[1]["reasoning"] = "Hm.";
  const Example part = reasoning_of(only_example(codec, messages, nullptr), codec);
  EXPECT_THAT(targets(codec, part), ElementsAre("[THINK]Hm.[/THINK]"));
  EXPECT_TRUE(part.trained.back());
}

TEST(Harmony, ChannelsAreReadAsTheModelWritesThem) {
  const TextCodec codec = writing(kHarmony);
  const std::string thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
  EXPECT_EQ(read_text(codec, thought + "<|channel|>final<|message|>to=x", nullptr),
            (AnswerPart{"Hm.", "to=x"}));
  EXPECT_EQ(read_text(codec, thought + "<|channel|>fin"), (AnswerPart{"Hm."}));
  EXPECT_EQ(read_text(codec, "No header."), (AnswerPart{"", "No header."}));
  // gpt-oss puts the recipient after the channel, and its template puts it before.
  const std::string preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
  for (const char* header : {"<|channel|>commentary to=functions.add <|constrain|>json",
                             " to=functions.add<|channel|>commentary json"}) {
    EXPECT_EQ(read_text(codec, thought + preamble + header + "<|message|>{\"a\": 1}"),
              (AnswerPart{"Hm.", "Wait.", {{"add", "{\"a\": 1}"}}}));
  }
  EXPECT_EQ(read_text(codec, " to=functions.other<|message|>{}"), (AnswerPart{"", "{}"}));
}

TEST(ToolCalls, InJsonKeepTheirSpelling) {
  const ToolCall add{"add", R"({"a": "}\""})"};
  const std::string call = R"({"name": "add", "arguments": )" + add.arguments + "}";
  EXPECT_EQ(read_text(writing(kTagged),
                      "See.\n<call>\n" + call + R"(</call> <call>{"arguments":{},"name":"add_all"}</call> )"),
            (AnswerPart{"", "See.", {add, {"add_all", "{}"}}}));

  const TextCodec listed = writing(
      "{{ m.content }}{% for c in m.tool_calls %}{{ '[CALLS][' if loop.first }}{{ (c.function | tojson)[:-1] "
      "}}, "
      "\"id\": \"{{ c.id }}\"}{{ ']' if loop.last else ', ' }}{% endfor %}");
  const std::string with_id = call.substr(0, call.size() - 1) + R"(, "id": "aB3dE6gH9"})";
  EXPECT_THAT(read_text(listed, "[CALLS][" + with_id + ", " + call + "]").calls, ElementsAre(add, add));

  const TextCodec bare =
      writing("{{ raise_exception('one') if calls[1] }}{{ calls[0] | tojson if calls else m.content }}");
  EXPECT_THAT(read_text(bare, call).calls, ElementsAre(add));
}

TEST(ToolCalls, AreReadAsTrainingSpellsThemOrAsGranitesPromptAsksForThem) {
  const TextCodec codec = writing("{{ m.content }}{# <|tool_call|> #}");
  const std::string call = R"({"name":"add","arguments":{}})";
  const std::string spelled = "<tool_call>" + call + "</tool_call>";
  EXPECT_EQ(read_text(codec, spelled + "\n" + spelled).calls.size(), 2);
  EXPECT_EQ(read_text(codec, "<|tool_call|>[" + call + ", " + call + "]").calls.size(), 2);
}

TEST(ToolCalls, InTagsAreTypedByTheToolsSchema) {
  const TextCodec codec = writing(kXml);
  const auto value = [&](const std::string& key, const std::string& written) {
    return arguments_in(read_text(codec, "<call><function=add><parameter=" + key + ">\n" + written +
                                             "\n</parameter></function></call>"))[key];
  };
  for (const char* text : {"12", "true", "[1]", "\"a\"", "", "\n a \n", "a</parameter>b"})
    EXPECT_EQ(value("text", text), text);
  EXPECT_EQ(value("count", "12"), 12);
  EXPECT_EQ(value("count", "twelve"), "twelve");
  EXPECT_EQ(value("on", "True"), true);
  EXPECT_EQ(value("list", "['a', None]"), Json::parse(R"(["a", null])"));
  EXPECT_EQ(value("maybe", "None"), nullptr);
  EXPECT_EQ(value("maybe", "12"), "12");
  EXPECT_EQ(value("level", "1"), "1");
  EXPECT_EQ(value("unlisted", "1.5"), 1.5);
  EXPECT_EQ(value("unlisted", "(a)"), "(a)");
}

TEST(ToolCalls, AnythingElseStaysText) {
  const std::string call = R"(<call>{"name": "add", "arguments": {}}</call>)";
  const std::string deep = std::string(200, '[') + std::string(200, ']');
  const TextCodec codec = writing(kTagged);
  for (const std::string& text :
       {call + " and more", call.substr(0, call.size() - 1), std::string("a <call> b \n"),
        std::string(R"(<call>{"name": "other", "arguments": {}}</call>)"),
        std::string(R"(<call>{"name": "add", "arguments": {a: 1}}</call>)"),
        R"(<call>{"name": "add", "arguments": {"a": )" + deep + "}}</call>"})
    EXPECT_EQ(read_text(codec, text), (AnswerPart{"", text}));
  EXPECT_EQ(read_text(codec, call, nullptr), (AnswerPart{"", call}));
  for (const char* text : {"[add(1)]", "[add(a=b)]", "[add(a=1 b=2)]", "[add(a='x)]", "[add(a=)]"})
    EXPECT_EQ(read_text(writing(kPythonic), std::string("[CALLS]") + text), (AnswerPart{"", text}));
}

class RandomAnswers {
 public:
  size_t below(size_t count) { return random_.below(count); }

  std::string text() {
    static constexpr const char* kPieces[] = {"a", "語", " ", "\n", "'", "\"", "\\", ",",    ":",
                                              "=", "{",  "}", "[",  ")", "<",  "12", "true", "//"};
    std::string text;
    for (size_t count = below(6); count > 0; --count) text += kPieces[below(std::size(kPieces))];
    return text;
  }

  Json value(int depth) {
    Json many = below(2) == 0 ? Json::array() : Json::object();
    if (depth == 0 || below(2) == 0) return Json::array({text(), nullptr, true, -3, 2.5e-7})[below(5)];
    for (size_t count = below(3); count > 0; --count)
      (many.is_array() ? many[many.size()] : many["k" + std::to_string(count)]) = value(depth - 1);
    return many;
  }

  Json arguments() {
    const Json all = {{"text", text()},
                      {"count", below(99)},
                      {"on", below(2) == 0},
                      {"list", Json::array({value(2), value(2)})}};
    Json some = Json::object();
    for (const auto& [key, each] : all.items()) {
      if (below(3) > 0) some[key] = each;
    }
    return some;
  }

 private:
  Random random_{15};
};

TEST(ToolCalls, WhatIsTrainedIsReadBackAndDamageDoesNoHarm) {
  RandomAnswers random;
  for (const std::string* notation : {&kTagged, &kXml, &kPythonic, &kQuoted, &kNamed, &kHarmony}) {
    // This style spells a rare character in bytes, which its decoder holds back.
    const TextCodec codec = notation == &kQuoted ? writing(*notation, "", kMistral) : writing(*notation);
    for (int round = 0; round < 60; ++round) {
      Json messages = chat({"a", notation == &kHarmony || random.below(2) == 0 ? "" : "So."});
      const bool reasons =
          (notation == &kQuoted || notation == &kNamed || notation == &kHarmony) && random.below(2) == 0;
      if (reasons) messages[1]["reasoning"] = "Hm" + random.text() + ".";
      for (size_t count = notation == &kHarmony ? 1 : 1 + random.below(3); count > 0; --count)
        messages[1]["tool_calls"].push_back(
            {{"id", "a1"}, {"function", {{"name", "add"}, {"arguments", random.arguments()}}}});
      const Example example = only_example(codec, messages, kOffered);
      const auto start =
          example.ids.begin() + (std::ranges::find(example.trained, true) - example.trained.begin());
      const Ids prompt(example.ids.begin(), start);
      Ids ids(start, example.ids.end() - 1);
      SCOPED_TRACE(codec.decode(ids));
      const AnswerPart part = read_ids(codec, prompt, ids, kOffered);
      EXPECT_EQ(part.reasoning, messages[1].value("reasoning", ""));
      EXPECT_EQ(part.text, messages[1].value("content", ""));
      ASSERT_EQ(part.calls.size(), messages[1]["tool_calls"].size());
      for (size_t i = 0; i < part.calls.size(); ++i)
        EXPECT_EQ(Json::parse(part.calls[i].arguments),
                  messages[1]["tool_calls"][i]["function"]["arguments"]);

      for (int damage = 0; damage < 8; ++damage) {
        ids[random.below(ids.size())] = ids[random.below(ids.size())];
        const Ids cut(ids.begin(), ids.end() - static_cast<int64_t>(damage % 2 * random.below(ids.size())));
        for (const ToolCall& call : read_ids(codec, prompt, cut, kOffered).calls)
          EXPECT_TRUE(Json::parse(call.arguments).is_object());
      }
    }
  }
}

}  // namespace
}  // namespace temper
