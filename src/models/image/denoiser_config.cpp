#include "models/image/denoiser_config.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "ops/ops.h"

namespace temper {
namespace {

constexpr int64_t kMostLayers = 1024;
constexpr int64_t kMostWidth = 65536;

void refuse_other_keys(const Json& json, const JsonFields& fields, const std::set<std::string>& known) {
  for (const auto& [key, value] : json.items()) {
    if (!key.starts_with('_') && !value.is_null() && !known.contains(key))
      fail("{}: the model uses {}, which Temper does not support", fields.source(), to_text(key));
  }
}

int64_t count_up_to(const JsonFields& fields, const char* key, int64_t otherwise, int64_t most) {
  const int64_t count = fields.count(key, otherwise);
  if (count > most) fields.reject(key, fmt::format("at most {}", most));
  return count;
}

std::array<int64_t, 3> rope_axes(const JsonFields& fields, const char* key, std::array<int64_t, 3> axes,
                                 int64_t head_size) {
  const auto is_even = [](const Json& n) {
    return n.is_number_unsigned() && n <= ops::kMaxHeadSize && n.get<int64_t>() % 2 == 0;
  };
  if (const Json* given = fields.find(key)) {
    if (!given->is_array() || given->size() != axes.size() ||
        !std::all_of(given->begin(), given->end(), is_even))
      fields.reject(key, "three even numbers");
    given->get_to(axes);
  }
  if (std::reduce(axes.begin(), axes.end()) != head_size)
    fields.reject(key, fmt::format("numbers that add up to the head size, {}", head_size));
  return axes;
}

// "axes_lens" only bounds diffusers' table of positions, and Z-Image does not read "n_kv_heads".
DenoiserConfig z_image_config(const Json& json, const JsonFields& fields) {
  refuse_other_keys(json, fields,
                    {"all_patch_size", "all_f_patch_size", "in_channels", "dim", "n_layers",
                     "n_refiner_layers", "n_heads", "n_kv_heads", "norm_eps", "qk_norm", "cap_feat_dim",
                     "rope_theta", "t_scale", "axes_dims", "axes_lens"});
  fields.require("all_patch_size", Json::array({kPatchSide}));
  fields.require("all_f_patch_size", Json::array({1}));
  const int64_t width = count_up_to(fields, "dim", 3840, kMostWidth);
  const int64_t heads = fields.count("n_heads", 30);
  if (width % heads != 0) fields.reject("n_heads", "a divisor of \"dim\"");
  return {.family = ImageFamily::kZImage,
          .width = width,
          .head_size = width / heads,
          .mlp_width = static_cast<int64_t>(static_cast<double>(width) / 3 * 8),
          .paired_layers = count_up_to(fields, "n_refiner_layers", 2, kMostLayers),
          .joint_layers = count_up_to(fields, "n_layers", 30, kMostLayers),
          .patch_width = kPatchSide * kPatchSide * count_up_to(fields, "in_channels", 16, kMostWidth),
          .text_width = count_up_to(fields, "cap_feat_dim", 2560, kMostWidth),
          .normed_heads = fields.flag("qk_norm", true),
          .axes = rope_axes(fields, "axes_dims", {32, 48, 48}, width / heads),
          .rope_theta = fields.positive("rope_theta", 256),
          .time_scale = fields.positive("t_scale", 1000),
          .norm_epsilon = static_cast<float>(fields.positive("norm_eps", 1e-5))};
}

DenoiserConfig flux_config(const Json& json, const JsonFields& fields) {
  refuse_other_keys(json, fields,
                    {"patch_size", "in_channels", "out_channels", "num_layers", "num_single_layers",
                     "attention_head_dim", "num_attention_heads", "joint_attention_dim",
                     "pooled_projection_dim", "guidance_embeds", "axes_dims_rope"});
  const int64_t patch_width = count_up_to(fields, "in_channels", 64, kMostWidth);
  fields.require("patch_size", 1);
  fields.require("out_channels", patch_width);
  const int64_t head_size = count_up_to(fields, "attention_head_dim", 128, ops::kMaxHeadSize);
  const int64_t width = head_size * count_up_to(fields, "num_attention_heads", 24, kMostWidth / head_size);
  return {.family = ImageFamily::kFlux,
          .width = width,
          .head_size = head_size,
          .mlp_width = 4 * width,
          .paired_layers = count_up_to(fields, "num_layers", 19, kMostLayers),
          .joint_layers = count_up_to(fields, "num_single_layers", 38, kMostLayers),
          .patch_width = patch_width,
          .text_width = count_up_to(fields, "joint_attention_dim", 4096, kMostWidth),
          .pooled_width = count_up_to(fields, "pooled_projection_dim", 768, kMostWidth),
          .guided = fields.flag("guidance_embeds", false),
          .axes = rope_axes(fields, "axes_dims_rope", {16, 56, 56}, head_size)};
}

// Makes the modules under one path.
struct Namer {
  std::string path;
  bool biased;

