#include "models/language/files/meta_checkpoint.h"

#include "base/error.h"
#include "base/json.h"
#include "formats/checkpoint.h"
#include "models/language/files/model_source.h"
#include "support/support.h"
#include "text/chat/codec.h"

namespace temper {
namespace {

class MetaLayout : public ::testing::Test {
 protected:
  void copy(const char* generation) { std::filesystem::copy(fixture("meta_llama") / generation, path); }

  void patch(const char* changes) {
    Json params = read_json_object(path / kMetaParamsFile);
    params.merge_patch(Json::parse(changes));
    write_file(path / kMetaParamsFile, params.dump());
  }

  DecoderConfig config_of(const char* params) {
    return read_decoder_config(folder.write(kMetaParamsFile, params));
  }

  ModelSpec open() {
    const ModelSource source = find_model(path, "", ModelFiles::kAll);
    return open_model(source, source.config());
  }

  std::string text_of_chat(const char* messages) {
    const TextCodec codec(path);
    return codec.decode(codec.encode_chat_prompt(Json::parse(messages)));
  }

  TemporaryFolder folder;
  Path path = folder.path() / "model";
};

TEST_F(MetaLayout, TwoShardsGiveTheTensorsOfTheirTwin) {
  for (const char* generation : {"llama2", "llama3"}) {
    path = folder.path() / generation;
    copy(generation);
    EXPECT_TRUE(has_weights(path));
    const ModelSpec model = open();
    const TensorMap twin =
        read_safetensors(fixture("meta_llama") / fmt::format("{}.safetensors", generation));
    EXPECT_THAT(twin.at("lm_head.weight").shape, ElementsAre(model.config.vocabulary, model.config.width));
    EXPECT_EQ(twin.at("model.layers.0.mlp.up_proj.weight").shape[0], model.config.mlp_width);
    EXPECT_THAT(error_of([&] { model.weights->finish(); }), HasSubstr("no place for"));
    for (const auto& [name, tensor] : twin) {
      EXPECT_EQ(model.weights->type_of(name), tensor.type);
      EXPECT_TRUE(are_equal(model.weights->take(name, tensor.shape), tensor)) << generation << " " << name;
    }
    model.weights->finish();
  }
}

TEST_F(MetaLayout, InfersEachGenerationsSettings) {
  struct Case {
    const char* params;
    int64_t mlp_width, context;
    double rope_factor;
  };
  // Llama 1 7B and 65B, 2 13B and 70B, 3 8B, 3.1 8B, 3.2 1B and 3B, and one with its own settings.
  for (const Case& each : std::vector<Case>{
           {R"({"dim":4096,"n_heads":32,"n_layers":32,"multiple_of":256,"norm_eps":1e-6})", 11008, 2048, 0},
           {R"({"dim":8192,"n_heads":64,"n_layers":80,"multiple_of":256,"norm_eps":1e-5})", 22016, 2048, 0},
           {R"({"dim":5120,"n_heads":40,"n_layers":40,"multiple_of":256,"norm_eps":1e-5})", 13824, 4096, 0},
           {R"({"dim":8192,"n_heads":64,"n_kv_heads":8,"n_layers":80,"multiple_of":4096,
                "ffn_dim_multiplier":1.3})",
            28672, 4096, 0},
           {R"({"dim":4096,"n_heads":32,"n_layers":32,"multiple_of":1024,"ffn_dim_multiplier":1.3,
                "rope_theta":500000.0})",
            14336, 8192, 0},
           {R"({"dim":4096,"n_heads":32,"n_layers":32,"multiple_of":1024,"ffn_dim_multiplier":1.3,
                "rope_theta":500000.0,"use_scaled_rope":true})",
            14336, 131072, 8},
           {R"({"dim":2048,"n_heads":32,"n_layers":16,"ffn_dim_multiplier":1.5,"use_scaled_rope":true})",
            8192, 131072, 32},
           {R"({"dim":3072,"n_heads":24,"n_layers":28,"use_scaled_rope":true})", 8192, 131072, 32},
           {R"({"dim":3072,"n_heads":24,"n_layers":28,"use_scaled_rope":true,"rope_scaling_factor":8,
                "max_seq_len":999})",
            8192, 999, 8}}) {
    SCOPED_TRACE(each.params);
    const DecoderConfig config = config_of(each.params);
    EXPECT_EQ(config.mlp_width, each.mlp_width);
    EXPECT_EQ(config.context, each.context);
    EXPECT_EQ(stated_context(config_file(folder.path())), each.context);
    EXPECT_EQ(config.rope.llama3.value_or(Llama3Scaling()).factor, each.rope_factor);
  }
}

