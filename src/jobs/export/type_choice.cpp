#include "jobs/export/type_choice.h"

#include <algorithm>

#include "base/log.h"
#include "models/language/decoder_config.h"
#include "models/language/gguf/gguf_writing.h"
#include "quant/affine.h"

namespace temper {
namespace {

// Three quarters of f16's range, for text that the check did not see.
constexpr float kLargestActivationInF16 = 49152;

}  // namespace

TypeChoice::TypeChoice(const ExportFormat& format, const std::string& given)
    : format_(format), type_(export_type(format.name, given)), given_(!given.empty()) {}

void TypeChoice::consider(const ModelSpec& model, bool quantizes) {
  const auto gets_mxfp4 = [&](const Module& module) {
    return gguf_type_for(type_.type, model.config, module) == DType::kMxfp4;
  };
  if (type_.type == DType::kMxfp4 && std::ranges::none_of(all_modules(model.config), gets_mxfp4))
    fail("--type {}: it puts only experts in MXFP4, and this model has none that fit; use q4_k_m",
         type_.name);
  const DType stored = model.weights->type_of(std::string(kEmbeddingModule) + ".weight");
  if (has_mlx_scales()) {
    // As among floats, a tune takes the finer type, and a conversion the model's own, as mlx_lm.convert does.
    const DType floats = model.adapter || stored == DType::kF16 ? DType::kF16 : DType::kBF16;
    set_scale_type(stored >= DType::kFirstMlx ? affine_format(stored).value().scale_type : floats);
  }
  if (!given_ && type_.type != DType::kF32) {
    const bool converts = !model.adapter && !quantizes && !stored_quantization(model) && is_float(stored);
    fidelity_ = converts ? Fidelity::kEveryBit : Fidelity::kSmallValues;
    if (converts) type_ = export_type(format_.name, std::string(name_of(stored)));
  }
  // Transformers, vLLM and mlx-lm compute in the type of the weights, where llama.cpp keeps its sums in f32.
  if (format_.is_folder && !format_.is_adapter && model.config.family.overflows_f16)
    avoid_f16("this family's activations can overflow in f16");
}

void TypeChoice::consider_activations(float largest) {
  if (!format_.is_adapter && largest > kLargestActivationInF16)
    avoid_f16(fmt::format("activations reach {:.0f}, and f16 ends at 65504", largest));
}

void TypeChoice::set_scale_type(DType type) {
  AffineFormat format = affine_format(type_.type).value();
  format.scale_type = type;
  type_.type = mlx_type_for(format).value();
}

bool TypeChoice::widen_scales(const std::string& reason) {
  if (!has_mlx_scales() || affine_format(type_.type).value().scale_type != DType::kF16) return false;
  set_scale_type(DType::kBF16);
  inform("The scales are bf16: {}", reason);
  return true;
}

void TypeChoice::avoid_f16(const std::string& reason) {
  if (widen_scales(reason)) return;
  if (type_.type != DType::kF16 || fidelity_ == Fidelity::kEveryBit) return;
  given_ ? warn("{}: --type bf16 has the range", reason) : change_to(DType::kBF16, reason);
}

void TypeChoice::widen(const std::string& reason) {
  if (widen_scales(reason)) return;
  if (given_) fail("{}: use --type bf16", reason);
  TEMPER_ASSERT(type_.type != DType::kF32);
  change_to(fidelity_ == Fidelity::kEveryBit ? DType::kF32 : DType::kBF16, reason);
}

bool TypeChoice::refine(const std::string& complaint) {
  if (given_ || type_.type == DType::kF32) return false;
  change_to(DType::kF32, fmt::format("in {} the export {}", type_.name, complaint));
  return true;
}

std::string TypeChoice::advice() const {
  if (type_.type == DType::kF32) return "f32 rounds nothing away, so measure again with --device cpu";
  const std::string_view finest = format_.is_mlx() ? "q8" : "q8_0";
  const bool has_finer = format_.name != "merged" && is_quantized(type_.type) && type_.name != finest;
  return fmt::format("{}leave --type out for one that keeps the model",
                     has_finer ? fmt::format("try --type {}, or ", finest) : "");
}

void TypeChoice::change_to(DType type, const std::string& reason) {
  type_ = export_type(format_.name, std::string(name_of(type)));
  inform("The type is {}: {}", type_.name, reason);
}

}  // namespace temper
