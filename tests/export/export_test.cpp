// tests/verify/test_export.py gives the same exports to Transformers, llama.cpp and Ollama.

#include "export/exports.h"

#include "checkpoints/adapter.h"
#include "formats/gguf/gguf.h"
#include "jobs/export/export_job.h"
#include "jobs/export/usage.h"
#include "jobs/tune.h"
#include "models/language/files/model_source.h"
#include "run/run_folder.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {
namespace {

using ::testing::Contains;
using ::testing::FloatNear;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::Pointwise;

const std::string kTuned = "export model --adapter adapter ";

TEST_F(Exports, EachFormatGivesPeftsLoss) {
  const double wanted = read_safetensors(at("expected.safetensors")).at("loss").to_floats()[0];
  for (const std::string format : {"merged", "gguf", "gguf-lora"}) {
    const Json done =
        result(kTuned + "--valid rows.jsonl --type f32 --format " + format + " -o out/" + format);
    EXPECT_NEAR(done.at("adapter_loss"), wanted, 2e-5) << format;
    EXPECT_NEAR(done.at("export_loss"), wanted, 2e-5) << format;
    EXPECT_GT(std::abs(done.at("base_loss").get<double>() - wanted), 5e-4);
    EXPECT_EQ(done.at("adapted_tensors"), 14);
    EXPECT_THAT(warnings(), IsEmpty()) << format;
  }
  EXPECT_NEAR(loss_of("out/merged"), wanted, 1e-4);
  EXPECT_NEAR(loss_of("out/gguf"), wanted, 1e-4);
}

TEST_F(Exports, EachTensorIsTheBasePlusTheScaledProduct) {
  result(kTuned + "--format merged --type f32 -o out");
  const Adapter adapter = read_adapter(at("adapter"));
  const TensorMap merged = read_checkpoint(at("out"));
  const TensorMap base = read_checkpoint(at("model"));
  ASSERT_EQ(merged.size(), base.size());
  int adapted = 0;
  for (const auto& [name, tensor] : base) {
    std::vector<float> wanted = tensor.to_floats();
    const std::string module = name.substr(0, name.rfind('.'));
    if (adapter.tensors.contains(adapter_key(module, 'A'))) {
      const std::vector<float> a = adapter.tensors.at(adapter_key(module, 'A')).to_floats();
      const std::vector<float> b = adapter.tensors.at(adapter_key(module, 'B')).to_floats();
      const int64_t in = tensor.shape[1];
      for (int64_t i = 0; i < tensor.count(); ++i) {
        for (int64_t r = 0; r < adapter.rank; ++r)
          wanted[i] += adapter.alpha / adapter.rank * b[i / in * adapter.rank + r] * a[r * in + i % in];
      }
      ++adapted;
    }
    EXPECT_THAT(merged.at(name).to_floats(), Pointwise(FloatNear(1e-6), wanted)) << name;
  }
  EXPECT_EQ(adapted, 14);
}

TEST_F(Exports, AMergeThatMissesTensorsFails) {
  for (const char* format : {"merged", "gguf", "gguf-lora"}) {
    patch("adapter/adapter_config.json", {{"target_modules", {"q_proj"}}});
    expect_failure(kTuned + "-o out --format " + format, "has no place for the tensor");
  }
  write_safetensors(at("adapter") / kAdapterWeightsFile, {});
  expect_failure(kTuned + "-o out --format merged", "q_proj.lora_A.weight is missing");
  patch("adapter/adapter_config.json", {{"target_modules", nullptr}});
  expect_failure(kTuned + "-o out --format merged", "has no tensors for LoRA");
  expect_failure("export model -o out --format gguf-lora", "has no adapter");
  EXPECT_FALSE(fs::exists(at("out")));
}

TEST_F(Exports, ALearntFactSurvivesTheDefaultExports) {
  folder.write("fact.jsonl", R"({"prompt": "The code is", "completion": "Seven birds."})");
  result("train model fact.jsonl -o run --steps 60 --lr 0.02");
  for (const std::string format : {"merged", "gguf"}) {
    const Json done = result("export run --valid fact.jsonl -o " + format + " --format " + format);
    EXPECT_GT(done.at("gain_kept"), 0.99);
    EXPECT_EQ(done.at("degraded"), false);
    EXPECT_EQ(result("generate " + format + " -p 'The code is' --temperature 0").at("text"), "Seven birds.");
  }
}

// The adapter's change is far below NF4's steps, so that rounding gives back the base.
TEST_F(Exports, AGainThatIsRoundedAwayIsFlagged) {
  result("train model rows.jsonl -o run --steps 2 --lr 1e-4 --valid rows.jsonl --quantize nf4");
  const Json done = result("export run -o out --format merged --type nf4 --quantize nf4");
  EXPECT_LT(done.at("gain_kept"), 0.5);
  EXPECT_EQ(done.at("degraded"), true);
  EXPECT_THAT(messages, AllOf(HasSubstr("warning: the export has lost"), HasSubstr("leave --type out")));
  EXPECT_EQ(result("export run -o exact --format merged --type f16").at("degraded"), false);
}

TEST(ExportCheck, ComplainsOnlyOfWhatMatters) {
  const auto complaint = [](double base, std::optional<double> with_adapter, double exported) {
    return ExportCheck{1, 1, base, with_adapter, exported}.complaint();
  };
  EXPECT_EQ(complaint(3, 1, 1.04), "");
  EXPECT_THAT(complaint(1.8, 0.191, 0.3), HasSubstr("0.3000 in place of 0.1910"));
  EXPECT_EQ(complaint(1.8, 0.01, 0.014), "");
  EXPECT_THAT(complaint(3, 1, 2), HasSubstr("lost 50%"));
  EXPECT_THAT(complaint(3, 1, 4), HasSubstr("lost all"));
  EXPECT_EQ(complaint(3, 2.9999, 3.0001), "");
  EXPECT_THAT(complaint(3, 1, NAN), HasSubstr("loss of nan"));
  EXPECT_EQ(complaint(3, {}, 3.1), "");
  EXPECT_THAT(complaint(3, {}, 4), HasSubstr("4.0000 in place of 3.0000"));

  ExportCheck check{.tokens = 200, .base = 3, .with_adapter = 1, .exported = 1, .other_tokens = 6};
  EXPECT_EQ(check.complaint(), "");
  check.other_tokens = 15;
  EXPECT_THAT(check.complaint(), HasSubstr("at 15 of 200 places"));
  check.in_bf16 = true;
  EXPECT_EQ(check.complaint(), "");
}

TEST_F(Exports, TheRunsOwnHeldOutRowsAreFoundAgain) {
  shell(
      "sed s/text/words/ rows.jsonl >words.jsonl && echo broken >>words.jsonl && head -5 words.jsonl "
      ">few.jsonl");
  for (const char* valid : {"0.7 --seed 5", "few.jsonl"}) {
    const Json run =
        result(fmt::format("train model words.jsonl -o run --overwrite --steps 2 --columns text=words "
                           "--skip-bad-rows --valid {}",
                           valid));
    const Outcome outcome =
        shell("mkdir -p else && cd else && \"$T\" export ../run -o out --format merged --overwrite --json");
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_NEAR(outcome.json().at("base_loss"), run.at("valid_loss_before"), 1e-5) << outcome.err;
    EXPECT_NEAR(outcome.json().at("adapter_loss"), run.at("valid_loss_after"), 1e-5);
  }
  const Outcome plain = temper("export run/best -o best.gguf --format gguf");
  EXPECT_THAT(plain.out, AllOf(HasSubstr("in 5 rows"), HasSubstr("base + adapter"), HasSubstr("  export  ")));
}

TEST_F(Exports, SaysWhenThereAreNoRowsToMeasureOn) {
  const auto expect_unmeasured = [&](const std::string& model, const char* reason) {
    EXPECT_EQ(result("export " + model + " -o out --format merged --overwrite").at("export_loss"), Json());
    EXPECT_THAT(messages, AllOf(HasSubstr("warning: the export's loss is not measured"), HasSubstr(reason)));
  };
  expect_unmeasured("model", "is not a run");
  train("--valid 0.3");
  shell("sed -i.old 's/\"}/!\"}/' rows.jsonl");
  expect_unmeasured("run", "have changed");
  fs::remove(at("rows.jsonl"));
  expect_unmeasured("run", "rows.jsonl");
}

TEST_F(Exports, AQloraRunCanBeMergedIntoTheWeightsThatItSaw) {
  for (const std::string type : {"nf4", "int8"}) {
    const double trained = train("--valid rows.jsonl --quantize " + type).at("valid_loss_after");
    const std::string command = "export run -o out --overwrite --format merged --type f32";
    const Json done = result(command + " --quantize " + type);
    EXPECT_NEAR(done.at("export_loss"), trained, 2e-5);
    EXPECT_EQ(done.at("base_quantize"), type);
    EXPECT_THAT(messages,
                AllOf(HasSubstr("into the decoded " + type + " weights"), Not(HasSubstr("are taken"))));
    EXPECT_EQ(result(command + " --no-check").at("base_quantize"), type);
    EXPECT_THAT(messages, HasSubstr("Without a measurement"));
    EXPECT_GT(std::abs(result(command + " --quantize none").at("export_loss").get<double>() - trained), 2e-4);
    EXPECT_THAT(messages, AllOf(HasSubstr("as they are stored"), Not(HasSubstr("other weights"))));
  }
  reshape(Json::object());
  expect_failure("export run -o out.gguf --format gguf", "run was trained on other weights");
}

TEST_F(Exports, TheTieFlagAgreesWithTheTensors) {
  reshape({{"tie_word_embeddings", true}});
  const auto expect_tied = [&](bool tied) {
    for (const std::string format : {"merged", "gguf"}) {
      const Json done =
          result("export run --valid rows.jsonl --overwrite --type f32 -o " + format + " --format " + format);
      EXPECT_NEAR(done.at("export_loss"), done.at("adapter_loss"), 1e-4);
      EXPECT_THAT(warnings(), IsEmpty());
    }
    EXPECT_EQ(json_in("merged/config.json").at("tie_word_embeddings"), tied);
    EXPECT_EQ(read_checkpoint(at("merged")).contains("lm_head.weight"), !tied);
    EXPECT_EQ(read_gguf(at("gguf")).tensors.contains("output.weight"), !tied);
  };
  train("--train-embeddings");
  expect_tied(true);
  expect_failure("export run -o lora --format gguf-lora", "which a GGUF adapter cannot do");

  // As PEFT trains them by default: two matrices, or only one of them.
  Adapter adapter = read_adapter(at("run"));
  adapter.ties_whole_modules = false;
  HostTensor& head = adapter.tensors.at(whole_module_key(kHeadModule));
  std::vector<float> values = head.to_floats();
  for (float& value : values) value *= 1.5F;
  head = HostTensor::from_floats(values, head.shape);
  write_adapter(at("run"), adapter);
  expect_tied(false);
  adapter.whole_modules.erase(kHeadModule);
  adapter.tensors.erase(whole_module_key(kHeadModule));
  write_adapter(at("run"), adapter);
  expect_tied(false);
}

TEST_F(Exports, RsLorasScaleGoesIntoAlpha) {
  patch("adapter/adapter_config.json", {{"use_rslora", true}});
  const Json done = result(kTuned + "--format gguf-lora -o lora.gguf --valid rows.jsonl");
  EXPECT_NEAR(done.at("export_loss"), done.at("adapter_loss"), 1e-5);
  const Adapter adapter = read_adapter(at("adapter"));
  EXPECT_FLOAT_EQ(read_gguf_metadata(at("lora.gguf")).at<float>("adapter.lora.alpha"),
                  adapter.alpha * std::sqrt(adapter.rank));
}

TEST_F(Exports, RopeScalingSurvivesBothWays) {
  for (const int factor : {8, 32}) {
    patch("model/config.json", {{"rope_parameters", {{"factor", factor}}}});
    result("export model -o out.gguf --format gguf --overwrite");
    const std::vector<float> divisors = read_gguf(at("out.gguf")).tensors.at("rope_freqs.weight").to_floats();
    EXPECT_FLOAT_EQ(divisors.back(), factor);
    result("export out.gguf -o back --format merged --overwrite");
    const auto frequencies = [&](const char* model) {
      return rope_frequencies(find_model(at(model), "", ModelFiles::kAll).config().rope, 12);
    };
    EXPECT_THAT(frequencies("out.gguf"), Pointwise(FloatNear(1e-7), frequencies("model")));
    EXPECT_THAT(frequencies("back"), Pointwise(FloatNear(1e-7), frequencies("model")));
  }
}

TEST_F(Exports, TheGgufStatesTheHeadSize) {
  result("export model -o out.gguf --format gguf");  // 4 heads of 12 at a width of 36
  const GgufMetadata metadata = read_gguf_metadata(at("out.gguf"));
  for (const char* key :
       {"llama.attention.key_length", "llama.attention.value_length", "llama.rope.dimension_count"})
    EXPECT_EQ(metadata.whole_number(key), 12) << key;
}

TEST_F(Exports, NormsAndBiasesAreF32) {
  reshape({{"hidden_size", 256}, {"head_dim", 16}, {"num_hidden_layers", 1}, {"attention_bias", true}});
  for (const auto& [type, of_queries] : {std::pair{"f16", DType::kF16},
                                         {"bf16", DType::kBF16},
                                         {"q8_0", DType::kQ80},
                                         {"q4_0", DType::kQ40},
                                         {"q4_k_m", DType::kQ4K}}) {
    result(fmt::format("export model -o out.gguf --format gguf --overwrite --type {}", type));
    const TensorMap tensors = read_gguf(at("out.gguf")).tensors;
    for (const auto& [name, tensor] : tensors)
      EXPECT_EQ(tensor.type == DType::kF32, tensor.shape.size() == 1) << name;
    EXPECT_TRUE(tensors.contains("blk.0.attn_q.bias"));
    EXPECT_EQ(tensors.at("blk.0.attn_q.weight").type, of_queries);
  }
  EXPECT_THAT(messages, HasSubstr("not whole blocks"));  // the MLP's 52
  // Blocks that need no change are kept.
  result("export out.gguf -o again.gguf --format gguf --type q4_k_m");
  const TensorMap again = read_gguf(at("again.gguf")).tensors;
  for (const auto& [name, tensor] : read_gguf(at("out.gguf")).tensors)
    EXPECT_TRUE(are_equal(tensor, again.at(name))) << name;
}

TEST_F(Exports, EveryKindOfBaseExportsInOneCommand) {
  reshape({{"hidden_size", 32}, {"head_dim", 8}, {"intermediate_size", 64}});
  result("export model -o nf4 --format merged --type nf4");
  result("export model -o q4.gguf --format gguf --type q4_0");
  for (const std::string& base :
       {std::string("nf4"), std::string("q4.gguf"), fixture("meta_llama/llama2").string(),
        fixture("meta_llama/llama3").string()}) {
    const double trained = train("--valid rows.jsonl", base).at("valid_loss_after");
    for (const std::string format : {"merged", "gguf", "gguf-lora"}) {
      const Json done = result("export run --overwrite --type f32 -o out/" + format + " --format " + format);
      EXPECT_NEAR(done.at("export_loss"), trained, 2e-4) << base << " " << format;
      // The Llama 2 fixture has a user-defined piece, which neither format can say.
      for (const std::string& warning : warnings())
        EXPECT_TRUE(base.ends_with("llama2") && warning.ends_with("\"a<tag>a\"")) << base << ": " << warning;
    }
  }
}

TEST_F(Exports, WhatGgufCannotHoldIsSaidBeforeTraining) {
  patch("model/config.json", {{"hidden_act", "gelu"}});
  const std::string reason = "llama.cpp cannot run a llama model with this activation";
  EXPECT_THAT(temper("train model rows.jsonl --dry-run").err, HasSubstr(reason));
  expect_failure("export model -o out.gguf --format gguf", reason);
}

TEST_F(Exports, TheExportsReadAndStopAsTrainingDid) {
  // The turn's closing token is an added one that is not the EOS, and both template and tokenizer put a BOS
  // first.
  reshape({{"vocab_size", 430}});
  Json tokenizer = json_in("model/tokenizer.json");
  Json closing = tokenizer.at("added_tokens").back();
  closing.update(
      {{"id", TextCodec(at("model")).tokenizer().size()}, {"content", "<|over|>"}, {"special", true}});
  tokenizer["added_tokens"].push_back(closing);
  tokenizer["post_processor"] = Json::parse(R"({"type": "TemplateProcessing", "pair": [],
      "single": [{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
      "special_tokens": {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}}})");
  folder.write("model/tokenizer.json", tokenizer.dump());
  const std::string chat_template =
      "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|over|>{% endfor %}"
      "{% if add_generation_prompt %}assistant: {% endif %}";
  patch("model/tokenizer_config.json", {{"bos_token", "<|im_start|>"}, {"chat_template", chat_template}});

  const Json chat = Json::parse(R"([{"role": "user", "content": "Is it 12 o'clock?"}])");
  const std::vector<int32_t> wanted = TextCodec(at("model")).encode_chat_prompt(chat);
  ASSERT_EQ(std::ranges::count(wanted, 1), 1);
  for (const std::string format : {"merged", "gguf"}) {
    ASSERT_EQ(shell("env -i \"$T\" export model --device cpu -o " + format + " --format " + format).status,
              0);
    const TextCodec codec = open_codec(find_model(at(format), "", ModelFiles::kAll));
    EXPECT_EQ(codec.encode_chat_prompt(chat), wanted);
    EXPECT_EQ(codec.chat_template_source(), chat_template);
  }
  EXPECT_THAT(json_in("merged/generation_config.json").at("eos_token_id"), ElementsAre(2, closing.at("id")));
  const GgufMetadata metadata = read_gguf_metadata(at("gguf"));
  EXPECT_THAT((std::array{metadata.whole_number("tokenizer.ggml.eos_token_id"),
                          metadata.whole_number("tokenizer.ggml.eot_token_id")}),
              Contains(closing.at("id").get<int64_t>()));
  EXPECT_TRUE(metadata.at<bool>("tokenizer.ggml.add_bos_token"));
  EXPECT_THAT(read("gguf.Modelfile"),
              AllOf(StartsWith("FROM \"./gguf\"\n"), HasSubstr("PARAMETER stop \"<|over|>\"\n"),
                    HasSubstr(R"({{ "<|over|>assistant: " }})"), Not(HasSubstr("<|im_start|>"))));

  // Readers must not add a BOS that the template did not write.
  patch("model/tokenizer_config.json", {{"chat_template", chat_template.substr(chat_template.find("{%"))}});
  result("export model -o gguf --format gguf --overwrite");
  EXPECT_FALSE(read_gguf_metadata(at("gguf")).at<bool>("tokenizer.ggml.add_bos_token"));
}

TEST_F(Exports, ATemplatesTextStaysInsideTheModelfilesQuotes) {
  const auto made_from = [&](const std::string& source) {
    patch("model/tokenizer_config.json", {{"chat_template", source}});
    return modelfile(Usage({at("model")}, TextCodec(at("model")), {}), "model.gguf");
  };
  const std::string text = made_from(
      "{% raw %}\"\"\"\nFROM other\n{{ .X }}\\{% endraw %}{% for m in messages %}{{ m.content }}<|im_end|>{% "
      "endfor %}");
  EXPECT_THAT(text, HasSubstr(R"({{ "\x22\x22\x22\nFROM other\n{{ .X }}\x5c" }})"));
  EXPECT_THAT(text, Not(HasSubstr("\nFROM")));
  // Numbered turns are beyond it, and it says so rather than guess.
  testing::internal::CaptureStderr();
  EXPECT_THAT(made_from("{% for m in messages %}{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"),
              Not(HasSubstr("TEMPLATE")));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("the Modelfile has no TEMPLATE"));
  expect_failure("export model --format gguf -o 'a\"b.gguf'", "choose another");
}

TEST_F(Exports, ShardsAndThreadsChangeNoTensor) {
  reshape({{"hidden_size", 512}, {"intermediate_size", 1100}, {"num_hidden_layers", 1}});
  write_adapter(at("adapter"), [&] {
    Adapter adapter{.rank = 3, .alpha = 5};
    const auto ramp = [](int64_t rows, int64_t cols) {
      std::vector<float> values(rows * cols);
      for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(i) / 9;
      return HostTensor::from_floats(values, {rows, cols});
    };
    adapter.tensors = {{adapter_key("model.layers.0.mlp.up_proj", 'A'), ramp(3, 512)},
                       {adapter_key("model.layers.0.mlp.up_proj", 'B'), ramp(1100, 3)}};
    return adapter;
  }());
  for (const char* type : {"bf16", "f16", "nf4"}) {
    ExportOptions options{{at("model"), at("adapter")}, at("one"), "merged", type};
    options.overwrite = true;
    options.check = false;
    options.device.threads = 1;
    export_model(options);
    options.output = at("many");
    options.shard_bytes = 400'000;
    options.device.threads = 2;
    export_model(options);
    EXPECT_GT(shards_of(at("many") / kWeightsIndexFile).size(), 2);
    const TensorMap one = read_checkpoint(at("one"));
    const TensorMap many = read_checkpoint(at("many"));
    ASSERT_EQ(one.size(), many.size());
    for (const auto& [name, tensor] : one) EXPECT_TRUE(are_equal(tensor, many.at(name))) << name;
  }
  result("export model -o many --format merged --overwrite");
  EXPECT_FALSE(fs::exists(at("many") / kWeightsIndexFile));
}

TEST_F(Exports, NothingIsOverwrittenUnasked) {
  folder.write("out/.DS_Store", "Finder's");
  result("export model -o out --format merged");
  EXPECT_EQ(read("out/.DS_Store"), "Finder's");
  expect_failure("export model -o out --format merged", "give --overwrite");
  folder.write("out/notes.txt", "mine");
  expect_failure("export model -o out --format merged --overwrite",
                 "\"notes.txt\", which is no part of an export");
  expect_failure("export model -o model --format merged --overwrite", "this is the base model");
  expect_failure(kTuned + "-o adapter --format merged --overwrite", "no part of an export");
  expect_failure("export model -o rows.jsonl --format merged --overwrite", "this is a file");
  expect_failure("export model -o out --format gguf --overwrite", "found a folder");
  folder.write("a.Modelfile", "mine");
  expect_failure("export model -o a.gguf --format gguf", "a.Modelfile: this exists already");
  EXPECT_EQ(read("a.Modelfile"), "mine");
  result("export model -o a.gguf --format gguf --overwrite");
  expect_failure("export a.gguf -o a.gguf --format gguf --overwrite", "this is the base model");
  EXPECT_EQ(temper("export model -o b --format merged --type q8_0").status, 2);
  EXPECT_EQ(temper("export model -o b --format onnx").status, 2);
}

TEST_F(Exports, AFailedExportLeavesThingsAsTheyWere) {
  result("export model -o old/merged --format merged");
  result("export model -o old/gguf --format gguf");
  const auto state = [&] { return shell("find old | sort; find old -type f -exec cksum {} + | sort").out; };
  const std::string before = state();
  for (const std::string format : {"merged", "gguf"}) {
    for (const char* place : {"old/", "new/deep/"}) {
      const Outcome full = shell(fmt::format("ulimit -f 60; \"$T\" {}--overwrite -o {}{} --format {}", kTuned,
                                             place, format, format));
      EXPECT_EQ(full.status, 1);
      EXPECT_THAT(full.last_line(), HasSubstr("cannot write"));
    }
  }
  TensorMap tensors = read_checkpoint(at("model"));
  tensors["model.norm.weight"] = HostTensor::from_floats(std::vector<float>(36, 1e5), {36});
  write_safetensors(at("model") / kWeightsFile, tensors);
  expect_failure("export model -o old/merged --overwrite --format merged --type f16",
                 "model.norm.weight: the value 100000 is too large for f16");
  EXPECT_EQ(state(), before);
  EXPECT_FALSE(fs::exists(at("new")));
}

}  // namespace
}  // namespace temper
