// Z-Image and its Turbo. Aliases are the names of the model's own release.

#include <algorithm>
#include <cctype>

#include "base/strings.h"
#include "models/image/denoiser_block.h"
#include "models/image/prompt_tokenizer.h"
#include "nn/functional.h"

namespace temper {
namespace {

// ImagePass::constants: the learnt rows that pad the image's and the text's tokens, and a modulation of
// zeros.
enum ZImageConstant { kImagePad, kTextPad, kNoModulation };

DenoiserConfig z_image_config(const JsonFields& fields) {
  fields.find("axes_lens");   // which only bounds diffusers' table of positions
  fields.find("n_kv_heads");  // which Z-Image does not read
  fields.require("all_patch_size", Json::array({kPatchSide}));
  fields.require("all_f_patch_size", Json::array({1}));
  const int64_t width = fields.count("dim", 3840, kMaxDenoiserWidth);
  const int64_t heads = fields.count("n_heads", 30);
  if (width % heads != 0) fields.reject("n_heads", "a divisor of \"dim\"");
  return {.family = &z_image_family(),
          .width = width,
          .head_size = width / heads,
          .mlp_width = static_cast<int64_t>(static_cast<double>(width) / 3 * 8),
          .paired_layers = fields.count("n_refiner_layers", 2, kMaxLayers),
          .joint_layers = fields.count("n_layers", 30, kMaxLayers),
          .patch_width = kPatchSide * kPatchSide * fields.count("in_channels", 16, kMaxDenoiserWidth),
          .text_width = fields.count("cap_feat_dim", 2560, kMaxDenoiserWidth),
          .normed_heads = fields.flag("qk_norm", true),
          .axes = rope_axes(fields, "axes_dims", {32, 48, 48}, width / heads),
          .rope_theta = fields.positive("rope_theta", 256),
          .time_scale = fields.positive("t_scale", 1000),
          .norm_epsilon = static_cast<float>(fields.positive("norm_eps", 1e-5))};
}

int64_t z_image_time_width(const DenoiserConfig& config) { return std::min(config.width, kSinusoids); }

// Attention and a gated MLP, each between two norms. In the first layers, which Z-Image calls refiners, the
// image's tokens and the text's each have a branch of their own, and do not attend to each other.
class ZImageBlock final : public DenoiserBlock {
 public:
  ZImageBlock(const DenoiserConfig& config, int64_t index) {
    if (index >= config.paired_layers) {
      add_branch(config, {fmt::format("layers.{}.", index - config.paired_layers)}, true);
      return;
    }
    add_branch(config, {fmt::format("noise_refiner.{}.", index)}, true);
    add_branch(config, {fmt::format("context_refiner.{}.", index)}, false);
  }

 private:
  struct Branch {
    std::optional<LinearId> modulation;
    Qkv qkv;
    LinearId attention_out{}, gate_up{}, down{};
    std::array<NormId, 4> norms{};  // before and after attention, then before and after the MLP
  };

  void add_branch(const DenoiserConfig& config, const ModulePath& in, bool modulated) {
    const int64_t width = config.width;
    const auto head_norm = [&](const char* name) {
      return add_norm(config.normed_heads ? in.norm(name, config.head_size) : Module());
    };
    Branch& branch = branches_.emplace_back();
    if (modulated)
      branch.modulation = add_linear(ModulePath{in.path, true}.projections({"adaLN_modulation.0"}, 4 * width,
                                                                           z_image_time_width(config)));
    branch.qkv = {
        add_aliased(in.projections({"attention.to_q", "attention.to_k", "attention.to_v"}, width, width),
                    {in.path + "attention.qkv"}),
        head_norm("attention.norm_q"), head_norm("attention.norm_k"), 1e-5F};
    branch.attention_out =
        add_aliased(in.projections({"attention.to_out.0"}, width, width), {in.path + "attention.out"});
    branch.gate_up =
        add_linear(in.projections({"feed_forward.w1", "feed_forward.w3"}, config.mlp_width, width));
    branch.down = add_linear(in.projections({"feed_forward.w2"}, width, config.mlp_width));
    branch.norms = {add_norm(in.norm("attention_norm1", width)), add_norm(in.norm("attention_norm2", width)),
                    add_norm(in.norm("ffn_norm1", width)), add_norm(in.norm("ffn_norm2", width))};
  }

