#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/text/packing.h"
#include "models/language/model_spec.h"
#include "plan/plan.h"

namespace temper {

// What one pass over the check's rows shows of a model.
struct Measurement {
  double loss = 0;                 // the mean over the targets
  std::vector<int32_t> likeliest;  // at each target's place
  float largest_activation = 0;    // in magnitude, over the first few hundred tokens
  bool in_bf16 = false;            // the device computes in bf16
};

// An interrupt (base/interrupt.h) gives a Measurement without any tokens.
Measurement measure(Backend& backend, const ModelSpec& model, const Rows& rows, const PlanOptions& options);

// An export beside what it was made from.
struct ExportCheck {
  int64_t rows = 0;
  int64_t tokens = 0;
  double base = 0;
  std::optional<double> with_adapter;
  double exported = 0;
  int64_t other_tokens = 0;  // where the likeliest token is not the adapter's or, without one, the base's
  bool held_out = true;      // or else the rows were trained on
  bool in_bf16 = false;      // as in Measurement

  double same_tokens() const { return 1 - static_cast<double>(other_tokens) / static_cast<double>(tokens); }
  // The share of the adapter's gain that the export has, if there is a gain.
  std::optional<double> gain_kept() const;
  // How the export falls short, as a phrase. Empty if it keeps the tune.
  std::string complaint() const;
};

}  // namespace temper
