// What `temper train` makes of the image flags, of job files that have them, and of ai-toolkit's.

#include "base/error.h"
#include "base/integers.h"
#include "cli/command_line.h"
#include "options/ai_toolkit/toolkit_job.h"
#include "support/support.h"

namespace temper {
namespace {

using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::StartsWith;

class TrainArguments : public ::testing::Test {
 protected:
  TrainOptions parse(const std::vector<std::string>& arguments) {
    TrainOptions options;
    OptionTable table(options);
    error_.clear();
    ::testing::internal::CaptureStderr();
    try {
      parse_arguments(table, arguments);
      options.complete(table);
      table.finish();
    } catch (const UsageError& error) {
      error_ = error.what();
    }
    said_ = ::testing::internal::GetCapturedStderr();
    return options;
  }

  static std::string job(const char* name) { return fixture("toolkit").append(name).string(); }

  // The FLUX job, with one piece of its text replaced.
  TrainOptions changed(const std::string& from, const std::string& to, std::vector<std::string> flags = {}) {
    std::string text = read_file(job("flux.yaml"), kMiB);
    flags.insert(flags.begin(),
                 folder_.write("job.yaml", text.replace(text.find(from), from.size(), to)).string());
    return parse(flags);
  }

  TemporaryFolder folder_;
  std::string said_;
  std::string error_;
};

TEST_F(TrainArguments, ImageFlagsInAnyOrder) {
  const ImageTrainOptions o = parse({"model",
                                     "photos",
                                     "--sample-size=640x480",
                                     "--sample-prompt=[trigger]",
                                     "--sample-prompt=b, c",
                                     "--walk-seed",
                                     "--sample-seed=7",
                                     "--sample-steps=3",
                                     "--sample-guidance=0",
                                     "--negative-prompt=no",
                                     "--trigger=sks",
                                     "--resolution=512, 768",
                                     "--default-caption=x",
                                     "--caption-ext=cap",
                                     "--caption-dropout=0.5",
                                     "--repeats=2",
                                     "--flip-y",
                                     "--timesteps=shift",
                                     "--helper-adapter=a/b",
                                     "--only-modules=q,k",
                                     "--skip-modules=v",
                                     "--ema=0.9",
                                     "--train-guidance=3.5",
                                     "--sample-every=10",
                                     "--skip-first-sample"})
                                  .image;
  ASSERT_EQ(error_, "");
  EXPECT_THAT(o.set.resolutions, ElementsAre(512, 768));
  EXPECT_EQ(std::tie(o.set.folder, o.set.default_caption, o.set.caption_extension),
            std::make_tuple("photos", "x", "cap"));
  EXPECT_EQ(std::tie(o.set.caption_dropout, o.set.repeats, o.set.flip_x, o.set.flip_y),
            std::make_tuple(0.5, 2, false, true));
  EXPECT_EQ(std::tie(o.timesteps, o.helper, o.ema_decay, o.guidance),
            std::make_tuple("shift", "a/b", 0.9, 3.5));
  EXPECT_EQ(std::tie(o.sample_every, o.skip_first_sample), std::make_tuple(10, true));
  EXPECT_THAT(o.only_modules, ElementsAre("k", "q"));
  EXPECT_THAT(o.skip_modules, ElementsAre("v"));
  ASSERT_EQ(o.samples.size(), 2);
  EXPECT_EQ(o.samples[0].prompt, "sks");
  const SampleOptions& last = o.samples[1];
  EXPECT_EQ(std::tie(last.prompt, last.negative_prompt, last.size, last.steps, last.guidance, last.seed),
            std::make_tuple("b, c", "no", Size{640, 480}, 3, 0.0, 8U));
}

TEST_F(TrainArguments, OptionsForAnotherKindOfModelAreRefused) {
  const auto refusal = [&](const std::string& flag, ModelKind kind) {
    TrainOptions options = parse({"model", "data", flag});
    return error_of([&] { settle_options(options, kind); });
  };
  EXPECT_EQ(refusal("--resolution=512", ModelKind::kText),
            "--resolution is for image models, and model is none");
  EXPECT_EQ(refusal("--thinking=off", ModelKind::kImage),
            "--thinking is for language models, and model is none");
  TrainOptions neutral = parse({"model", "data", "--rank=4", "--dropout=0", "--flip-x=false"});
  EXPECT_NO_THROW(settle_options(neutral, ModelKind::kImage));
}

TEST_F(TrainArguments, DefaultsFollowTheKindOfModelAndYieldToRivals) {
  const auto settled = [&](const std::string& flag, ModelKind kind) {
    TrainOptions o = parse({"model", "data", flag});
    settle_options(o, kind);
    return std::tuple(o.steps, o.epochs, o.learning_rate, o.schedule);
  };
  constexpr auto kNone = std::nullopt;
  EXPECT_EQ(settled("--seed=1", ModelKind::kText), std::make_tuple(kNone, 3, kNone, "cosine"));
  EXPECT_EQ(settled("--steps=5", ModelKind::kText), std::make_tuple(5, kNone, kNone, "cosine"));
  EXPECT_EQ(settled("--seed=1", ModelKind::kImage), std::make_tuple(2000, kNone, 1e-4, "constant"));
  EXPECT_EQ(settled("--epochs=2", ModelKind::kImage), std::make_tuple(kNone, 2, 1e-4, "constant"));
}

TEST_F(TrainArguments, BadImageFlagsAreNamed) {
  for (const std::string flag :
       {"--resolution=512x512", "--resolution=8", "--sample-size=64x", "--sample-size=64x64x64", "--ema=1",
        "--only-modules=a,,b", "--caption-dropout=nan", "--timesteps=cosine", "--sample-steps=4"}) {
    parse({"model", "photos", flag});
    EXPECT_THAT(error_, StartsWith(flag.substr(0, flag.find('='))));
  }
}

TEST_F(TrainArguments, OurJobFileHasListsOfPrompts) {
  const std::string file =
      folder_
          .write("job.yaml",
                 "model: a/b\ndata: photos\nresolution: [64, 32]\nflip_x: true\nhelper-adapter: c/d\n"
                 "sample-prompt:\n  - red, round\n  - '[trigger]'\nsample-size: 64\ntrigger: sks\n")
          .string();
  const ImageTrainOptions o = parse({file}).image;
  ASSERT_EQ(o.samples.size(), 2) << error_;
  EXPECT_EQ(std::tie(o.samples[0].prompt, o.samples[1].prompt, o.samples[1].size),
            std::make_tuple("red, round", "sks", Size{64, 64}));
  EXPECT_EQ(std::tie(o.set.folder, o.set.flip_x, o.helper),
            std::make_tuple(folder_.path() / "photos", true, "c/d"));
  EXPECT_THAT(o.set.resolutions, ElementsAre(64, 32));
  EXPECT_EQ(parse({file, "--sample-prompt=only"}).image.samples.size(), 1);
}

TEST_F(TrainArguments, AToolkitJobForFlux) {
  const TrainOptions o = parse({job("flux.yaml")});
  ASSERT_EQ(error_, "");
  EXPECT_EQ(std::tie(o.model, o.output, o.resume, o.quantize),
            std::make_tuple("black-forest-labs/FLUX.1-schnell", "runs/teapot_v2", true, "int8"));
  EXPECT_EQ(std::tie(o.steps, o.batch_size, o.rank, o.alpha, o.save_every),
            std::make_tuple(1200, 2, 8, std::nullopt, 200));
  EXPECT_EQ(std::tie(o.learning_rate, o.schedule, o.warmup, o.plan.eight_bit_moments),
            std::make_tuple(4e-4, "constant", 0, true));
  EXPECT_EQ(std::tie(o.optimizer.weight_decay, o.optimizer.epsilon, o.optimizer.max_grad_norm),
            std::make_tuple(0.01, 1e-6, 1.0));
  const ImageTrainOptions& image = o.image;
  EXPECT_EQ(std::tie(image.timesteps, image.ema_decay, image.sample_every, image.sample_from, image.helper),
            std::make_tuple("sigmoid", 0.99, 300, 600, "ostris/FLUX.1-schnell-training-adapter"));
  EXPECT_EQ(image.only_modules.size(), 2);
  ASSERT_EQ(image.sets.size(), 2);
  EXPECT_EQ(std::tie(image.sets[0].folder, image.sets[0].repeats, image.sets[0].flip_x),
            std::make_tuple("photos/teapot_v2", 1, false));
  const ImageSet& merged = image.sets[1];
  EXPECT_EQ(std::tie(merged.folder, merged.repeats, merged.flip_x, merged.caption_dropout),
            std::make_tuple("sketches", 3, true, 0.1));
  ASSERT_EQ(image.samples.size(), 3);
  const auto fields = [](const SampleOptions& s) {
    return std::tuple(s.prompt, s.size, s.seed, *s.guidance, *s.steps, s.lora_scale);
  };
  EXPECT_EQ(fields(image.samples[0]),
            std::make_tuple("t3apot on a table, in the sun", Size{1024, 768}, 42U, 1.0, 4, 1.0));
  EXPECT_EQ(fields(image.samples[1]), std::make_tuple("a cup", Size{512, 768}, 1U, 2.5, 6, 0.5));
  EXPECT_EQ(image.samples[2].seed, 44);
  EXPECT_THAT(said_,
              AllOf(HasSubstr("not honoured: save.dtype, save.max_step_saves_to_keep, save.push_to_hub, "
                              "train.gradient_checkpointing, train.dtype, device, meta\n"),
                    HasSubstr("flux.yaml:45: model.quantize: qfloat8 becomes int8"),
                    HasSubstr("flux.yaml:13: network.linear_alpha: alpha is the rank")));
}

TEST_F(TrainArguments, AToolkitJobForZImageAsJson) {
  const TrainOptions o = parse({job("zimage.json")});
  ASSERT_EQ(error_, "");
  EXPECT_EQ(std::tie(o.data, o.quantize, o.steps, o.batch_size, o.warmup),
            std::make_tuple("/foxes", "nf4", 900, 4, 50));
  const OptimizerOptions& adam = o.optimizer;
  EXPECT_EQ(std::tie(adam.weight_decay, adam.beta1, adam.beta2, adam.epsilon, adam.max_grad_norm),
            std::make_tuple(1e-4, 0.8, 0.99, 1e-6 / 4, 0.25));
  EXPECT_EQ(std::tie(o.image.timesteps, o.image.ema_decay, o.image.set.caption_dropout),
            std::make_tuple("weighted", 0.0, 0.0));
  EXPECT_THAT(o.image.sets, IsEmpty());
  EXPECT_THAT(o.image.skip_modules, ElementsAre("adaLN"));
  ASSERT_EQ(o.image.samples.size(), 2);
  const auto fields = [](const SampleOptions& s) {
    return std::tuple(s.prompt, s.negative_prompt, s.size, s.seed, *s.guidance);
  };
  EXPECT_EQ(fields(o.image.samples[0]), std::make_tuple("a fox 🦊", "blur", Size{512, 512}, 5U, 3.0));
  EXPECT_EQ(fields(o.image.samples[1]), std::make_tuple("a den", "snow", Size{640, 512}, 9U, 0.0));
}

TEST_F(TrainArguments, FlagsOverrideAToolkitJob) {
  TrainOptions o =
      changed("adamw8bit", "prodigy",
              {"--optimizer=adamw", "--quantize=nf4", "--epochs=2", "--lr=0.5", "-o", "mine", "--overwrite",
               "--resolution=64", "--flip-x=false", "--sample-size=32", "--sample-seed=3"});
  ASSERT_EQ(error_, "");
  EXPECT_EQ(
      std::tie(o.plan.eight_bit_moments, o.quantize, o.steps, o.epochs, o.learning_rate, o.output, o.resume),
      std::make_tuple(false, "nf4", std::nullopt, 2, 0.5, "mine", false));
  EXPECT_THAT(said_, Not(HasSubstr("qfloat8")));
  EXPECT_THAT(o.image.sets.at(1).resolutions, ElementsAre(64));
  EXPECT_FALSE(o.image.sets.at(1).flip_x);
  EXPECT_EQ(std::tie(o.image.samples.at(1).size, o.image.samples.at(1).seed),
            std::make_tuple(Size{32, 32}, 4U));

  o = parse({job("flux.yaml"), "others", "--sample-prompt=[trigger]!", "--trigger=sks", "--resume=false"});
  EXPECT_EQ(std::tie(o.data, o.image.set.folder, o.image.set.caption_dropout, o.resume),
            std::make_tuple("others", "others", 0.1, false));
  EXPECT_THAT(o.image.sets, IsEmpty());
  ASSERT_EQ(o.image.samples.size(), 1);
  EXPECT_EQ(std::tie(o.image.samples[0].prompt, o.image.samples[0].steps), std::make_tuple("sks!", 4));
}

TEST_F(TrainArguments, TheOlderAccumulationKeyCountsBatchesAsSteps) {
  const TrainOptions o = changed("accumulation_steps: 1", "accumulation_steps: 4");
  EXPECT_EQ(std::tie(o.batch_size, o.steps, o.save_every, o.image.sample_every),
            std::make_tuple(8, 300, 50, 75));
  EXPECT_THAT(said_, HasSubstr("divided by 4"));
}

TEST_F(TrainArguments, AJobMayHaveAnyLineEndingsAndAByteOrderMark) {
  for (const char* name : {"flux.yaml", "zimage.json"}) {
    for (const char* ending : {"\r", "\r\n"}) {
      std::string text = "\xEF\xBB\xBF";
      for (const char c : read_file(job(name), kMiB)) text += c == '\n' ? ending : std::string(1, c);
      EXPECT_EQ(parse({folder_.write(name, text).string()}).image.samples.at(0).prompt,
                parse({job(name)}).image.samples.at(0).prompt);
    }
  }
}

TEST_F(TrainArguments, AToolkitJobReadsTheEnvironment) {
  const ScopedEnvironment set("TEMPER_TEST_RUNS", "/big");
  EXPECT_EQ(changed("folder: runs", "folder: ${TEMPER_TEST_RUNS}/all").output, "/big/all/teapot_v2");
}

TEST_F(TrainArguments, WhatWouldChangeTheResultIsRefusedWithItsLine) {
  for (const auto& [from, to, message] : std::vector<std::array<std::string, 3>>{
           {"job: extension", "job: extract", ":2: job: 'extract' would change the result"},
           {"folder: runs", "folder: ${TEMPER_UNSET}",
            ":7: training_folder: the environment variable TEMPER_UNSET"},
           {"type: lora", "type: lokr", ":11: network.type: 'lokr' would change"},
           {"linear: 8", "linear: 8.5", ":12: network.linear: wanted a whole number"},
           {"shuffle_tokens: false", "shuffle_tokens: true",
            ":22: datasets.shuffle_tokens: 'true' would change"},
           {"num_repeats: 3", "mask_path: masks", ":27: datasets.mask_path: 'masks' would change"},
           {"batch_size", "batchsize", ":30: unknown key 'train.batchsize'; the nearest is 'batch_size'"},
           {"train_unet: true", "steps: 5", ":33: train.steps: this is given twice"},
           {"train_unet: true", "lr_scheduler: linear", ":33: train.lr_scheduler: 'linear' would change"},
           {"train_unet: true", "unload_text_encoder: true", ":33: train.unload_text_encoder: without"},
           {"train_unet: true", "bypass_guidance_embedding: true", ":33: train.bypass_guidance_embedding"},
           {"encoder: false", "encoder: true", ":34: train.train_text_encoder: 'true' would change"},
           {"adamw8bit", "prodigy", ":37: train.optimizer: 'prodigy' would change"},
           {"is_flux: true", "is_xl: true", ":42: model.name_or_path: only FLUX.1 and Z-Image"},
           {"is_flux: true", "arch: wan21", ":44: model.arch: 'wan21' would change"},
           {"--w 512", "--w wide", ":54: sample.prompts: wanted a whole number"},
           {"<<: *photos", "<<: &self {<<: *self}", "'<<' merges more than"}}) {
    changed(from, to);
    EXPECT_THAT(error_, AllOf(HasSubstr("job.yaml:"), HasSubstr(message)));
  }
}

#if __has_include(<rapidcheck.h>)
TEST(ToolkitJob, AnyDamageGivesOptionsOrOneLineThatNamesTheFile) {
  const std::string whole = read_file(fixture("toolkit/flux.yaml"), kMiB);
  const std::vector<std::string> pieces{"",      "[]",     "{}",   "~",       "-1", "1e99", "*photos",
                                        "[[a]]", "{a: b}", "'${'", "\"\\0\"", "--", "\n",   "? ["};
  EXPECT_TRUE(rc::check([&] {
    std::string text = whole;
    const size_t at = text.find(':', *rc::gen::resize(100, rc::gen::inRange<size_t>(0, text.rfind(':')))) + 1;
    text.replace(at, text.find('\n', at) - at, " " + *rc::gen::elementOf(pieces));
    try {
      TrainOptions options;
      read_toolkit_job(text, "job.yaml", {}, options);
      RC_ASSERT(*options.steps > 0 && *options.rank > 0 && !options.data.empty());
    } catch (const UsageError& error) {
      const std::string message = error.what();
      RC_ASSERT(message.starts_with("job.yaml:") && message.find('\n') == std::string::npos);
    }
  }));
}
#endif

}  // namespace
}  // namespace temper