  std::vector<Module> projections(std::initializer_list<const char*> names, int64_t out, int64_t in) const {
    std::vector<Module> modules;
    for (const char* name : names)
      modules.push_back({path + name, "", ModuleKind::kProjection, out, in, biased});
    return modules;
  }

  Module norm(const char* name, int64_t size) const { return {.name = path + name, .out = size}; }
};

int64_t z_image_time_width(const DenoiserConfig& config) { return std::min(config.width, kSinusoids); }

BranchModules z_image_branch(const DenoiserConfig& config, const std::string& path, bool modulated) {
  const Namer in{path, false};
  const int64_t width = config.width;
  BranchModules branch{
      .projections = {{{},
                       in.projections({"attention.to_q", "attention.to_k", "attention.to_v"}, width, width),
                       in.projections({"attention.to_out.0"}, width, width),
                       in.projections({"feed_forward.w1", "feed_forward.w3"}, config.mlp_width, width),
                       in.projections({"feed_forward.w2"}, width, config.mlp_width)}},
      .norms = {in.norm("attention_norm1", width), in.norm("attention_norm2", width),
                in.norm("ffn_norm1", width), in.norm("ffn_norm2", width)}};
  if (modulated) {
    branch.projections[BranchModules::kModulation] =
        Namer{path, true}.projections({"adaLN_modulation.0"}, 4 * width, z_image_time_width(config));
  }
  if (config.normed_heads) {
    branch.q_norm = in.norm("attention.norm_q", config.head_size);
    branch.k_norm = in.norm("attention.norm_k", config.head_size);
  }
  return branch;
}

std::vector<BranchModules> flux_branches(const DenoiserConfig& config, int64_t layer) {
  const bool paired = layer < config.paired_layers;
  const Namer in{paired ? fmt::format("transformer_blocks.{}.", layer)
                        : fmt::format("single_transformer_blocks.{}.", layer - config.paired_layers),
                 true};
  const int64_t width = config.width;
  const int64_t mlp = config.mlp_width;
  const std::vector<Module> qkv = in.projections({"attn.to_q", "attn.to_k", "attn.to_v"}, width, width);
  const Module q_norm = in.norm("attn.norm_q", config.head_size);
  const Module k_norm = in.norm("attn.norm_k", config.head_size);
  if (!paired) {
    return {{{in.projections({"norm.linear"}, 3 * width, width),
              qkv,
              {},
              in.projections({"proj_mlp"}, mlp, width),
              in.projections({"proj_out"}, width, width + mlp)},
             q_norm,
             k_norm}};
  }
  return {{{in.projections({"norm1.linear"}, 6 * width, width), qkv,
            in.projections({"attn.to_out.0"}, width, width), in.projections({"ff.net.0.proj"}, mlp, width),
            in.projections({"ff.net.2"}, width, mlp)},
           q_norm,
           k_norm},
          {{in.projections({"norm1_context.linear"}, 6 * width, width),
            in.projections({"attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"}, width, width),
            in.projections({"attn.to_add_out"}, width, width),
            in.projections({"ff_context.net.0.proj"}, mlp, width),
            in.projections({"ff_context.net.2"}, width, mlp)},
           in.norm("attn.norm_added_q", config.head_size),
           in.norm("attn.norm_added_k", config.head_size)}};
}

}  // namespace

bool is_diffusers_config(const Path& file) { return read_json_object(file).contains("_class_name"); }

DenoiserConfig read_denoiser_config(const Path& file) {
  const Json json = read_json_object(file);
  const JsonFields fields(json, file.string());
  const std::string name = fields.text("_class_name");
  const bool flux = name == "FluxTransformer2DModel";
  if (!flux && name != "ZImageTransformer2DModel")
    fields.reject("_class_name", "ZImageTransformer2DModel or FluxTransformer2DModel");
  if (fields.find("quantization_config") != nullptr)
    fail("{}: an image model that is stored quantised is not read: give the whole one, with --quantize",
         file.string());
  const DenoiserConfig config = flux ? flux_config(json, fields) : z_image_config(json, fields);
  if (config.head_size % kRowAlignment != 0 || config.head_size > ops::kMaxHeadSize)
    fail("{}: heads of {} are not a multiple of {} up to {}", file.string(), config.head_size, kRowAlignment,
         ops::kMaxHeadSize);
  if (config.patch_width % kRowAlignment != 0)
    fields.reject("in_channels", "that of an even number of latent channels");
  return config;
}

std::vector<BranchModules> branch_modules(const DenoiserConfig& config, int64_t layer) {
  if (config.is_flux()) return flux_branches(config, layer);
  if (layer >= config.paired_layers)
    return {z_image_branch(config, fmt::format("layers.{}.", layer - config.paired_layers), true)};
  return {z_image_branch(config, fmt::format("noise_refiner.{}.", layer), true),
          z_image_branch(config, fmt::format("context_refiner.{}.", layer), false)};
}

EndModules end_modules(const DenoiserConfig& config) {
  const Namer top{"", true};
  const auto one = [&](const char* name, int64_t out, int64_t in) {
    return top.projections({name}, out, in);
  };
  const int64_t width = config.width;
  if (!config.is_flux()) {
    constexpr int64_t kHidden = 1024;
    const int64_t time = z_image_time_width(config);
    return {{{one("all_x_embedder.2-1", width, config.patch_width),
              one("cap_embedder.1", width, config.text_width),
              one("t_embedder.mlp.0", kHidden, kSinusoids),
              one("t_embedder.mlp.2", time, kHidden),
              {},
              {},
              {},
              {},
              one("all_final_layer.2-1.adaLN_modulation.1", width, time),
              one("all_final_layer.2-1.linear", config.patch_width, width)}},
            top.norm("cap_embedder.0", config.text_width)};
  }
  EndModules ends{{one("x_embedder", width, config.patch_width),
                   one("context_embedder", width, config.text_width),
                   one("time_text_embed.timestep_embedder.linear_1", width, kSinusoids),
                   one("time_text_embed.timestep_embedder.linear_2", width, width),
                   one("time_text_embed.guidance_embedder.linear_1", width, kSinusoids),
                   one("time_text_embed.guidance_embedder.linear_2", width, width),
                   one("time_text_embed.text_embedder.linear_1", width, config.pooled_width),
                   one("time_text_embed.text_embedder.linear_2", width, width),
                   one("norm_out.linear", 2 * width, width), one("proj_out", config.patch_width, width)}};
  if (!config.guided) ends.projections[EndModules::kGuidance] = ends.projections[EndModules::kGuidance2] = {};
  return ends;
}

std::vector<Module> layer_projections(const DenoiserConfig& config, int64_t first) {
  std::vector<Module> all;
  for (int64_t layer = first; layer < config.layers(); ++layer) {
    for (const BranchModules& branch : branch_modules(config, layer)) {
      for (const auto& modules : branch.projections) all.insert(all.end(), modules.begin(), modules.end());
    }
  }
  return all;
}

std::vector<Module> all_projections(const DenoiserConfig& config) {
  std::vector<Module> all = layer_projections(config);
  const EndModules ends = end_modules(config);
  for (const auto& modules : ends.projections) all.insert(all.end(), modules.begin(), modules.end());
  return all;
}

}  // namespace temper
