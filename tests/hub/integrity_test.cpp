// Bytes that are damaged on their way or in the cache, and writers that no lock keeps apart.
#include <fstream>

#include "hub/fake_hub.h"
#include "hub/partial_blob.h"

namespace temper {
namespace {

using ::testing::IsEmpty;

class HubIntegrity : public HubTest {
 protected:
  static std::string damaged(std::string bytes) {
    bytes[bytes.size() / 2] ^= 1;
    return bytes;
  }

  // In place, and later than the clock's last tick.
  static void overwrite(const Path& file, const std::string& bytes) {
    const auto before = std::filesystem::last_write_time(file);
    std::ofstream(file, std::ios::binary) << bytes;
    std::filesystem::last_write_time(file, before + std::chrono::seconds(2));
  }

  void damage_next_downloads(const std::string& file, int count) {
    alter = [file, count](const Request& request, Response& response) mutable {
      if (request.method == "GET" && file_in(request) == file && count-- > 0)
        response.body = damaged(response.body);
    };
  }

  void leave(const std::string& ending, const std::string& bytes) {
    std::filesystem::remove(blob(kWeights));
    home.write("hub/models--acme--tiny/blobs/" + etag(kWeights) + ending, bytes);
  }

  // As a cache that another program has filled.
  void forget_checks() const { std::filesystem::remove_all(cache() / ".temper"); }

  std::vector<Path> unfinished() const {
    std::vector<Path> found = entries_of(cache() / "blobs");
    std::erase_if(found, [](const Path& file) { return file.extension() != ".incomplete"; });
    return found;
  }

