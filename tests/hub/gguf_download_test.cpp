// Ids that choose a GGUF file.
#include "formats/gguf/gguf.h"
#include "hub/fake_hub.h"
#include "models/language/files/model_source.h"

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

  Path get(const std::string& choice) { return download(ModelFiles::kAll, "acme/tiny:" + choice); }

  // A header of 300 KB, and a tensor of 4 MiB whose type has GGUF's id `type`.
  std::string gguf_of(const std::string& architecture, char type = 0, uint32_t experts = 0) const {
    GgufMetadata metadata{{{"tokenizer.ggml.tokens", std::vector<std::string>(20000, "a token")}}};
    if (!architecture.empty()) metadata.values["general.architecture"] = architecture;
    if (experts > 0) metadata.values[architecture + ".expert_count"] = experts;
    const std::string name = "token_embd.weight";
    const Path file = home.path() / "written.gguf";
    GgufWriter writer(file, metadata, {{name, DType::kF32, {1024, 1024}}});
    writer.write(HostTensor::from_floats(std::vector<float>(1 << 20), {1024, 1024}));
    writer.commit();
    std::string bytes = read_file(file, 1 << 23);
    bytes[bytes.find(name) + name.size() + 4 + 16] = type;  // after the rank and two extents
    return bytes;
  }

  static std::string why_not(const std::string& id, ModelFiles which = ModelFiles::kAll) {
    return error_of([&] { find_model(id, "", which); });
  }

  // Since the last call.
  bool only_headers_were_asked_for() {
    const std::vector<Request> requests = hub.take_requests();
    return std::all_of(requests.begin(), requests.end(), [](const Request& request) {
      const std::string range = request.header("Range");
      return request.method == "HEAD" || !request.target.ends_with(".gguf") ||
             (!range.empty() && std::stoul(range.substr(range.find('-') + 1)) < 1 << 20);
    });
  }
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

TEST_F(GgufHub, AModelInASubfolderIsChosenIfNoneAtTheTopIs) {
  for (const char* name : {"Q6_K/tiny-Q6_K-00001-of-00002.gguf", "Q6_K/tiny-Q6_K-00002-of-00002.gguf",
                           "old/tiny-Q4_K_M.gguf", "a/model.gguf", "b/model.gguf"})
    files[name] = name;
  EXPECT_EQ(contents(get("Q4_K_M")), "tiny-Q4_K_M.gguf");
  EXPECT_EQ(contents(get("old/tiny-Q4_K_M.gguf")), "old/tiny-Q4_K_M.gguf");
  EXPECT_THAT(refusal("acme/tiny:model.gguf"), HasSubstr("name one of a/model.gguf, b/model.gguf"));
  const Path first = get("Q6_K");
  EXPECT_EQ(contents(gguf_parts(first).back()), "Q6_K/tiny-Q6_K-00002-of-00002.gguf");
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(get("Q6_K"), first);
  EXPECT_EQ(find_model("acme/tiny:Q6_K", "", ModelFiles::kTokenizer).revision, commit);
}

TEST_F(GgufHub, ARepositoryOfSeveralGgufFilesListsThem) {
  get("Q4_K_M");  // having one of them does not choose it
  for (const char* absent : {kWeights, "tokenizer.json", "config.json"}) {
    files.erase(absent);
    ++commit[0];
    EXPECT_THAT(refusal(),
                AllOf(HasSubstr("4 GGUF files; write acme/tiny:QUANTISATION"),
                      HasSubstr("tiny-BF16.gguf, tiny-Q4_K_M.gguf, tiny-Q8_0-00001-of-00002.gguf")));
  }
  EXPECT_THAT(error_of([&] { download(ModelFiles::kTokenizer); }), HasSubstr("4 GGUF files"));
  set("HF_HUB_OFFLINE", "1");
  EXPECT_THAT(refusal(), HasSubstr("HF_HUB_OFFLINE"));
}

TEST_F(GgufHub, ARepositoryOfOneGgufModelStandsForIt) {
  files = {{"README.md", "read me"}, {"mmproj-F16.gguf", "eyes"}, {"tiny-Q4_K_M.gguf", "weights"}};
  const auto as_the_hub = alter;
  for (const bool bare_404 : {false, true}) {
    alter = [&, bare_404](const Request& request, Response& response) {
      as_the_hub(request, response);
      if (bare_404 && response.status == 404) response.headers.clear();
    };
    std::filesystem::remove_all(cache());
    const Path file = download();
    EXPECT_EQ(contents(file), "weights");
    EXPECT_EQ(download(ModelFiles::kTokenizer, "acme/tiny@" + commit), file);
    const ScopedEnvironment offline("HF_HUB_OFFLINE", "1");
    EXPECT_EQ(download(), file);
    EXPECT_EQ(download(ModelFiles::kTokenizer), file);
  }
}