  // The modulation has the scale and the gate of attention, then of the MLP. Without one, all factors are 1.
  static nn::Var through(nn::Tape& tape, const BlockWeights& weights, const ImagePass& pass,
                         const Branch& branch, nn::Var x, const ImagePass::Span& span) {
    const nn::Var by = branch.modulation
                           ? nn::linear(tape, weights[*branch.modulation], nn::copy_of(tape, pass.condition))
                           : nn::Var{pass.constants[kNoModulation]};
    const auto normed = [&](int64_t i, const nn::Var& y, const nn::Var& addend) {
      return nn::modulate(
          tape, y, {by, i},
          {.weight = weights[branch.norms[i]].weight,
           .norm = ops::Norm::kRms,
           .factor = branch.modulation && addend.value ? ops::Factor::kTanh : ops::Factor::kOnePlus,
           .epsilon = pass.config.norm_epsilon},
          addend);
    };
    nn::Var y = branch.qkv(tape, weights, normed(0, x, {}));
    y = nn::linear(tape, weights[branch.attention_out], pass.attend(tape, y, span));
    x = normed(1, y, x);
    y = nn::gated_mlp(tape, weights[branch.gate_up], weights[branch.down], ops::Activation::kSilu,
                      normed(2, x, {}), {}, nn::Result::kWanted);
    return normed(3, y, x);
  }

  nn::Var apply(nn::Tape& tape, const BlockWeights& weights, const ImagePass& pass,
                nn::Var x) const override {
    if (branches_.size() == 1) return through(tape, weights, pass, branches_[0], x, pass.all);
    const auto [image, text] = nn::split_rows(tape, x, pass.image_tokens);
    return nn::join_rows(tape, {through(tape, weights, pass, branches_[0], image, pass.image),
                                through(tape, weights, pass, branches_[1], text, pass.text)});
  }

  std::vector<Branch> branches_;
};

class ZImageEnds final : public DenoiserEnds {
 public:
  explicit ZImageEnds(const DenoiserConfig& config) : width_(config.width) {
    constexpr int64_t kHidden = 1024;
    const ModulePath top{"", true};
    const int64_t time = z_image_time_width(config);
    image_ = add_aliased(top.projections({"all_x_embedder.2-1"}, width_, config.patch_width), {"x_embedder"});
    text_norm_ = add_norm(top.norm("cap_embedder.0", config.text_width));
    text_ = add_linear(top.projections({"cap_embedder.1"}, width_, config.text_width));
    time_ = {add_linear(top.projections({"t_embedder.mlp.0"}, kHidden, kSinusoids)),
             add_linear(top.projections({"t_embedder.mlp.2"}, time, kHidden))};
    modulation_ = add_aliased(top.projections({"all_final_layer.2-1.adaLN_modulation.1"}, width_, time),
                              {"final_layer.adaLN_modulation.1"});
    out_ = add_aliased(top.projections({"all_final_layer.2-1.linear"}, config.patch_width, width_),
                       {"final_layer.linear"});
  }

  std::vector<Tensor> load_constants(const WeightLoader& load) const override {
    Backend& backend = load.backend;
    return {backend.load_weight(load.take("x_pad_token", {1, width_})),
            backend.load_weight(load.take("cap_pad_token", {1, width_})),
            backend.allocate(backend.activation_type(), 1, 4 * width_)};
  }