TEST_F(MetaLayout, RefusesOtherModelsByTheirKeys) {
  EXPECT_THAT(error_of([&] { config_of(R"({"dim":8,"moe_args":{}})"); }),
              AllOf(HasSubstr("params.json"), HasSubstr("moe_args")));
  EXPECT_THAT(error_of([&] { config_of(R"({"dim":8,"n_heads":3,"n_layers":1})"); }), HasSubstr("n_heads"));
}

TEST_F(MetaLayout, ExplainsShardsThatDoNotFit) {
  copy("llama3");
  patch(R"({"multiple_of":64})");
  EXPECT_THAT(error_of([&] { open().weights->take("model.layers.0.mlp.up_proj.weight", {64, 16}); }),
              AllOf(HasSubstr("consolidated.00.pth"), HasSubstr("feed_forward.w3"), HasSubstr("[64, 16]")));
  std::filesystem::rename(path / "consolidated.01.pth", path / "consolidated.02.pth");
  EXPECT_THAT(error_of([&] { open(); }), HasSubstr("consolidated.01.pth: this shard is missing"));
  std::filesystem::remove(path / "consolidated.02.pth");
  EXPECT_THAT(error_of([&] { open(); }), HasSubstr("call for 2 shards, found 1"));
  std::filesystem::remove(path / "consolidated.00.pth");
  EXPECT_THAT(error_of([&] { open(); }), HasSubstr("no weights"));
}

TEST_F(MetaLayout, EachGenerationHasItsOwnStopTokens) {
  const TextCodec llama2(fixture("meta_llama/llama2"));
  EXPECT_THAT(llama2.encode_document("").ids, ElementsAre(1, 2));
  EXPECT_TRUE(llama2.is_stop(2));
  const TextCodec llama3(fixture("meta_llama/llama3"));
  EXPECT_THAT(llama3.encode_document("").ids, ElementsAre(384, 385));
  for (int32_t offset = 0; offset < 256; ++offset)
    EXPECT_EQ(llama3.is_stop(384 + offset), offset == 1 || offset == 8 || offset == 9) << offset;
}

TEST_F(MetaLayout, ChatsTakeMetasFormatUnlessTheFolderHasATemplate) {
  const char* chat = R"([{"role":"system","content":"S"},{"role":"user","content":"U "}])";
  copy("llama2");
  EXPECT_EQ(text_of_chat(chat), "<s> [INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]");
  EXPECT_THAT(
      error_of([&] { text_of_chat(R"([{"role":"user","content":"a"},{"role":"user","content":"b"}])"); }),
      HasSubstr("take turns"));
  write_file(path / "chat_template.jinja",
             "{{ bos_token }}{% for m in messages %}{{ m.content }}:{% endfor %}");
  EXPECT_EQ(text_of_chat(chat), "<s> S:U :");

  path = fixture("meta_llama/llama3");
  EXPECT_EQ(
      text_of_chat(chat),
      "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|><|start_header_id|>user"
      "<|end_header_id|>\n\nU<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n");
}

TEST_F(MetaLayout, TheTokenizerMayLieOneFolderUpIfItFits) {
  copy("llama2");
  std::filesystem::rename(path / "tokenizer.model", folder.path() / "tokenizer.model");
  EXPECT_EQ(TextCodec(path).tokenizer().size(), 360);
  patch(R"({"vocab_size":640})");
  EXPECT_THAT(error_of([&] { TextCodec{path}; }),
              AllOf(HasSubstr("vocab_size"), HasSubstr("has 360 tokens")));
}

TEST_F(MetaLayout, BesideAConfigJsonATokenizerModelFollowsHuggingFacesFiles) {
  copy("llama2");
  write_file(path / "config.json", "{}");
  write_file(path / "added_tokens.json", R"({"<|end|>":361,"<|start|>":360})");
  write_file(path / "tokenizer_config.json", R"({"add_bos_token":false,"eos_token":"<|end|>"})");
  const TextCodec codec(path);
  EXPECT_FALSE(codec.has_chat_template());
  EXPECT_THAT(codec.encode_document("<|start|>").ids, ElementsAre(360, 361));
}

}  // namespace
}  // namespace temper
