// Image models and single files.
#include "models/image/pipeline.h"

#include "hub/fake_hub.h"

namespace temper {
namespace {

using ::testing::UnorderedElementsAreArray;

constexpr const char* kFluxIndex = R"({"_class_name": "FluxPipeline", "image_encoder": [null, null],
    "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"], "vae": ["diffusers", "AutoencoderKL"],
    "text_encoder": ["transformers", "CLIPTextModel"], "tokenizer": ["transformers", "CLIPTokenizer"],
    "text_encoder_2": ["transformers", "T5EncoderModel"], "tokenizer_2": ["transformers", "T5TokenizerFast"],
    "transformer": ["diffusers", "FluxTransformer2DModel"]})";

// "acme/tiny" has the files of FLUX.1's repositories.
class PipelineHub : public HubTest {
 protected:
  PipelineHub() {
    files.clear();
    for (const auto* names : {&small, &weights, &unwanted}) {
      for (const std::string& name : *names)
        files[name] = name.ends_with("index.json")
                          ? fmt::format(R"({{"weight_map": {{"{}": "1.safetensors"}}}})", name)
                          : name;
    }
    files["model_index.json"] = kFluxIndex;
  }

  static Pipeline find(ModelFiles which = ModelFiles::kAll) { return find_pipeline("acme/tiny", which); }
  static std::string why_not(const std::string& model = "acme/tiny") {
    return error_of([&] { find_pipeline(model, ModelFiles::kAll); });
  }
  void change_index(const std::string& from, const std::string& to) {
    std::string index = kFluxIndex;
    files["model_index.json"] = index.replace(index.find(from), from.size(), to);
    commit[0] = commit[0] == 'a' ? '0' : static_cast<char>(commit[0] + 1);
  }

  std::vector<std::string> small{"model_index.json",
                                 "scheduler/scheduler_config.json",
                                 "vae/config.json",
                                 "text_encoder/config.json",
                                 "text_encoder_2/config.json",
                                 "transformer/config.json",
                                 "tokenizer/vocab.json",
                                 "tokenizer/merges.txt",
                                 "tokenizer/tokenizer_config.json",
                                 "tokenizer/special_tokens_map.json",
                                 "tokenizer_2/tokenizer.json",
                                 "tokenizer_2/tokenizer_config.json"};
  std::vector<std::string> weights{"vae/diffusion_pytorch_model.safetensors",
                                   "text_encoder/model.safetensors",
                                   "text_encoder_2/model.safetensors.index.json",
                                   "text_encoder_2/1.safetensors",
                                   "transformer/diffusion_pytorch_model.safetensors.index.json",
                                   "transformer/1.safetensors"};
  std::vector<std::string> unwanted{"flux1-dev.safetensors", "ae.safetensors", "tokenizer_2/spiece.model",
                                    "vae/diffusion_pytorch_model.bin", "loras/old/my%20style.safetensors"};
};

TEST_F(PipelineHub, OnlyThePartsFilesComeAndWeightsOnlyWhenWanted) {
  EXPECT_TRUE(has_pipeline_index("acme/tiny"));
  EXPECT_EQ(hub.take_requests().size(), 1U);
  find(ModelFiles::kTokenizer);
  EXPECT_THAT(downloads(), UnorderedElementsAreArray(small));
  const Pipeline pipeline = find();
  EXPECT_THAT(downloads(), UnorderedElementsAreArray(weights));
  EXPECT_EQ(pipeline.family, &flux_family());
  EXPECT_EQ(pipeline.name, "acme/tiny");
  EXPECT_EQ(pipeline.revision, commit);
  const std::string shard = "transformer/1.safetensors";
  EXPECT_EQ(contents(pipeline.folder / shard), shard);
  EXPECT_EQ(std::filesystem::read_symlink(pipeline.folder / shard), "../../../blobs/" + etag(shard));

  const Pipeline local = find_pipeline(pipeline.folder / "vae/..", ModelFiles::kAll);
  EXPECT_EQ(local.name, std::filesystem::canonical(pipeline.folder));
  EXPECT_EQ(local.revision, "");
  EXPECT_TRUE(has_pipeline_index(pipeline.folder));
  EXPECT_FALSE(has_pipeline_index(pipeline.folder / "vae"));
}

TEST_F(PipelineHub, TheCacheServesIfItIsComplete) {
  const Path folder = find().folder;
  answer_everything_with({503, {}, ""});
  EXPECT_THAT(log_of([&] { EXPECT_EQ(find().folder, folder); }), HasSubstr("using the cached copy"));
  hub.take_requests();
  EXPECT_TRUE(has_pipeline_index("acme/tiny"));
  EXPECT_EQ(find_pipeline("acme/tiny@" + commit, ModelFiles::kTokenizer).folder, folder);
  set("HF_HUB_OFFLINE", "1");
  EXPECT_TRUE(has_pipeline_index("acme/tiny"));
  EXPECT_EQ(find().folder, folder);
  for (const char* file : {"transformer/1.safetensors", "tokenizer/merges.txt", "vae/config.json"}) {
    std::filesystem::remove(folder / file);
    EXPECT_THAT(why_not(), HasSubstr(std::string("has no ") + file));
  }
  EXPECT_THAT(error_of([] { has_pipeline_index("acme/other"); }), HasSubstr("HF_HUB_OFFLINE is set"));
  EXPECT_TRUE(hub.take_requests().empty());
}

