// FLUX.1 dev and schnell. Aliases are the names of the model's own release, and XLabs'.

#include "base/error.h"
#include "models/image/denoiser_block.h"
#include "models/image/prompt_tokenizer.h"
#include "nn/functional.h"

namespace temper {
namespace {

constexpr int64_t kMaxFluxPromptLength = 512;  // FluxPipeline's own limit

DenoiserConfig flux_config(const JsonFields& fields) {
  const int64_t patch_width = fields.count("in_channels", 64, kMaxDenoiserWidth);
  fields.require("patch_size", 1);
  fields.require("out_channels", patch_width);
  const int64_t head_size = fields.count("attention_head_dim", 128, ops::kMaxHeadSize);
  const int64_t width = head_size * fields.count("num_attention_heads", 24, kMaxDenoiserWidth / head_size);
  return {.family = &flux_family(),
          .width = width,
          .head_size = head_size,
          .mlp_width = 4 * width,
          .paired_layers = fields.count("num_layers", 19, kMaxLayers),
          .joint_layers = fields.count("num_single_layers", 38, kMaxLayers),
          .patch_width = patch_width,
          .text_width = fields.count("joint_attention_dim", 4096, kMaxDenoiserWidth),
          .pooled_width = fields.count("pooled_projection_dim", 768, kMaxDenoiserWidth),
          .guided = fields.flag("guidance_embeds", false),
          .axes = rope_axes(fields, "axes_dims_rope", {16, 56, 56}, head_size)};
}

// The modulation's vectors come in threes: shift, scale and gate.
class FluxBlock : public DenoiserBlock {
 protected:
  struct Branch {
    LinearId modulation{};
    Qkv qkv;
    LinearId attention_out{}, mlp_in{}, mlp_out{};
  };

  Qkv add_qkv(const DenoiserConfig& config, const ModulePath& in, LinearId linear, const char* q,
              const char* k) {
    return {linear, add_norm(in.norm(q, config.head_size)), add_norm(in.norm(k, config.head_size)), 1e-6F};
  }

  static nn::Var normed(nn::Tape& tape, const nn::Var& x, const nn::Var& by, int64_t first) {
    return nn::modulate(tape, x, {by, first + 1, first}, plain_layer_norm());
  }

  static nn::Var gated(nn::Tape& tape, const nn::Var& x, const nn::Var& y, const nn::Var& by, int64_t first) {
    return nn::modulate(tape, y, {by, first + 2}, {.factor = ops::Factor::kPlain}, x);
  }

  // The last projection reads `before`, if that is given, and then the hidden values.
  static nn::Var mlp(nn::Tape& tape, const BlockWeights& weights, const Branch& branch, const nn::Var& x,
                     const nn::Var& before = {}) {
    const nn::Var hidden = nn::linear(tape, weights[branch.mlp_in], x);
    return nn::linear(tape, weights[branch.mlp_out],
                      nn::activate(tape, hidden, ops::Activation::kGeluTanh, before));
  }
};

// The image's tokens and the text's each have their own weights, and attend together.
class FluxDoubleBlock final : public FluxBlock {
 public:
  FluxDoubleBlock(const DenoiserConfig& config, int64_t index) {
    const ModulePath in{fmt::format("transformer_blocks.{}.", index), true};
    const std::string own = fmt::format("double_blocks.{}.", index);
    const int64_t width = config.width;
    const int64_t hidden = config.mlp_width;
    branches_[0] = {add_aliased(in.projections({"norm1.linear"}, 6 * width, width), {own + "img_mod.lin"}),
                    add_qkv(config, in,
                            add_aliased(in.projections({"attn.to_q", "attn.to_k", "attn.to_v"}, width, width),
                                        {own + "img_attn.qkv", own + "processor.qkv_lora1"}),
                            "attn.norm_q", "attn.norm_k"),
                    add_aliased(in.projections({"attn.to_out.0"}, width, width),
                                {own + "img_attn.proj", own + "processor.proj_lora1"}),
                    add_aliased(in.projections({"ff.net.0.proj"}, hidden, width), {own + "img_mlp.0"}),
                    add_aliased(in.projections({"ff.net.2"}, width, hidden), {own + "img_mlp.2"})};
    branches_[1] = {
        add_aliased(in.projections({"norm1_context.linear"}, 6 * width, width), {own + "txt_mod.lin"}),
        add_qkv(config, in,
                add_aliased(
                    in.projections({"attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"}, width, width),
                    {own + "txt_attn.qkv", own + "processor.qkv_lora2"}),
                "attn.norm_added_q", "attn.norm_added_k"),
        add_aliased(in.projections({"attn.to_add_out"}, width, width),
                    {own + "txt_attn.proj", own + "processor.proj_lora2"}),
        add_aliased(in.projections({"ff_context.net.0.proj"}, hidden, width), {own + "txt_mlp.0"}),
        add_aliased(in.projections({"ff_context.net.2"}, width, hidden), {own + "txt_mlp.2"})};
  }

