#include "base/random.h"
#include "chats.h"
#include "text/tokenizer/readers.h"

namespace temper {
namespace {

class Tekken : public ::testing::Test {
 protected:
  TextCodec patched(const Json& patch) const {
    Json changed = file;
    changed.merge_patch(patch);
    folder.write("tekken.json", changed.dump());
    return TextCodec(folder.path());
  }

  const Json file = read_json_object(fixture("tekken/tekken.json"));
  const Json expected = read_json_object(fixture("tekken/expected.json"));
  TemporaryFolder folder;
};

TEST_F(Tekken, GivesMistralCommonsIds) {
  const TextCodec codec(fixture("tekken"));
  ASSERT_FALSE(expected["texts"].empty());
  for (const Json& pair : expected["texts"]) {
    EXPECT_EQ(codec.encode_raw_prompt(pair[0].get<std::string>()), pair[1].get<Ids>());
    EXPECT_EQ(codec.decode(pair[1].get<Ids>()), "<s>" + pair[0].get<std::string>());
  }
  EXPECT_EQ(codec.tokenizer().size(), file["config"]["default_vocab_size"]);
  EXPECT_TRUE(codec.is_stop(2));
}

TEST_F(Tekken, ChatsAreMistralCommonsInEachVersion) {
  for (const char* version : {"v7", "v11", "v13"}) {
    Json patch = {{"config", {{"version", version}}}};
    if (version == std::string_view("v7")) patch["special_tokens"] = nullptr;
    const TextCodec codec = patched(patch);
    const Json& chat = expected["chats"][version];
    const Ids ids = codec.encode_chat_prompt(chat["messages"], expected["tools"]);
    EXPECT_EQ(codec.decode(ids), codec.decode(chat["ids"].get<Ids>()));
    EXPECT_EQ(ids, chat["ids"].get<Ids>());
  }
  EXPECT_FALSE(patched({{"config", {{"version", "v15"}}}}).has_chat_template());
}

TEST_F(Tekken, WhatIsWrongIsNamed) {
  for (const auto& [patch, message] :
       {std::pair{R"({"special_tokens": null})", "special_tokens"},
        {R"({"config": {"version": "13"}})", "config.version"},
        {R"({"config": {"default_vocab_size": 9999}})", "default_vocab_size is 9999"},
        {R"({"config": {"default_vocab_size": 200}})", "a token for each byte"},
        {R"({"config": {"default_num_special_tokens": 3}})", "room for 3"},
        {R"({"config": {"default_vocab_size": 41}, "vocab": [{"rank": 1, "token_bytes": "YQ=="}]})",
         "vocab[0]"}}) {
    EXPECT_THAT(error_of([&, patch = patch] { patched(Json::parse(patch)); }),
                AllOf(HasSubstr("tekken.json: "), HasSubstr(message)));
  }
}

TEST_F(Tekken, AnyValueAnywhereIsRefusedOrUsable) {
  const auto values =
      SortedJson::parse(R"([null, true, -1, 0, 300, 1e99, "", "(", "YQ==", "<s>", [], {}, [null]])");
  const auto sound = read_json_object<SortedJson>(fixture("tekken/tekken.json"));
  Random random(4);
  for (int round = 0; round < 200; ++round) {
    SortedJson root = sound;
    SortedJson* place = &root;
    do {
      place = &*std::next(place->begin(), static_cast<int64_t>(random.below(place->size())));
    } while (place->is_structured() && random.below(5) > 0);
    *place = values[random.below(values.size())];
    try {
      const Tokenizer tokenizer = parse_tekken(root);
      EXPECT_EQ(tokenizer.decode(ids_of(tokenizer.encode("the 語"))), "the 語");
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), ::testing::Not(HasSubstr("\n")));
    }
  }
}

}  // namespace
}  // namespace temper