  RemoteFile weights() const {
    return {.name = kWeights,
            .etag = etag(kWeights),
            .hash = etag(kWeights),
            .size = std::ssize(files.at(kWeights))};
  }
};

TEST(HubChecksum, KnowsEachHashThatAnEtagMayBe) {
  // Of "abc", by sha256sum, sha1sum, and git hash-object in a SHA-1 and a SHA-256 repository.
  for (const char* etag :
       {"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
        "a9993e364706816aba3e25717850c26c9cd0d89d", "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f",
        "c1cf6e465077930e88dc5136641d402f72a229ddd996f627d60e9639eaba35a6"}) {
    for (const std::string last : {"c", "d"}) {
      Checksum checksum(etag, 3);
      checksum.add("ab");
      checksum.add(last);
      EXPECT_EQ(checksum.matches(), last == "c") << etag;
    }
  }
  EXPECT_TRUE(Checksum("900150983cd24fb0d6963f7d28e17f72", 3).matches());
}

TEST_F(HubIntegrity, ADamagedDownloadIsFetchedAgain) {
  for (const char* file : {kWeights, "tokenizer.json"}) {
    std::filesystem::remove_all(cache());
    damage_next_downloads(file, 1);
    EXPECT_THAT(log_of([&] { download(); }), HasSubstr(file + std::string(" came damaged")));
    EXPECT_EQ(contents(blob(file)), files[file]);
    EXPECT_THAT(unfinished(), IsEmpty());
  }
}

TEST_F(HubIntegrity, AFileThatAlwaysComesDamagedIsRefusedAndNotKept) {
  damage_next_downloads(kWeights, 100);
  EXPECT_THAT(refusal(),
              AllOf(HasSubstr("model.safetensors came damaged 2 times"), HasSubstr(etag(kWeights))));
  EXPECT_THAT(downloads(), ElementsAre("config.json", "tokenizer.json", kWeights, kWeights));
  EXPECT_FALSE(std::filesystem::exists(blob(kWeights)));
  EXPECT_THAT(unfinished(), IsEmpty());
}

TEST_F(HubIntegrity, TheHashThatARedirectStatesIsChecked) {
  redirect_like_the_real_hub();
  const auto redirect = alter;
  alter = [&](const Request& request, Response& response) {
    redirect(request, response);
    if (request.target.ends_with(kWeights)) response.headers["X-Linked-Etag"] = std::string(64, '0');
  };
  EXPECT_THAT(refusal(), HasSubstr("came damaged 2 times"));
}

TEST_F(HubIntegrity, ALeftoverIsKeptOnlyIfItIsRight) {
  download();
  downloads();
  const std::string right = files[kWeights];
  for (const char* ending : {".incomplete", ".temper-0123.incomplete"}) {
    const std::vector<std::pair<std::string, size_t>> requests_after{{right, 0},
                                                                     {right.substr(0, 500), 1},
                                                                     {damaged(right), 1},
                                                                     {std::string(right.size(), '\0'), 1},
                                                                     {damaged(right.substr(0, 500)), 2}};
    for (const auto& [leftover, requests] : requests_after) {
      leave(ending, leftover);
      EXPECT_EQ(contents(download() / kWeights), right);
      EXPECT_EQ(downloads().size(), requests);
      EXPECT_THAT(unfinished(), IsEmpty());
    }
  }
}

TEST_F(HubIntegrity, TheLongestLeftoverIsResumedAndHuggingFacesOwnIsLeftAlone) {
  leave(".incomplete", files[kWeights].substr(0, 10));
  leave(".temper-0123.incomplete", files[kWeights].substr(0, 500));
  leave(".89abcdef.incomplete", std::string(9000, '\0'));
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
  EXPECT_EQ(hub.take_requests().back().header("Range"), "bytes=500-");
  EXPECT_THAT(unfinished(), ElementsAre(blob(kWeights).string() + ".89abcdef.incomplete"));
}

TEST_F(HubIntegrity, ADamagedBlobIsNamedOfflineAndFetchedAgainOnline) {
  files["chat_template.jinja"] = "template";
  download();
  for (const std::string file : {kWeights, "config.json", "chat_template.jinja"}) {
    for (const std::string& bytes : {files[file].substr(0, 5), files[file] + "x", damaged(files[file])}) {
      for (const std::string& id : {std::string("acme/tiny"), "acme/tiny@" + commit}) {
        overwrite(blob(file), bytes);
        if (id != "acme/tiny") forget_checks();
        downloads();
        {
          const ScopedEnvironment offline("HF_HUB_OFFLINE", "1");
          EXPECT_THAT(refusal(id), AllOf(HasSubstr("a damaged " + file), HasSubstr(blob(file).string()),
                                         HasSubstr("run once online")));
        }
        EXPECT_THAT(log_of([&] { download(ModelFiles::kAll, id); }), HasSubstr("fetching it again"));
        EXPECT_THAT(downloads(), ElementsAre(file));
        EXPECT_EQ(contents(blob(file)), files[file]);
      }
    }
  }
}

TEST_F(HubIntegrity, AnEditOfACachedFileIsKeptAside) {
  download();
  overwrite(blob("config.json"), "my own");
  const Path copy = cache() / ".temper/replaced" / etag("config.json");
  EXPECT_THAT(log_of([&] { download(); }), HasSubstr(copy.string()));
  EXPECT_EQ(contents(copy), "my own");

  const Path own = download() / "config.json";
  write_file(own, "no link");
  EXPECT_EQ(contents(download() / "config.json"), "no link");
}

TEST_F(HubIntegrity, ADamagedIndexOrShardIsFetchedAgain) {
  const std::string index = "model.safetensors.index.json";
  files.erase(kWeights);
  files.insert({{index, R"({"weight_map":{"a":"one"}})"}, {"one", "shard"}});
  download();
  overwrite(blob(index), "{");
  overwrite(blob("one"), "sh");
  EXPECT_EQ(contents(download() / "one"), "shard");
}

TEST_F(HubIntegrity, ASoundBlobOfAnotherProgramCostsNoRequest) {
  download();
  forget_checks();
  hub.take_requests();
  EXPECT_EQ(log_of([&] { download(ModelFiles::kAll, "acme/tiny@" + commit); }), "");
  EXPECT_THAT(hub.take_requests(), IsEmpty());
  EXPECT_TRUE(std::filesystem::exists(cache() / ".temper/checked" / etag(kWeights)));
}

TEST_F(HubIntegrity, ADamagedBlobIsNoFallbackWhenTheDownloadFails) {
  for (const bool hashes : {true, false}) {
    if (!hashes) use_etags_that_are_no_hashes();
    alter = nullptr;
    std::filesystem::remove_all(cache());
    download();
    overwrite(blob(kWeights), "short");
    forget_checks();
    alter = [](const Request& request, Response& response) {
      if (gets_weights(request)) response = {503};
    };
    EXPECT_THAT(refusal(), AllOf(HasSubstr("a damaged model.safetensors"), HasSubstr("HTTP 503")));
  }
}

TEST_F(HubIntegrity, WithoutHashesSizesAreCheckedAndAFullLeftoverIsNotTrusted) {
  use_etags_that_are_no_hashes();
  leave(".incomplete", damaged(files[kWeights]));
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
  leave(".incomplete", files[kWeights].substr(0, 500));
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
  EXPECT_EQ(hub.take_requests().back().header("Range"), "bytes=500-");

  overwrite(blob(kWeights), "short");
  {
    const ScopedEnvironment offline("HF_HUB_OFFLINE", "1");
    EXPECT_THAT(refusal(), HasSubstr("has 5 bytes instead of 88890"));
  }
  forget_checks();
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
}

TEST_F(HubIntegrity, AnotherMirrorsEtagsNeitherRepeatADownloadNorPreventARepair) {
  use_etags_that_are_no_hashes();
  download();
  forget_checks();
  downloads();
  overwrite(blob(kWeights), "short");
  mirror_etag = nullptr;
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
  EXPECT_THAT(downloads(), ElementsAre(kWeights));
}

TEST_F(HubIntegrity, AXetHashIsNotTakenForASha256) {
  const std::string xet(64, 'e');
  Server bucket([&](const Request& request) {
    Response response = serve(request);
    response.headers.erase("X-Repo-Commit");
    response.headers["ETag"] = xet;
    return response;
  });
  for (const bool redirected : {true, false}) {
    alter = [&, redirected](const Request& request, Response& response) {
      if (!request.target.ends_with(kWeights)) return;
      response.headers["ETag"] = response.headers["X-Xet-Hash"] = xet;
      if (redirected)
        response = {302, {{"X-Repo-Commit", commit}, {"Location", bucket.url() + request.target}}};
    };
    std::filesystem::remove_all(cache());
    EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
    const ScopedEnvironment offline("HF_HUB_OFFLINE", "1");
    EXPECT_NO_THROW(download());
  }
}

TEST_F(HubIntegrity, AWriterWhoseFileIsTakenOverCannotTouchIt) {
  const std::string right = files[kWeights];
  PartialBlob first(blob(kWeights), weights(), PartialBlob::Start::kFromLeftover);
  first.append(right.substr(0, 1000));
  PartialBlob second(blob(kWeights), weights(), PartialBlob::Start::kFromLeftover);
  ASSERT_EQ(second.size(), 1000);
  second.append(right.substr(1000, 1000));
  EXPECT_THROW(first.append("garbage"), PartialBlob::TakenOver);
  first.clear();
  first.append("garbage");
  second.append(right.substr(2000));
  EXPECT_TRUE(second.commit());
  EXPECT_THROW(first.append("garbage"), PartialBlob::TakenOver);
  EXPECT_EQ(contents(blob(kWeights)), right);
  EXPECT_THAT(unfinished(), IsEmpty());
}

TEST_F(HubIntegrity, AProgramThatGoesOnAppendingToALeftoverIsNoticed) {
  leave(".incomplete", "");
  std::ofstream other(blob(kWeights).string() + ".incomplete", std::ios::app);
  other << files[kWeights].substr(0, 1000) << std::flush;
  alter = [&](const Request& request, Response&) {
    if (gets_weights(request)) other << files[kWeights] << std::flush;
  };
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
}

TEST_F(HubIntegrity, ADownloadGoesOnWhenAnotherMachineTakesItsFile) {
  for (const bool other_finishes : {true, false}) {
    std::filesystem::remove_all(cache());
    int gets = 0;
    std::optional<PartialBlob> other;
    alter = [&](const Request& request, Response& response) {
      if (!gets_weights(request)) return;
      if (++gets == 1) response.cut_after = 1000;
      if (gets != 2) return;
      other.emplace(blob(kWeights), weights(), PartialBlob::Start::kFromLeftover);
      if (!other_finishes) return;
      other->append(files[kWeights].substr(1000));
      other->commit();
    };
    EXPECT_THAT(log_of([&] { download(); }), HasSubstr("another program is downloading"));
    EXPECT_EQ(gets, other_finishes ? 2 : 3);
    EXPECT_EQ(contents(blob(kWeights)), files[kWeights]);
    EXPECT_THAT(unfinished(), IsEmpty());
  }
}

TEST_F(HubIntegrity, DownloadsAtOnceNeedNoLocks) {
  home.write("hub/.locks", "a file, so that no lock can be made");
  for (const bool hashes : {true, false}) {
    if (!hashes) use_etags_that_are_no_hashes();
    std::filesystem::remove_all(cache());
    std::vector<std::thread> machines(4);
    for (std::thread& machine : machines) {
      machine = std::thread(
          [&] { EXPECT_NO_THROW(EXPECT_EQ(contents(download() / kWeights), files.at(kWeights))); });
    }
    for (std::thread& machine : machines) machine.join();
    EXPECT_THAT(unfinished(), IsEmpty());
  }
}

}  // namespace
}  // namespace temper
