#include "jobs/export/mlx_export.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoints/mlx_weights.h"
#include "checkpoints/module_weights.h"
#include "formats/checkpoint.h"
#include "formats/mlx.h"
#include "jobs/export/shards.h"
#include "jobs/export/writers.h"
#include "models/language/mlx_config.h"
#include "quant/affine.h"

namespace temper {
namespace {

// mlx-lm computes in this type.
DType mlx_float_type(DType type) { return is_float(type) ? type : affine_format(type).value().scale_type; }

// Each module's tensors as mlx-lm holds them, so that it changes none as it loads them.
class MlxTensors {
 public:
  MlxTensors(MergedModel& model, DType type) : model_(model), base_(mlx_base(model.config())), type_(type) {
    int64_t left_whole = 0;
    for (const Module& module : base_.modules) {
      const DType own = types_[module.name] = choose_type(module);
      left_whole += is_quantized(type) && module.in > 0 && is_float(own) ? 1 : 0;
      adds_offsets_ |= module.is_convolution();
    }
    if (left_whole > 0) {
      inform("{} matrices are {}, as their rows are not whole groups of {}", left_whole,
             name_of(mlx_float_type(type)), block_of(type).values);
    }
  }

  bool is_wrapped() const { return base_.names.is_wrapped; }

  // The usual settings, and those of each module that has others.
  Json quantization() const {
    Json settings = mlx_quantization_of(type_);
    for (const Module& module : base_.modules) {
      const DType own = types_.at(module.name);
      if (is_float(own) || own == type_) continue;
      for (const MlxModule& part : base_.names.parts_of(module))
        settings[part.path] = mlx_quantization_of(own);
    }
    return settings;
  }

  TensorMap shapes(const Module& module) const {
    TensorMap tensors;
    for (const MlxModule& part : base_.names.parts_of(module))
      add(part, {types_.at(module.name)}, {mlx_float_type(type_)}, tensors);
    return tensors;
  }

  TensorMap tensors(const Module& module) const {
    MergedTensor weight = model_.weight(module);
    const MergedTensor bias = module.has_bias ? model_.bias(module) : MergedTensor();
    if (adds_offsets_ && module.offset != 0) {
      weight.addend = module.offset;
      weight.fidelity = Fidelity::kLargeValues;  // mlx-lm would round the sum too
    }
    weight.columns = module.column_sources(false);
    TensorMap tensors;
    for (const MlxModule& part : base_.names.parts_of(module)) {
      weight.rows = module.experts > 0 ? part.rows : module.row_sources(false);
      add(part, weight.as(types_.at(module.name), model_.threads()),
          module.has_bias ? with_bias_rows(bias, weight.rows).as(mlx_float_type(type_), 1) : HostTensor(),
          tensors);
    }
    return tensors;
  }

 private:
  DType choose_type(const Module& module) const {
    if (module.gguf.negative_exponential) return DType::kF32;  // a logarithm, which mlx-lm never narrows
    if (is_float(type_) || module.in == 0) return mlx_float_type(type_);
    // Such experts would only grow or lose in another type.
    if (module.experts > 0 && model_.unchanged_type(module) == DType::kMxfp4) return DType::kMxfp4;
    AffineFormat format = affine_format(type_).value();
    if (module.in % format.group != 0) return format.scale_type;
    // A router is small, and its errors choose other experts.
    if (module.kind == ModuleKind::kAuxiliary) format.bits = 8;
    return mlx_type_for(format).value();
  }

  static void add(const MlxModule& part, HostTensor weight, const HostTensor& bias, TensorMap& tensors) {
    const Module& module = part.module;
    const std::string name = module.is_bare && module.experts == 0 ? part.path : part.path + ".weight";
    weight.shape = module.shape();
    if (module.is_convolution()) std::swap(weight.shape[1], weight.shape[2]);
    tensors.merge(is_float(weight.type) ? TensorMap{{name, weight}} : mlx_parts(name, weight));
    if (module.has_bias) tensors[part.path + ".bias"] = reshaped(bias, module.bias_shape());
  }

  MergedModel& model_;
  MlxBase base_;
  DType type_;
  std::map<std::string, DType> types_;  // by module
  bool adds_offsets_ = false;           // to norms, as mlx-lm does in a model whose convolutions it turns
};

}  // namespace

void check_fits_mlx(const ModelSource& source, const DecoderConfig& config, const TextCodec& codec) {
  try {
    mlx_settings(model_settings(source, config, codec, DType::kF32), false);
  } catch (const Error& error) {
    fail("{}: {}; use --format merged", source.name, error.what());
  }
  if (const auto window = window_that_mlx_lacks(config))
    warn("with texts beyond {} tokens, mlx-lm computes another model, without its sliding window", *window);
  if (config.rope.yarn && !config.rope.yarn->truncate)
    inform("mlx-lm rounds the ends of YaRN's ramp, as it does for every folder of this model");
  const bool is_exact = config.family.mlx.gelu == MlxArchitecture::Gelu::kExact;
  if (config.activation == (is_exact ? ops::Activation::kGeluTanh : ops::Activation::kGelu))
    inform("mlx-lm computes this model's GELU {}, which is off by less than 0.0005",
           is_exact ? "without its tanh approximation" : "by its tanh approximation");
}

bool takes_short_factors(const DecoderConfig& config, std::optional<int64_t> wanted, int64_t longest_row) {
  const std::optional<int64_t> original = short_context_that_mlx_lacks(config);
  if (!original) return false;
  if (wanted.value_or(longest_row) > *original) {
    warn(
        "mlx-lm uses LongRoPE's long factors even for texts of up to {0} tokens; --context {0} is right for "
        "those",
        *original);
    return false;
  }
  inform(
      "The folder is right for texts of up to {} tokens, as mlx-lm takes only one set of LongRoPE's factors; "
      "a "
      "longer --context gives it the long ones",
      *original);
  return true;
}

bool mlx_loads_base(const ModelSource& source, const DecoderConfig& config, std::optional<DType> stored) {
  const auto has = [&](const char* name) { return !source.is_gguf() && is_present(source.folder / name); };
  return has("config.json") && (has(kWeightsFile) || has(kWeightsIndexFile)) &&
         (!stored || is_gguf_type(*stored)) && !short_context_that_mlx_lacks(config) &&
         mlx_reads(source.config_json(), config);
}

void write_mlx_folder(const Path& folder, const ModelSource& source, MergedModel& model, const Usage& usage,
                      const MlxFolderOptions& options, const ExportProgress& progress) {
  const MlxTensors mlx(model, options.type);
  Json settings =
      mlx_settings(model_settings(source, model.config(), usage.codec, mlx_float_type(options.type)),
                   options.short_factors);
  if (mlx.is_wrapped()) settings = wrapped_mlx_settings(settings, model.config().family);
  if (is_quantized(options.type)) {
    for (const char* key : {"quantization", "quantization_config"}) settings[key] = mlx.quantization();
  }
  write_model_settings(folder, source, usage, settings);
  const FolderLayout layout{[&](const Module& module) { return mlx.shapes(module); },
                            [&](const Module& module) { return mlx.tensors(module); }, kMlxNote};
  write_shards(folder, model, layout, options.shard_bytes, progress);
}

}  // namespace temper
