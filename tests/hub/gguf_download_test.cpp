// Ids that choose a GGUF file.
#include "hub/fake_hub.h"

namespace temper {
namespace {

class GgufHub : public HubTest {
 protected:
  GgufHub() {
    for (const char* name : {"tiny-Q4_K_M.gguf", "tiny.q4_k.gguf", "tiny-BF16.gguf", "mmproj-F16.gguf",
                             "tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf"})
      files[name] = name;
    alter = [this](const Request& request, Response& response) {
      if (!request.target.starts_with("/api/models/acme/tiny/revision/")) return;
      std::string names = R"({"rfilename": "../tiny-Q5_0.gguf"})";
      for (const auto& [name, bytes] : files) names += fmt::format(R"(, {{"rfilename": "{}"}})", name);
      response = {200, {}, fmt::format(R"({{"sha": "{}", "siblings": [{}]}})", commit, names)};
    };
  }

  static Path get(const std::string& choice) { return download(ModelFiles::kAll, "acme/tiny:" + choice); }
};

TEST_F(GgufHub, AQuantisationOrANameBringsThatFileAlone) {
  EXPECT_EQ(get("q4_k_m"), cache() / "snapshots" / commit / "tiny-Q4_K_M.gguf");
  EXPECT_THAT(downloads(), ElementsAre("main", "tiny-Q4_K_M.gguf"));
  EXPECT_EQ(contents(get("Q4_K")), "tiny.q4_k.gguf");
  EXPECT_EQ(contents(get("tiny-BF16.gguf@v1")), "tiny-BF16.gguf");
}

TEST_F(GgufHub, EveryPartComesAndTheCacheThenServes) {
  const Path first = get("Q8_0");
  EXPECT_THAT(downloads(),
              ElementsAre("main", "tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf"));
  EXPECT_EQ(get("Q8_0@" + commit), first);
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(get("Q8_0"), first);
  EXPECT_TRUE(hub.take_requests().empty());
  std::filesystem::remove(first.parent_path() / "tiny-Q8_0-00002-of-00002.gguf");
  EXPECT_THAT(refusal("acme/tiny:Q8_0"), HasSubstr("has no Q8_0"));
}

TEST_F(GgufHub, AChoiceThatIsNotOneFileListsWhatThereIs) {
  EXPECT_THAT(refusal("acme/tiny:F16"),
              AllOf(HasSubstr("matches 0"), HasSubstr("tiny-BF16.gguf, tiny-Q4_K_M.gguf")));
  EXPECT_THAT(refusal("acme/tiny:Q5_0"), HasSubstr("matches 0"));
  files["large-Q4_K_M.gguf"] = "large";
  EXPECT_THAT(refusal("acme/tiny:Q4_K_M"), HasSubstr("name one of large-Q4_K_M.gguf, tiny-Q4_K_M.gguf"));
  EXPECT_THAT(refusal("acme/tiny:../x.gguf"), HasSubstr("not a Hugging Face id"));
  answer_everything_with({200, {}, "[]"});
  EXPECT_THAT(refusal("acme/tiny:Q4_K_M"), HasSubstr("does not answer as a Hugging Face hub"));
}

}  // namespace
}  // namespace temper
