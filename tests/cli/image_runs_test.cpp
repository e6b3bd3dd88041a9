#include "cli/program.h"
#include "formats/image/image.h"
#include "formats/safetensors.h"

namespace temper {
namespace {

// The folder also holds tests/fixtures/image_run, whose `stopped` is a run of format 1.
class ImageRuns : public Cli {
 protected:
  ImageRuns() {
    fs::copy(fixture("image_run"), folder.path(), fs::copy_options::recursive);
    EXPECT_EQ(shell("gzip -d pipeline/transformer/*.gz").status, 0);
  }

  const std::string options =
      " photos --threads 1 --resolution 32 --trigger sks --rank 2 --lr 1e-2 --ema 0.8 ";
};

TEST_F(ImageRuns, AStoppedRunOfFormat1MakesItsImage) {
  const Outcome outcome =
      temper("image stopped -p '[trigger] on the left' --size 32 --steps 2 --seed 1 --threads 1 -o new.png");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const auto made = read_image(folder.path() / "new.png").rgb;
  const auto stored = read_image(folder.path() / "stopped.png").rgb;
  EXPECT_TRUE(std::ranges::equal(made, stored, [](int a, int b) { return std::abs(a - b) <= 1; }));
}

// Its caption "two desks" had no trigger, and so has none.
TEST_F(ImageRuns, AStoppedRunOfFormat1ResumesToTheUnbrokenRunsAverage) {
  const std::string command = "train pipeline" + options + "--steps 12 -o stopped --resume";
  const Outcome outcome = temper(command);
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("Resuming after step 6 of 12"), HasSubstr("keeps the captions")));
  const TensorMap resumed = read_safetensors(folder.path() / "stopped/adapter_model.safetensors");
  const TensorMap unbroken = read_safetensors(folder.path() / "unbroken.safetensors");
  ASSERT_EQ(resumed.size(), unbroken.size());
  for (const auto& [key, tensor] : unbroken)
    EXPECT_THAT(resumed.at(key).to_floats(),
                ::testing::Pointwise(::testing::FloatNear(1e-4), tensor.to_floats()))
        << key;
  EXPECT_THAT(temper(command).err, HasSubstr("finished already"));
}

TEST_F(ImageRuns, ARunSaysThatItIsUnfinishedAndRefusesAReplacedBase) {
  const std::string rest = " -p x --size 32 --steps 1 --threads 1 -o new.png --overwrite";
  EXPECT_THAT(temper("image stopped/last" + rest).err, HasSubstr("stopped is unfinished"));
  const std::string file = "pipeline/transformer/diffusion_pytorch_model.safetensors";
  std::string weights = read(file);
  weights[weights.size() - 4] ^= 1;
  folder.write(file, weights);
  expect_failure("image stopped" + rest, "stopped was trained on other weights");
  const Outcome named = temper("image pipeline --adapter stopped/last:0.5" + rest);
  EXPECT_EQ(named.status, 0);
  EXPECT_THAT(named.err, HasSubstr("warning: stopped was trained on other weights"));
}

TEST_F(ImageRuns, ADistilledModelNeedsAHelperOrNone) {
  fs::rename(folder.path() / "pipeline", folder.path() / "My-Turbo");
  expect_failure("train My-Turbo" + options + "--steps 1 -o run", "--helper-adapter none");
  EXPECT_EQ(temper("train My-Turbo" + options + "--steps 1 -o run --helper-adapter none").status, 0);
}

TEST_F(ImageRuns, AHeldOutFolderAmongTheImagesIsNotTrainedOn) {
  ASSERT_EQ(shell("mkdir photos/apart && mv photos/1.* photos/apart").status, 0);
  ASSERT_EQ(temper("train pipeline" + options + "--steps 1 -o run --valid ./photos/apart/").status, 0);
  const Json data = Json::parse(read("run/run.json"))["data"];
  EXPECT_EQ(data["rows_trained"], 1);
  EXPECT_EQ(data["rows_held_out"], 1);
}

}  // namespace
}  // namespace temper