 private:
  nn::Var apply(nn::Tape& tape, const BlockWeights& weights, const ImagePass& pass,
                nn::Var both) const override {
    std::array<nn::Var, 2> x = nn::split_rows(tape, both, pass.image_tokens);
    std::array<nn::Var, 2> by;
    std::array<nn::Var, 2> y;
    for (size_t i = 0; i < x.size(); ++i) {
      by[i] = nn::linear(tape, weights[branches_[i].modulation], nn::copy_of(tape, pass.condition));
      y[i] = branches_[i].qkv(tape, weights, normed(tape, x[i], by[i], 0));
    }
    const nn::Var qkv = nn::join_rows(tape, std::exchange(y, {}));
    y = nn::split_rows(tape, pass.attend(tape, qkv, pass.all), pass.image_tokens);
    for (size_t i = 0; i < x.size(); ++i) {
      x[i] = gated(tape, x[i], nn::linear(tape, weights[branches_[i].attention_out], y[i]), by[i], 0);
      x[i] = gated(tape, x[i], mlp(tape, weights, branches_[i], normed(tape, x[i], by[i], 3)), by[i], 3);
    }
    return nn::join_rows(tape, x);
  }

  std::array<Branch, 2> branches_;
};

// Attention and the MLP read the same input, and share their last projection.
class FluxSingleBlock final : public FluxBlock {
 public:
  FluxSingleBlock(const DenoiserConfig& config, int64_t index) {
    const ModulePath in{fmt::format("single_transformer_blocks.{}.", index), true};
    const std::string own = fmt::format("single_blocks.{}.", index);
    const int64_t width = config.width;
    std::vector<Module> qkv = in.projections({"attn.to_q", "attn.to_k", "attn.to_v"}, width, width);
    const std::vector<Module> mlp_in = in.projections({"proj_mlp"}, config.mlp_width, width);
    branch_ = {.modulation =
                   add_aliased(in.projections({"norm.linear"}, 3 * width, width), {own + "modulation.lin"}),
               .qkv = add_qkv(config, in, add_aliased(qkv, {own + "linear1_qkv", own + "processor.qkv"}),
                              "attn.norm_q", "attn.norm_k"),
               .mlp_in = add_linear(mlp_in),
               .mlp_out = add_aliased(in.projections({"proj_out"}, width, width + config.mlp_width),
                                      {own + "linear2", own + "processor.proj"})};
    qkv.push_back(mlp_in.front());
    add_alias(own + "linear1", {qkv});
  }

 private:
  nn::Var apply(nn::Tape& tape, const BlockWeights& weights, const ImagePass& pass,
                nn::Var x) const override {
    const nn::Var by = nn::linear(tape, weights[branch_.modulation], nn::copy_of(tape, pass.condition));
    const nn::Var input = normed(tape, x, by, 0);
    const nn::Var attended = pass.attend(tape, branch_.qkv(tape, weights, input), pass.all);
    const nn::Var again = tape.layout().spare_columns > 0 ? nn::copy_of(tape, input) : input;
    return gated(tape, x, mlp(tape, weights, branch_, again, attended), by, 0);
  }

  Branch branch_;
};

class FluxEnds final : public DenoiserEnds {
 public:
  explicit FluxEnds(const DenoiserConfig& config) {
    const ModulePath top{"", true};
    const int64_t width = config.width;
    const auto embedder = [&](const std::string& name, const std::string& own, int64_t in) {
      const ModulePath path{"time_text_embed." + name + "_embedder.", true};
      return Embedder{add_aliased(path.projections({"linear_1"}, width, in), {own + ".in_layer"}),
                      add_aliased(path.projections({"linear_2"}, width, width), {own + ".out_layer"})};
    };
    image_ = add_aliased(top.projections({"x_embedder"}, width, config.patch_width), {"img_in"});
    text_ = add_aliased(top.projections({"context_embedder"}, width, config.text_width), {"txt_in"});
    time_ = embedder("timestep", "time_in", kSinusoids);
    if (config.guided) guidance_ = embedder("guidance", "guidance_in", kSinusoids);
    pooled_ = embedder("text", "vector_in", config.pooled_width);
    modulation_ = add_linear(top.projections({"norm_out.linear"}, 2 * width, width));
    // The release has the shift first, and diffusers the scale.
    add_alias("final_layer.adaLN_modulation.1", {.modules = linears().back(), .swaps_halves = true});
    out_ = add_aliased(top.projections({"proj_out"}, config.patch_width, width), {"final_layer.linear"});
  }

