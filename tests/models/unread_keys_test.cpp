#include "models/language/config_reader.h"

#include "base/json.h"
#include "support/support.h"

namespace temper {
namespace {

DecoderConfig config_plus(const char* model, const char* keys) {
  Json json = read_json_object(fixture(model) / "model/config.json");
  json.update(Json::parse(keys));
  return parse_decoder_config(json, "config.json");
}

TEST(UnreadKeys, ThoseThatMayChangeTheMathematicsAreRefused) {
  for (const char* keys :
       {R"({"logit_scale": 0.25})", R"({"embedding_multiplier": 12})", R"({"scale_emb": 12})",
        R"({"num_local_experts": 8})", R"({"is_causal": false})", R"({"clip_qkv": 8})",
        R"({"use_qk_norm": true})", R"({"rotary_pct": 0.25})", R"({"use_parallel_residual": true})",
        R"({"auto_map": {"AutoModelForCausalLM": "modeling_mine.LlamaForCausalLM"}})"}) {
    EXPECT_THAT(error_of([&] { config_plus("tiny_llama", keys); }),
                AllOf(HasSubstr(Json::parse(keys).begin().key()), HasSubstr("remove the key")));
  }
}

TEST(UnreadKeys, ThoseOfPublishedModelsAreNot) {
  EXPECT_EQ(
      config_plus("tiny_llama",
                  R"({"unsloth_fixed": true, "use_mrope": false, "is_causal": true, "num_logits_to_keep": 1,
      "is_llama_config": true, "use_fused_rope": true, "logit_scale": 1.0, "sliding_window_size": 4096, "clip_qkv": null,
      "_sliding_window_pattern": 6, "auto_map": {"AutoModel": "embedding.Model"}})")
          .width,
      36);
  EXPECT_EQ(
      config_plus("families/phi4", R"({"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
      "interpolate_factor": 1, "full_attn_mod": 1})")
          .width,
      32);
}

TEST(UnreadKeys, AKeyThatAFamilyClaimsIsAcceptedAndTellsConfigurationsApart) {
  const auto read = [](int64_t experts) {
    const Json json{{"num_experts", experts}};
    const JsonFields fields(json, "config.json");
    DecoderConfig config;
    ConfigReader reader(fields, config);
    reader.claim("num_experts");
    reader.settle_claims(json);
    return config;
  };
  EXPECT_TRUE(compute_alike(read(8), read(8)));
  EXPECT_FALSE(compute_alike(read(8), read(4)));
}

}  // namespace
}  // namespace temper
