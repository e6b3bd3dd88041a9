#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/devices/devices.h"
#include "data/read_options.h"
#include "plan/plan.h"
#include "text/text_options.h"

namespace temper {

// `temper export`, as docs/export.md describes it.
struct ExportOptions {
  std::string model;
  std::string adapter;
  std::string output;
  std::string format;    // "merged", "gguf" or "gguf-lora"
  std::string type;      // empty for the format's default
  std::string quantize;  // the base, before the merge; empty for as in training
  TextOptions text;
  bool overwrite = false;
  int64_t shard_bytes = 5'000'000'000;

  bool check = true;
  std::string valid;  // a dataset, in place of the run's held-out rows
  std::optional<int64_t> max_length;
  ReadOptions read;
  PlanOptions plan;
  DeviceOptions device;
};

// Mean losses over the held-out rows' targets.
struct ExportCheck {
  int64_t rows = 0;
  int64_t tokens = 0;
  double base = 0;
  std::optional<double> with_adapter;
  double exported = 0;

  // The share of the adapter's gain that the export has, if there is a gain.
  std::optional<double> gain_kept() const;
  // A warning, if the export is much worse than what it was made from.
  std::string complaint() const;
};

struct ExportResult {
  std::string type;
  std::string base_type;  // "none", or how the projections were quantised under the adapter
  std::vector<Path> files;
  int64_t bytes = 0;
  int64_t adapted_tensors = 0;
  std::optional<ExportCheck> check;
};

// Empty after an interrupt, which like an Error leaves nothing written.
std::optional<ExportResult> export_model(const ExportOptions& options);

}  // namespace temper
