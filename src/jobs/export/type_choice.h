#pragma once

#include <string>

#include "checkpoints/merged_tensor.h"
#include "models/language/model_spec.h"
#include "quant/type_choices.h"

namespace temper {

// The type of an export: that of --type, or else the smallest floating-point one that keeps the model. Each
// change from the usual default is logged with its reason.
class TypeChoice {
 public:
  TypeChoice(const ExportFormat& format, const std::string& given);

  const ExportType& current() const { return type_; }
  bool is_given() const { return given_; }
  Fidelity fidelity() const { return fidelity_; }

  // Call before the first export. `quantizes` says that the projections will be quantised and decoded.
  void consider(const ModelSpec& model, bool quantizes);
  void consider_activations(float largest);

  // Takes a wider type after a NarrowTypeError. If --type was given, an Error that suggests bf16.
  void widen(const std::string& reason);
  // Takes f32 after an export that lost the tune. False if the type cannot change.
  bool refine(const std::string& complaint);
  // What the user can do when refine() gives false.
  std::string advice() const;

 private:
  bool has_mlx_scales() const { return format_.is_mlx() && is_quantized(type_.type); }
  void set_scale_type(DType type);
  bool widen_scales(const std::string& reason);  // false unless there are such, of f16
  void avoid_f16(const std::string& reason);
  void change_to(DType type, const std::string& reason);

  ExportFormat format_;
  ExportType type_;
  bool given_;
  Fidelity fidelity_ = Fidelity::kLargeValues;
};

}  // namespace temper
