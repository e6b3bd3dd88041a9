#pragma once

#include <string>

#include "checkpoints/merged_tensor.h"
#include "models/language/model_spec.h"
#include "quant/type_choices.h"

namespace temper {

// The type of an export: that of --type, or else the smallest floating-point one that keeps the model. Each
// step away from the usual default gets a line.
class TypeChoice {
 public:
  TypeChoice(std::string format, const std::string& given);

  const ExportType& current() const { return type_; }
  bool is_given() const { return given_; }
  Fidelity fidelity() const { return fidelity_; }

  // Before the first try. `quantizes` says that the projections will be quantised and decoded.
  void consider(const ModelSpec& model, bool quantizes);
  void consider_activations(float largest);

  // After a NarrowTypeError. For a given type, it is an Error with the way out.
  void widen(const std::string& reason);
  // After a try that did not keep the tune. False if the type stays.
  bool refine(const std::string& complaint);
  // What to do about a complaint where it stays.
  std::string advice() const;

 private:
  void avoid_f16(const std::string& reason);
  void change_to(DType type, const std::string& reason);

  std::string format_;
  ExportType type_;
  bool given_;
  Fidelity fidelity_ = Fidelity::kLargeValues;
};

}  // namespace temper
