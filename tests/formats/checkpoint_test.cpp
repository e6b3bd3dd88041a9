#include "formats/checkpoint.h"

#include "base/error.h"
#include "base/integers.h"
#include "support/support.h"

namespace temper {
namespace {

constexpr const char* kFirst = "model-00001-of-00002.safetensors";   // layers 0 and 1
constexpr const char* kSecond = "model-00002-of-00002.safetensors";  // layer 2

class Checkpoint : public ::testing::Test {
 protected:
  Checkpoint() { std::filesystem::copy(fixture("safetensors/sharded"), folder.path()); }

  // An index that places layer i in shards[i].
  void write_index(const std::vector<std::string>& shards) {
    std::string entries;
    for (size_t i = 0; i < shards.size(); ++i)
      entries += fmt::format(R"({}"layers.{}.weight":"{}")", i == 0 ? "" : ",", i, shards[i]);
    folder.write(kWeightsIndexFile, R"({"weight_map":{)" + entries + "}}");
  }

  std::string refusal() {
    return error_of([&] { read_checkpoint(folder.path()); });
  }

  TemporaryFolder folder;
};

TEST_F(Checkpoint, JoinsTheShardsThatPythonWrote) {
  const TensorMap tensors = read_checkpoint(folder.path());
  ASSERT_EQ(tensors.size(), 3);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(tensors.at(fmt::format("layers.{}.weight", i)).to_floats()[1], 1 + i);
  EXPECT_THAT(shards_of(folder.path() / kWeightsIndexFile), ElementsAre(kFirst, kSecond));
}

TEST_F(Checkpoint, PrefersASingleFileAsTransformersDoes) {
  write_safetensors(folder.path() / kWeightsFile, {{"only", HostTensor::from_floats({1.0F}, {1})}});
  EXPECT_THAT(read_checkpoint(folder.path()), ElementsAre(::testing::Key("only")));
}

TEST_F(Checkpoint, ReadsAnIndexSavedOnWindows) {
  folder.write(kWeightsIndexFile,
               "\xEF\xBB\xBF" + read_file(folder.path() / kWeightsIndexFile, kMiB) + "\r\n");
  EXPECT_EQ(read_checkpoint(folder.path()).size(), 3);
}

TEST_F(Checkpoint, NamesAMissingOrTruncatedShard) {
  std::filesystem::resize_file(folder.path() / kSecond, 20);
  EXPECT_THAT(refusal(), AllOf(HasSubstr(kSecond), HasSubstr("truncated")));
  std::filesystem::remove(folder.path() / kSecond);
  EXPECT_THAT(refusal(), AllOf(HasSubstr(kSecond), HasSubstr("missing")));
}

TEST_F(Checkpoint, RefusesAnIndexThatDisagreesWithItsShards) {
  write_index({kFirst, kSecond, kSecond});
  EXPECT_THAT(refusal(), AllOf(HasSubstr(kFirst), HasSubstr("\"layers.1.weight\""), HasSubstr(kSecond)));
  write_index({kFirst});
  EXPECT_THAT(refusal(), AllOf(HasSubstr("\"layers.1.weight\""), HasSubstr("does not list")));
  write_index({kFirst, kFirst, kSecond, kSecond});
  EXPECT_THAT(refusal(), AllOf(HasSubstr(kSecond), HasSubstr("lacks tensor \"layers.3.weight\"")));
}

TEST_F(Checkpoint, RefusesATensorThatIsInTwoShards) {
  TensorMap tensors = read_safetensors(folder.path() / kSecond);
  tensors["layers.0.weight"] = tensors.at("layers.2.weight");
  write_safetensors(folder.path() / kSecond, tensors);
  EXPECT_THAT(refusal(), AllOf(HasSubstr(kSecond), HasSubstr("holds tensor \"layers.0.weight\"")));
}

TEST_F(Checkpoint, RefusesAShardOutsideTheFolder) {
  const std::string absolute = folder.path() / kSecond;
  for (const char* name : {"../x.safetensors", absolute.c_str(), "..", "", "a\\u0000b", "a\\nb"}) {
    write_index({kFirst, kFirst, name});
    EXPECT_THAT(refusal(), AllOf(HasSubstr(kWeightsIndexFile), HasSubstr("in the same folder"))) << name;
  }
}

TEST_F(Checkpoint, RefusesAMalformedIndex) {
  for (const char* text : {"", "[]", "{}", R"({"weight_map":{}})", R"({"weight_map":{"a":1}})"}) {
    folder.write(kWeightsIndexFile, text);
    EXPECT_THAT(refusal(), HasSubstr(kWeightsIndexFile)) << text;
  }
}

TEST_F(Checkpoint, ExplainsAFolderWithoutSafetensors) {
  std::filesystem::remove(folder.path() / kWeightsIndexFile);
  EXPECT_THAT(refusal(), AllOf(HasSubstr(folder.path()), HasSubstr("expected model.safetensors or")));
  folder.write("pytorch_model.bin", "PK");
  EXPECT_THAT(refusal(), AllOf(HasSubstr("pytorch_model.bin"), HasSubstr("truncated")));
  EXPECT_THAT(error_of([&] { read_checkpoint(folder.path() / "absent"); }), HasSubstr("no such folder"));
}

#if __has_include(<rapidcheck.h>)
TEST_F(Checkpoint, AcceptsOnlyAnIndexThatIsTrue) {
  EXPECT_TRUE(rc::check([&] {
    const auto shard = rc::gen::element<std::string>(kFirst, kSecond);
    const std::vector<std::string> shards{*shard, *shard, kSecond};
    write_index(shards);
    bool accepted = true;
    try {
      read_checkpoint(folder.path());
    } catch (const Error&) {
      accepted = false;
    }
    RC_ASSERT(accepted == (shards[0] == kFirst && shards[1] == kFirst));
  }));
}
#endif

}  // namespace
}  // namespace temper