  nn::Var embed(nn::Tape& tape, const BlockWeights& weights, const DenoiserInput& input,
                ImagePass& pass) const override {
    const DenoiserConfig& config = pass.config;
    nn::Var sum = through(tape, weights, time_, sinusoids(input.level * config.time_scale));
    if (config.guided)
      sum = nn::add_in_place(
          tape, sum, through(tape, weights, guidance_, sinusoids(input.guidance * config.time_scale)));
    sum = nn::add_in_place(tape, sum, through(tape, weights, pooled_, input.prompt.pooled));
    pass.condition = nn::activate(tape, sum, ops::Activation::kSilu);

    const nn::Var image =
        upload(tape, {DType::kF32, {pass.patches, config.patch_width}, input.patches.data()});
    return pass.join(tape, {nn::linear(tape, weights[image_], image),
                            nn::linear(tape, weights[text_], upload(tape, input.prompt.tokens))});
  }

 private:
  nn::Var apply(nn::Tape& tape, const BlockWeights& weights, const ImagePass& pass,
                nn::Var x) const override {
    const nn::Var image = nn::split_rows(tape, x, pass.patches)[0];
    const nn::Var by = nn::linear(tape, weights[modulation_], nn::copy_of(tape, pass.condition));
    return nn::linear(tape, weights[out_], nn::modulate(tape, image, {by, 0, 1}, plain_layer_norm()));
  }

  LinearId image_{}, text_{}, modulation_{}, out_{};
  Embedder time_{}, guidance_{}, pooled_{};
};

Layer flux_layer(const DenoiserConfig& config, int64_t index) {
  if (index < config.paired_layers) return {std::make_shared<FluxDoubleBlock>(config, index)};
  return {std::make_shared<FluxSingleBlock>(config, index - config.paired_layers)};
}

void check_flux_length(int64_t length) {
  if (length < 2 || length > kMaxFluxPromptLength)
    fail("FLUX.1 takes prompts of 2 to {} tokens, not {}", kMaxFluxPromptLength, length);
}

HostTensor copy_of_row(const HostTensor& matrix, int64_t row) {
  HostTensor copy{matrix.type, {1, matrix.shape[1]}};
  std::copy_n(matrix.view().data() + row * copy.bytes(), copy.bytes(), copy.allocate());
  return copy;
}

void encode_for_flux(Backend& backend, const Path& folder, std::span<const std::string> prompts,
                     int64_t length, const TakePrompt& take, const LoraUpdates& updates) {
  check_flux_length(length);
  const PromptTokenizer clip_tokenizer(folder / "tokenizer", PromptTokenizer::Form::kPadded);
  const int64_t clip_length = clip_tokenizer.settings().count("model_max_length");
  const ClipEncoder clip = open_clip_encoder(folder / "text_encoder", clip_length, updates);
  const TextEncoder t5 = open_t5_encoder(folder / "text_encoder_2");
  const std::vector<TokenIds> clip_ids = clip_tokenizer.encode(prompts, clip_length, "CLIP");
  const std::vector<TokenIds> t5_ids =
      PromptTokenizer(folder / "tokenizer_2", PromptTokenizer::Form::kPadded).encode(prompts, length, "T5");

  std::vector<HostTensor> pooled;
  clip.encoder.encode(backend, clip_ids, [&](size_t i, const HostTensor& states) {
    pooled.push_back(copy_of_row(states, clip.pooled_row(clip_ids[i])));
  });
  t5.encode(backend, t5_ids,
            [&](size_t i, HostTensor states) { take(i, {std::move(states), std::move(pooled[i])}); });
}

// T5's padding is attended to like any token.
std::vector<int64_t> count_for_flux(const Path& /*folder*/, std::span<const std::string> prompts,
                                    int64_t length) {
  check_flux_length(length);
  std::vector<int64_t> counts(prompts.size(), length);
  return counts;
}

}  // namespace

const ImageFamily& flux_family() {
  using enum PipelinePart::Kind;
  static const ImageFamily family{
      .name = "FLUX.1",
      .pipeline_class = "FluxPipeline",
      .transformer_class = "FluxTransformer2DModel",
      .read_config = flux_config,
      .make_layer = flux_layer,
      .make_ends = [](const DenoiserConfig& config) -> std::shared_ptr<const DenoiserEnds> {
        return std::make_shared<FluxEnds>(config);
      },
      .channels_first = true,
      .text_parts = {{{"text_encoder", kTransformersModel}, {"CLIPTextModel"}},
                     {{"tokenizer_2", kTokenizer}, {}},
                     {{"text_encoder_2", kTransformersModel}, {"T5EncoderModel"}}},
      .encode_prompts = encode_for_flux,
      .count_prompt_tokens = count_for_flux,
      .has_clip = true,
      .most_prompt_tokens = kMaxFluxPromptLength,
      .distilled_prompt_tokens = 256,
      .is_distilled = [](const DenoiserConfig& config,
                         const std::string& /*name*/) { return !config.guided; },
      .sampling = {28, 3.5},
      .distilled_sampling = {4, 0},
      .timesteps = "sigmoid",
      .helper_adapter = "ostris/FLUX.1-schnell-training-adapter",
      .lora_prefix = "transformer"};
  return family;
}

}  // namespace temper
