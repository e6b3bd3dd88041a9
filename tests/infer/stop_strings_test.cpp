#include "base/random.h"
#include "infer/served.h"
#include "infer/text/answer.h"

namespace temper {
namespace {

TEST(StopStrings, CutTheTextAtTheFirstOneHoweverItArrives) {
  Random random(1);
  const auto letters = [&](int64_t count) {
    std::string text;
    while (count-- > 0) text += std::array{"a", "b", "é", "è"}[random.below(4)];
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    const std::vector stops{letters(2 + random.below(3)), letters(3)};
    StopStrings filter(stops);
    std::string text;
    std::string shown;
    size_t cut = std::string::npos;
    for (int chunks = 0; chunks < 8 && cut == std::string::npos; ++chunks) {
      const std::string chunk = letters(random.below(3));
      text += chunk;
      shown += filter.push(chunk);
      cut = std::min(text.find(stops[0]), text.find(stops[1]));
      ASSERT_EQ(filter.found(), cut != std::string::npos);
      ASSERT_FALSE(shown.ends_with('\xC3'));
      const std::string held = text.substr(shown.size());
      ASSERT_TRUE(filter.found() || stops[0].starts_with(held) || stops[1].starts_with(held));
    }
    ASSERT_EQ(shown + filter.finish(), text.substr(0, cut));
  }
}

// Makes the model say `ids`, which all differ: each has a smaller bias than the one before, and comes once.
GenerationRequest dictated(const Ids& ids) {
  GenerationRequest request = greedy({1}, std::ssize(ids));
  request.sampling.presence_penalty = 100;
  for (size_t i = 0; i < ids.size(); ++i)
    request.sampling.logit_bias[ids[i]] = 100 - 9 * static_cast<float>(i);
  return request;
}

TEST(Engine, StreamsWholeCharactersAndNoPartOfAStopString) {
  const Served served;
  const TextCodec codec(tiny("model"));
  Engine engine = served.engine({.context = 64, .cache_tokens = 64, .chunk = 20}, &codec);
  const auto say = [&](const Ids& ids, std::vector<std::string> stop, Ending ending) {
    GenerationRequest request = dictated(ids);
    request.stop = std::move(stop);
    std::vector<std::string> chunks;
    const auto on_text = [&](const GenerationEvent& step) {
      if (!step.text.empty()) chunks.push_back(step.text);
      return true;
    };
    EXPECT_EQ(generate_reply(engine, request, on_text).ending, ending);
    return chunks;
  };
  Ids ids = codec.encode("Ж語😀");
  ASSERT_EQ(ids.size(), 9);
  EXPECT_THAT(say(ids, {}, Ending::kLength), ElementsAre("Ж", "語", "😀"));
  EXPECT_THAT(say(ids, {"x", "語😀"}, Ending::kStopString), ElementsAre("Ж"));
  EXPECT_THAT(say(ids, {"Ж!", "😀!"}, Ending::kLength), ElementsAre("Ж語", "😀"));
  ids[4] = codec.encode_document("").ids.back();
  EXPECT_THAT(say(ids, {}, Ending::kStopToken), ElementsAre("Ж", "\uFFFD"));
}

}  // namespace
}  // namespace temper
