#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/text/packing.h"
#include "models/language/files/model_source.h"
#include "models/language/model_spec.h"
#include "plan/plan.h"
#include "text/chat/codec.h"
#include "text/tokenizer/tokenizer.h"

// Whether an export keeps the tune: its loss on some rows, and how its tokenizer splits them.
namespace temper {

struct CheckRows {
  std::vector<Example> examples;
  bool held_out = true;  // or else they were trained on
};

// The rows that a run held out, read again as its record says; or, if those are too few to tell
// anything, a sample of the rows that it was trained on. Throws if the rows are gone or have changed.
CheckRows rows_to_check(const ModelSource& run);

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

// How an export's tokenizer departs from that of the training. The losses are over the same ids, so they
// would not show it.
struct SplitCheck {
  std::string complaint;   // a phrase, or empty if nothing differs
  bool is_common = false;  // ordinary text differs, and not only a rare spelling
};

SplitCheck compare_splits(const TextCodec& trained, const Tokenizer& exported,
                          const std::vector<Example>& rows);

}  // namespace temper