  nn::Var embed(nn::Tape& tape, const BlockWeights& weights, const DenoiserInput& input,
                ImagePass& pass) const override {
    const DenoiserConfig& config = pass.config;
    pass.condition = through(tape, weights, time_, sinusoids((1 - input.level) * config.time_scale));
    const nn::Var image =
        upload(tape, {DType::kF32, {pass.patches, config.patch_width}, input.patches.data()});
    const nn::Var text = nn::add_rms_norm(tape, upload(tape, input.prompt.tokens), {},
                                          weights[text_norm_].weight, config.norm_epsilon)
                             .out;
    return pass.join(tape, {nn::linear(tape, weights[image_], image), nn::linear(tape, weights[text_], text)},
                     {pass.constants[kImagePad], pass.constants[kTextPad]});
  }

 private:
  nn::Var apply(nn::Tape& tape, const BlockWeights& weights, const ImagePass& pass,
                nn::Var x) const override {
    const nn::Var image = nn::split_rows(tape, x, pass.patches)[0];
    const nn::Var by =
        nn::linear(tape, weights[modulation_], nn::activate(tape, pass.condition, ops::Activation::kSilu));
    return nn::linear(tape, weights[out_], nn::modulate(tape, image, {by}, plain_layer_norm()));
  }

  int64_t width_;
  LinearId image_{}, text_{}, modulation_{}, out_{};
  NormId text_norm_{};
  Embedder time_{};
};

void encode_for_z_image(Backend& backend, const Path& folder, std::span<const std::string> prompts,
                        int64_t length, const TakePrompt& take, const LoraUpdates& /*clip*/) {
  const TextEncoder qwen3 = open_qwen3_encoder(folder / "text_encoder", length);
  const PromptTokenizer tokenizer(folder / "tokenizer", PromptTokenizer::Form::kChat);
  qwen3.encode(backend, tokenizer.encode(prompts, length, "Qwen3"),
               [&](size_t i, HostTensor states) { take(i, {.tokens = std::move(states)}); });
}

std::vector<int64_t> count_for_z_image(const Path& folder, std::span<const std::string> prompts,
                                       int64_t length) {
  const PromptTokenizer tokenizer(folder / "tokenizer", PromptTokenizer::Form::kChat);
  std::vector<int64_t> counts;
  for (const TokenIds& ids : tokenizer.encode(prompts, length, nullptr)) counts.push_back(std::ssize(ids));
  return counts;
}

// Turbo's configuration is its base's, so only its name tells.
bool is_turbo(const DenoiserConfig& /*config*/, const std::string& model_name) {
  std::string name;
  for (const unsigned char c : model_name) {
    if (std::isalnum(c) != 0) name += static_cast<char>(std::tolower(c));
  }
  // "De-Turbo" is Turbo with its distillation undone.
  return contains(name, "turbo") && !contains(name, "deturbo");
}

}  // namespace

const ImageFamily& z_image_family() {
  static const ImageFamily family{
      .name = "Z-Image",
      .pipeline_class = "ZImagePipeline",
      .transformer_class = "ZImageTransformer2DModel",
      .read_config = z_image_config,
      .make_layer = [](const DenoiserConfig& config, int64_t index) -> Layer {
        return {std::make_shared<ZImageBlock>(config, index)};
      },
      .make_ends = [](const DenoiserConfig& config) -> std::shared_ptr<const DenoiserEnds> {
        return std::make_shared<ZImageEnds>(config);
      },
      .token_multiple = 32,
      .counts_text = true,
      .velocity_sign = -1,
      .text_parts = {{{"text_encoder", PipelinePart::Kind::kTransformersModel},
                      {"Qwen3Model", "Qwen3ForCausalLM"}}},
      .encode_prompts = encode_for_z_image,
      .count_prompt_tokens = count_for_z_image,
      .is_distilled = is_turbo,
      .guided_by_second_pass = true,
      .sampling = {30, 4},
      .distilled_sampling = {8, 0},
      .timesteps = "weighted",
      .helper_adapter = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors",
      .known_helper_base = "Tongyi-MAI/Z-Image-Turbo",
      .adapts_paired_layers = false,  // as in ai-toolkit
      .lora_prefix = "diffusion_model"};
  return family;
}

}  // namespace temper