TEST_F(HubTest, ALanguageModelIsNoPipelineAndOnceCachedCostsNoQuestion) {
  EXPECT_FALSE(has_pipeline_index("acme/tiny"));
  alter = [](const Request& request, Response& response) {
    if (request.target.ends_with("model_index.json")) response = {403, {}, ""};
  };
  EXPECT_FALSE(has_pipeline_index("acme/tiny"));
  download();
  hub.take_requests();
  for (const char* model : {"acme/tiny", "acme/other:Q4_K_M", "no-id", "acme/x.gguf", ""})
    EXPECT_FALSE(has_pipeline_index(model)) << model;
  set("HF_HUB_OFFLINE", "1");
  EXPECT_FALSE(has_pipeline_index("acme/tiny"));
  EXPECT_TRUE(hub.take_requests().empty());
}

TEST_F(PipelineHub, AGatedModelSaysHowToGetIn) {
  alter = [](const Request& request, Response& response) {
    if (request.header("Authorization") != "Bearer secret")
      response = {401, {{"X-Error-Code", "GatedRepo"}}, ""};
  };
  EXPECT_THAT(why_not(), AllOf(HasSubstr("gated"), HasSubstr("HF_TOKEN")));
  EXPECT_EQ(error_of([] { has_pipeline_index("acme/tiny"); }), why_not());
  set("HF_TOKEN", "secret");
  EXPECT_EQ(find().revision, commit);
}

TEST_F(PipelineHub, WhatCannotBeUsedIsRefusedBeforeAnyWeightsCome) {
  EXPECT_THAT(refusal(), HasSubstr("this is an image model"));
  change_index("FluxPipeline", "FluxKontextPipeline");
  EXPECT_THAT(why_not(), HasSubstr("\"FluxKontextPipeline\" is not supported"));
  change_index("AutoencoderKL", "AutoencoderTiny");
  EXPECT_THAT(why_not(), AllOf(HasSubstr("\"vae\" should be AutoencoderKL"), HasSubstr("AutoencoderTiny")));
  change_index(R"(["transformers", "T5EncoderModel"])", "[null, null]");
  EXPECT_THAT(why_not(), HasSubstr("\"text_encoder_2\" should be"));
  change_index("", "");
  files.erase("tokenizer_2/tokenizer.json");
  EXPECT_THAT(why_not(), HasSubstr("neither tokenizer_2/tokenizer.json"));
  change_index("", "");
  files.erase("model_index.json");
  const Path single = home.write("flux1-dev.safetensors", "");
  for (const std::string& model : std::vector<std::string>{"acme/tiny", "acme/tiny/flux1-dev.safetensors",
                                                           "acme/tiny:Q4_K_M", single, home.path()})
    EXPECT_THAT(why_not(model), HasSubstr("single-file checkpoints do not load"));
  for (const std::string& name : downloads()) EXPECT_FALSE(name.ends_with(".safetensors")) << name;
}

TEST_F(PipelineHub, APartThatIsNotRunOrNotThereIsNamed) {
  change_index("[null, null]", R"(["transformers", "CLIPVisionModelWithProjection"])");
  const Path folder = find().folder;
  const std::string index = read_file(folder / "model_index.json", 4096);
  write_file(folder / "model_index.json",
             R"({"controlnet": ["diffusers", "FluxControlNetModel"],)" + index.substr(1));
  EXPECT_THAT(why_not(folder), HasSubstr("has a \"controlnet\""));
  std::filesystem::remove_all(folder / "vae");
  EXPECT_THAT(why_not(folder), HasSubstr("vae: no such folder"));
  EXPECT_THAT(error_of([&] { locate_model(folder, ModelFiles::kAll); }), HasSubstr("this is an image model"));
}

TEST_F(PipelineHub, ASingleFileComesByItsPath) {
  const std::string name = "acme/tiny/loras/old/my style.safetensors";
  const Path file = locate_file(name);
  EXPECT_THAT(downloads(), ElementsAre(unwanted.back()));
  EXPECT_EQ(contents(file), unwanted.back());
  EXPECT_EQ(locate_file(file), file);
  EXPECT_EQ(contents(locate_file("acme/tiny@v2/ae.safetensors")), "ae.safetensors");
  EXPECT_THAT(error_of([] { locate_file("acme/tiny/absent"); }), HasSubstr("acme/tiny has no such file"));
  hub.take_requests();
  for (const char* bad :
       {"acme/tiny", "acme/tiny/", "acme/tiny/../x", "acme/tiny//x", "/acme/tiny/x", "x", ""})
    EXPECT_THAT(error_of([&] { locate_file(bad); }), HasSubstr("no such file, and not one on")) << bad;
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(locate_file(name), file);
  EXPECT_TRUE(hub.take_requests().empty());
}

}  // namespace
}  // namespace temper
