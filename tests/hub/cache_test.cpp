// What is fetched, where it is kept, and when the cache is enough.
#include "hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "hub/fake_hub.h"
#include "models/language/files/model_source.h"

namespace temper {
namespace {

namespace fs = std::filesystem;
using ::testing::IsEmpty;
using ::testing::Not;

constexpr const char* kIndex = "model.safetensors.index.json";

TEST_F(HubTest, FillsTheCacheInHuggingFacesLayout) {
  const Path snapshot = locate_model("acme/tiny", ModelFiles::kAll);
  EXPECT_EQ(snapshot, cache() / "snapshots" / commit);
  EXPECT_THAT(downloads(), ElementsAre("config.json", "tokenizer.json", kWeights));
  EXPECT_EQ(contents(snapshot / kWeights), files[kWeights]);
  EXPECT_EQ(fs::read_symlink(snapshot / kWeights), "../../blobs/" + etag(kWeights));
  EXPECT_EQ(contents(cache() / "refs/main"), commit);
  EXPECT_TRUE(fs::exists(cache() / ".no_exist" / commit / "chat_template.jinja"));
  EXPECT_TRUE(fs::exists(home.path() / "hub/.locks/models--acme--tiny" / (etag(kWeights) + ".lock")));
}

TEST_F(HubTest, FetchesWeightsOnlyWhenAskedAndNothingTwice) {
  EXPECT_THAT(log_of([&] { download(ModelFiles::kTokenizer); }),
              HasSubstr("downloaded tokenizer.json (6 B)"));
  EXPECT_THAT(downloads(), ElementsAre("config.json", "tokenizer.json"));
  download();
  EXPECT_THAT(downloads(), ElementsAre(kWeights));
  EXPECT_EQ(log_of([&] { download(); }), "");
  EXPECT_EQ(hub.take_requests().size(), 1);
  download(ModelFiles::kAll, "acme/tiny@" + commit);
  EXPECT_THAT(hub.take_requests(), IsEmpty());
}

TEST_F(HubTest, FetchesATokenizerThatHasNoConfig) {
  files.erase("config.json");
  files["chat_template.jinja"] = "";
  const Path snapshot = download(ModelFiles::kTokenizer);
  EXPECT_EQ(contents(snapshot / "tokenizer.json"), "tokens");
  EXPECT_EQ(contents(snapshot / "chat_template.jinja"), "");
}

TEST_F(HubTest, FetchesEveryFileThatSetsTemplatesAndStopTokens) {
  const std::vector<std::string> names{"generation_config.json",  "tokenizer_config.json",
                                       "special_tokens_map.json", "chat_template.jinja",
                                       "chat_template.json",      "additional_chat_templates/tool_use.jinja"};
  for (const std::string& name : names) files[name] = name;
  const Path snapshot = download(ModelFiles::kTokenizer);
  for (const std::string& name : names) EXPECT_EQ(contents(snapshot / name), name);
  EXPECT_EQ(downloads().back(), "tokenizer.json");
}

TEST_F(HubTest, OfflineRefusesASnapshotThatLacksAListedFile) {
  download();
  fs::remove_all(cache() / ".no_exist");
  set("HF_HUB_OFFLINE", "1");
  const std::string tree = "hub/models--acme--tiny/trees/" + commit + ".json";
  home.write(tree, R"({"format_version": 1, "files": {"config.json": {}, "README.md": {}}})");
  EXPECT_EQ(log_of([&] { download(); }), "");
  home.write(tree, R"({"format_version": 1, "files": {"config.json": {}, "chat_template.jinja": {}}})");
  EXPECT_THAT(refusal(), HasSubstr("has no chat_template.jinja; run once online"));
  for (const char* unreadable : {"{", "[]", R"({"format_version": 2, "files": {}})"}) {
    home.write(tree, unreadable);
    EXPECT_THAT(log_of([&] { download(); }), HasSubstr("going on without")) << unreadable;
  }
}

TEST_F(HubTest, FetchesTheShardsThatTheIndexLists) {
  files.erase(kWeights);
  files.insert({{kIndex, R"({"weight_map":{"a":"one","b":"two","c":"one"}})"}, {"one", "1"}, {"spare", "3"}});
  EXPECT_THAT(refusal(), HasSubstr("lists two, which the hub does not have"));
  commit = std::string(40, 'b');
  files["two"] = "2";
  EXPECT_EQ(contents(download() / "two"), "2");
  EXPECT_THAT(downloads(), ElementsAre("config.json", "tokenizer.json", kIndex, "one", "two"));

  set("HF_HUB_OFFLINE", "1");
  fs::remove(download() / "two");
  EXPECT_THAT(refusal(), HasSubstr("has no two"));
}

TEST_F(HubTest, AnUnknownArchitectureIsRefusedBeforeItsWeightsCome) {
  files["config.json"] = R"({"architectures": ["MambaForCausalLM"], "model_type": "mamba"})";
  EXPECT_THAT(error_of([] { find_model("acme/tiny", "", ModelFiles::kAll); }), HasSubstr("amba"));
  EXPECT_THAT(downloads(), Not(::testing::Contains(kWeights)));
  EXPECT_EQ(find_model("acme/tiny", "", ModelFiles::kTokenizer).revision, commit);
}

TEST_F(HubTest, ExplainsAModelWithoutSafetensors) {
  files.erase(kWeights);
  EXPECT_THAT(refusal(), AllOf(HasSubstr("acme/tiny"), HasSubstr("pytorch_model.bin")));
}

TEST_F(HubTest, FetchesOlderFormatsOnlyInPlaceOfNewerOnes) {
  files.insert({{"pytorch_model.bin", "zip"}, {"tokenizer.model", "pieces"}, {"added_tokens.json", "{}"}});
  download();
  EXPECT_THAT(downloads(), ElementsAre("config.json", "tokenizer.json", kWeights));

  commit = std::string(40, 'b');
  files.erase(kWeights);
  files.erase("tokenizer.json");
  download();
  EXPECT_THAT(downloads(), ElementsAre("tokenizer.model", "added_tokens.json", "pytorch_model.bin"));

  commit = std::string(40, 'c');
  files.erase("pytorch_model.bin");
  files.insert({{"pytorch_model.bin.index.json", R"({"weight_map":{"a":"one"}})"}, {"one", "1"}});
  download();
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(contents(download() / "one"), "1");
}

TEST_F(HubTest, FetchesTekkenOnlyInPlaceOfOtherTokenizers) {
  files.insert({"tekken.json", "ranks"});
  download();
  EXPECT_THAT(downloads(), ElementsAre("config.json", "tokenizer.json", kWeights));
  commit = std::string(40, 'b');
  files.erase("tokenizer.json");
  download();
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(contents(download() / "tekken.json"), "ranks");
}

TEST_F(HubTest, FollowsABranchAndReusesUnchangedBlobs) {
  const Path before = download();
  downloads();
  commit = std::string(40, 'b');
  files["config.json"] = "newer";
  EXPECT_EQ(contents(download() / "config.json"), "newer");
  EXPECT_THAT(downloads(), ElementsAre("config.json"));
  EXPECT_EQ(contents(cache() / "refs/main"), commit);
  EXPECT_EQ(contents(before / "config.json"), "config");
}

TEST_F(HubTest, ResolvesARevisionOnceAndThenAsksByCommit) {
  download(ModelFiles::kAll, "acme/tiny@refs/pr/1");
  const auto requests = hub.take_requests();
  EXPECT_EQ(requests.front().target, "/acme/tiny/resolve/refs%2Fpr%2F1/config.json");
  EXPECT_EQ(requests.back().target, "/acme/tiny/resolve/" + commit + "/" + kWeights);
  EXPECT_EQ(contents(cache() / "refs/refs/pr/1"), commit);
  EXPECT_THAT(refusal("acme/tiny@" + std::string(40, 'c')), HasSubstr("wanted commit ccc"));
}

TEST_F(HubTest, ReplacesADeletedBlob) {
  download();
  fs::remove(cache() / "blobs" / etag(kWeights));
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
}

TEST_F(HubTest, DoesNotRememberAMirrorsBare404) {
  alter = [](const Request&, Response& response) {
    if (response.status == 404) response.headers.clear();
  };
  download();
  {
    const ScopedEnvironment offline("HF_HUB_OFFLINE", "1");
    EXPECT_EQ(log_of([&] { download(); }), "");
  }
  files["chat_template.jinja"] = "template";
  EXPECT_EQ(contents(download() / "chat_template.jinja"), "template");
}

TEST_F(HubTest, OfflineUsesOnlyTheCache) {
  const Path snapshot = download(ModelFiles::kTokenizer);
  hub.take_requests();
  set("HF_HUB_OFFLINE", "True");
  EXPECT_EQ(log_of([&] { EXPECT_EQ(download(ModelFiles::kTokenizer), snapshot); }), "");
  EXPECT_THAT(refusal(), AllOf(HasSubstr("HF_HUB_OFFLINE"), HasSubstr("has no model.safetensors")));
  EXPECT_THAT(refusal("acme/other"), HasSubstr("has no copy of it"));
  fs::remove(cache() / ".no_exist" / commit / "generation_config.json");
  EXPECT_THAT(log_of([&] { download(ModelFiles::kTokenizer); }), HasSubstr("without generation_config.json"));
  EXPECT_THAT(hub.take_requests(), IsEmpty());
}

TEST_F(HubTest, UsesTheCacheAtOnceWhenTheNetworkIsDownAndSaysSo) {
  const Path snapshot = download();
  answer_everything_with({0});
  EXPECT_THAT(log_of([&] { EXPECT_EQ(download(), snapshot); }),
              AllOf(HasSubstr("using the cached copy (commit aaaaaaa)"), Not(HasSubstr("trying again"))));
  EXPECT_THAT(refusal("acme/other"), AllOf(HasSubstr("no such folder"), HasSubstr(hub.url() + " failed")));
}

TEST_F(HubTest, AFailedUpdateLeavesTheOlderSnapshotInUse) {
  const Path snapshot = download();
  commit = std::string(40, 'b');
  files[kWeights] = "newer";
  alter = [](const Request& request, Response& response) {
    if (gets_weights(request)) response = {0};
  };
  EXPECT_THAT(log_of([&] { EXPECT_EQ(download(), snapshot); }), HasSubstr("using the cached copy"));
}

TEST_F(HubTest, FindsTheCacheAsHuggingFaceDoes) {
  const std::string snapshot = "models--acme--tiny/snapshots/" + commit;
  set("HOME", home.path());
  set("XDG_CACHE_HOME", std::nullopt);
  set("HF_HOME", std::nullopt);
  EXPECT_EQ(download(), home.path() / ".cache/huggingface/hub" / snapshot);
  set("HF_HOME", "~/models");
  EXPECT_EQ(download(), home.path() / "models/hub" / snapshot);
  set("HF_HUB_CACHE", home.path() / "elsewhere");
  EXPECT_EQ(download(), home.path() / "elsewhere" / snapshot);
  set("HF_HUB_CACHE", home.write("a file", ""));
  EXPECT_THAT(refusal(), HasSubstr("a file"));
}

TEST_F(HubTest, HoldsAFlockWhileItDownloads) {
  int result = 0;
  alter = [&](const Request& request, Response&) {
    if (!gets_weights(request)) return;
    const Path file = home.path() / "hub/.locks/models--acme--tiny" / (etag(kWeights) + ".lock");
    const int descriptor = open(file.c_str(), O_RDWR);
    result = flock(descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    close(descriptor);
  };
  download();
  EXPECT_EQ(result, EWOULDBLOCK);
}

TEST_F(HubTest, TwoDownloadsAtOnceFetchEachFileOnce) {
  std::thread other([&] { EXPECT_NO_THROW(download()); });
  EXPECT_NO_THROW(download());
  other.join();
  EXPECT_THAT(downloads(), ElementsAre("config.json", "tokenizer.json", kWeights));
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
}

TEST_F(HubTest, APathIsNeverLookedUpOnTheHub) {
  const Path start = fs::current_path();
  fs::current_path(home.path());
  home.write("acme/local/config.json", "{}");
  const auto refusal_of = [](const std::string& model) {
    return error_of([&] { locate_model(model, ModelFiles::kAll); });
  };
  EXPECT_EQ(locate_model("acme/local", ModelFiles::kAll), "acme/local");
  EXPECT_THAT(refusal_of("acme/local/config.json"), HasSubstr("found a file"));
  for (const char* model : {"./tiny", "../a/tiny", "/absent/tiny", "~/tiny", "a/b/c", "a/b/", "tiny",
                            "my a/b", "", "a\nb", "a/b@", "a/b@../c"}) {
    EXPECT_THAT(refusal_of(model), HasSubstr("no such folder")) << model;
  }
  EXPECT_THAT(refusal_of("acme/tiny"), AllOf(HasSubstr("no such folder"), HasSubstr("acme/tiny@main")));
  EXPECT_THAT(hub.take_requests(), IsEmpty());
  EXPECT_EQ(locate_model("acme/tiny@main", ModelFiles::kAll), cache() / "snapshots" / commit);
  fs::current_path(start);
}

TEST_F(HubTest, NamesFromTheServerStayInsideTheCache) {
  for (const char* header : {"ETag", "X-Linked-Etag", "X-Repo-Commit"}) {
    alter = [=](const Request&, Response& response) { response.headers[header] = "../../../escaped"; };
    EXPECT_THAT(refusal(), HasSubstr("\"../../../escaped\"")) << header;
  }
  answer_everything_with({404, {{"X-Error-Code", "EntryNotFound"}, {"X-Repo-Commit", "../../../escaped"}}});
  EXPECT_THAT(refusal(), HasSubstr("no such model"));
  EXPECT_TRUE(fs::is_empty(home.path()));

  alter = nullptr;
  files.erase(kWeights);
  files.insert({{kIndex, R"({"weight_map":{"a":"../../../../escaped"}})"}, {"escaped", "x"}});
  EXPECT_THAT(refusal(), HasSubstr("in the same folder"));
  EXPECT_FALSE(fs::is_symlink(home.path() / "escaped"));
}

#if __has_include(<rapidcheck.h>)
TEST(HubNames, WhateverIsAcceptedIsAPlainRelativePath) {
  const auto piece =
      rc::gen::element<std::string>("a", "b7", "a", "/", ".", "..", "-", "@", "\"", "W/", "\n");
  const auto text = [&] {
    std::string joined;
    for (int i = *rc::gen::resize(100, rc::gen::inRange(0, 5)); i > 0; --i) joined += *piece;
    return joined;
  };
  const auto is_plain = [](const Path& path) {
    return path.is_relative() && path.has_filename() && path == path.lexically_normal() &&
           !path.string().starts_with('.') && path.string().find('\n') == std::string::npos;
  };
  EXPECT_TRUE(rc::check([&] {
    if (const auto id = parse_model_id("acme/tiny@" + text())) RC_ASSERT(is_plain(id->revision));
    if (const auto id = parse_model_id(text() + "/tiny")) RC_ASSERT(is_plain(id->owner + "/" + id->name));
    if (const auto id = parse_model_id("acme/tiny:" + text())) RC_ASSERT(is_plain(id->gguf));
    if (const auto etag = parse_etag(text())) RC_ASSERT(is_plain(*etag) && !Path(*etag).has_parent_path());
  }));
  EXPECT_EQ(parse_etag("W/\"5af5-2\""), "5af5-2");
  EXPECT_EQ(parse_model_id("meta-llama/Llama-3.1_8B@v1.0").value().revision, "v1.0");
}
#endif

}  // namespace
}  // namespace temper
