#include "jobs/export/type_choice.h"

#include <algorithm>

#include "base/log.h"
#include "models/language/decoder_config.h"
#include "models/language/gguf/gguf_writing.h"

namespace temper {
namespace {

// Three quarters of f16's range, for text that the check did not see.
constexpr float kLargestActivationInF16 = 49152;

}  // namespace

TypeChoice::TypeChoice(std::string format, const std::string& given)
    : format_(std::move(format)), type_(export_type(format_, given)), given_(!given.empty()) {}

void TypeChoice::consider(const ModelSpec& model, bool quantizes) {
  const auto gets_mxfp4 = [&](const Module& module) {
    return gguf_type_for(type_.type, model.config, module) == DType::kMxfp4;
  };
  if (type_.type == DType::kMxfp4 && std::ranges::none_of(all_modules(model.config), gets_mxfp4))
    fail("--type {}: it puts only experts in MXFP4, and this model has none that fit; use q4_k_m",
         type_.name);
  if (!given_ && type_.type != DType::kF32) {
    const DType stored = model.weights->type_of(std::string(kEmbeddingModule) + ".weight");
    const bool converts = !model.adapter && !quantizes && !stored_quantization(model) && is_float(stored);
    fidelity_ = converts ? Fidelity::kEveryBit : Fidelity::kSmallValues;
    if (converts) type_ = export_type(format_, std::string(name_of(stored)));
  }
  // Transformers and vLLM compute in the type of the weights, where llama.cpp keeps its sums in f32.
  if (format_ == "merged" && model.config.family.overflows_f16)
    avoid_f16("this family's activations can overflow in f16");
}

void TypeChoice::consider_activations(float largest) {
  if (format_ != "gguf-lora" && largest > kLargestActivationInF16)
    avoid_f16(fmt::format("activations reach {:.0f}, and f16 ends at 65504", largest));
}

void TypeChoice::avoid_f16(const std::string& reason) {
  if (type_.type != DType::kF16 || fidelity_ == Fidelity::kEveryBit) return;
  given_ ? warn("{}: --type bf16 has the range", reason) : change_to(DType::kBF16, reason);
}

void TypeChoice::widen(const std::string& reason) {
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
  const bool has_q8 = format_ == "gguf" && is_quantized(type_.type) && type_.type != DType::kQ80;
  return fmt::format("{}leave --type out for one that keeps the model", has_q8 ? "try --type q8_0, or " : "");
}

void TypeChoice::change_to(DType type, const std::string& reason) {
  type_ = export_type(format_, std::string(name_of(type)));
  inform("The type is {}: {}", type_.name, reason);
}

}  // namespace temper