TEST_F(GgufHub, AGgufFileStandsInOnlyWhereThereAreNoOtherWeights) {
  files = {
      {"config.json", R"({"model_type": "wrapper"})"}, {kWeights, "1"}, {"tiny-F32.gguf", gguf_of("llama")}};
  EXPECT_EQ(download(ModelFiles::kTokenizer), cache() / "snapshots" / commit);
  EXPECT_THAT(why_not("acme/tiny"), HasSubstr("config.json"));
  files.erase(kWeights);
  ++commit[0];
  EXPECT_TRUE(find_model("acme/tiny", "", ModelFiles::kAll).is_gguf());
}

TEST_F(GgufHub, ARepositoryWithNoModelIsNotCalledAbsent) {
  files = {{"README.md", "read me"}};
  EXPECT_THAT(refusal(), HasSubstr("it has no config.json, tokenizer or GGUF file"));
}

TEST_F(GgufHub, WhatCannotRunIsRefusedByItsHeader) {
  constexpr char kTernary = 34;
  const std::string llama = gguf_of("llama");
  const std::vector<std::pair<std::string, std::string>> cases{
      {gguf_of("llama", kTernary), "found TQ1_0"},
      {gguf_of("mamba", kTernary), "unknown architecture \"mamba\""},
      {gguf_of("llama", 0, 8), "llama.expert_count is set"},
      {llama.substr(0, 1 << 21), "truncated"},
      {llama.substr(0, 100000), "cut short"},
      {"<html>", "not a GGUF file"}};
  for (const auto& [bytes, message] : cases) {
    files["tiny-Q4_K_M.gguf"] = bytes;
    EXPECT_THAT(why_not("acme/tiny:Q4_K_M"), AllOf(HasSubstr("tiny-Q4_K_M.gguf: "), HasSubstr(message)));
    EXPECT_THAT(why_not("acme/tiny:Q4_K_M", ModelFiles::kConfiguration), HasSubstr(message));
    EXPECT_TRUE(only_headers_were_asked_for()) << message;
  }
  files["tiny-Q8_0-00001-of-00002.gguf"] = llama;
  files["tiny-Q8_0-00002-of-00002.gguf"] = gguf_of("", kTernary);
  EXPECT_THAT(why_not("acme/tiny:Q8_0"), AllOf(HasSubstr("00002-of-00002.gguf: "), HasSubstr("found TQ1_0")));
  EXPECT_TRUE(only_headers_were_asked_for());
  EXPECT_FALSE(std::filesystem::exists(cache() / "blobs"));

  // A tokenizer is of use whatever the model.
  files["tiny-Q4_K_M.gguf"] = cases[1].first;
  EXPECT_TRUE(find_model("acme/tiny:Q4_K_M", "", ModelFiles::kTokenizer).is_gguf());
}

TEST_F(GgufHub, AHeaderThatPassesIsFollowedByTheFileEvenWithoutRanges) {
  files["tiny-Q4_K_M.gguf"] = gguf_of("llama");
  const auto as_the_hub = alter;
  int checks = 0;
  gguf_check = [&](const GgufMetadata& metadata) {
    ++checks;
    EXPECT_EQ(metadata.at<std::string>("general.architecture"), "llama");
  };
  for (const bool ranges : {true, false}) {
    alter = [&, ranges, broken = false](const Request& request, Response& response) mutable {
      if (!ranges) response = serve({request.method, request.target});
      if (request.method == "GET" && request.target.ends_with(".gguf") && !std::exchange(broken, true))
        response.cut_after = 1000;
      as_the_hub(request, response);
    };
    std::filesystem::remove_all(cache());
    EXPECT_TRUE(read_file(get("Q4_K_M"), 1 << 23) == files["tiny-Q4_K_M.gguf"]);
    get("Q4_K_M");
  }
  EXPECT_EQ(checks, 2);
}

#if __has_include(<rapidcheck.h>)
TEST_F(GgufHub, TheStartOfASoundFileIsNeverRefused) {
  const std::string bytes = gguf_of("llama");
  const auto header = static_cast<int>(bytes.find("token_embd.weight") + 17 + 4 + 16 + 4 + 8);
  const auto passes = [&](int count) {
    return check_gguf_header("x", std::string_view(bytes).substr(0, count), std::ssize(bytes), {});
  };
  for (int count = header - 60; count < header + 2; ++count)
    EXPECT_EQ(passes(count), count >= header) << count;
  EXPECT_TRUE(rc::check([&] { RC_ASSERT(!passes(*rc::gen::inRange(0, header))); }));
}
#endif

}  // namespace
}  // namespace temper
