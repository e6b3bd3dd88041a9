#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/devices/devices.h"
#include "data/files/read_options.h"
#include "infer/text/sampling_settings.h"
#include "jobs/export/export_check.h"
#include "plan/plan.h"
#include "text/chat/text_options.h"

namespace temper {

// `temper export`, as docs/export.md describes it.
struct ExportOptions {
  std::string model;
  std::string adapter;
  std::string output;
  std::string format;    // "merged", "gguf" or "gguf-lora"
  std::string type;      // empty for the smallest floating-point type that keeps the tune
  std::string quantize;  // the base, before the merge; empty for the originals, if they keep the tune
  std::optional<int64_t> context;  // that a GGUF file states
  TextOptions text;
  SamplingSettings sampling;
  bool overwrite = false;
  int64_t shard_bytes = 5'000'000'000;

  bool check = true;
  std::string valid;  // a dataset, in place of the run's held-out rows
  std::optional<int64_t> max_length;
  ReadOptions read;
  PlanOptions plan;
  DeviceOptions device;
};

struct ExportResult {
  std::string type;
  std::string base_type;  // "none", or how the projections were quantised under the adapter
  std::vector<Path> files;
  int64_t bytes = 0;
  int64_t adapted_tensors = 0;
  std::optional<ExportCheck> check;
  std::string warning;  // if the export does not keep the tune
};

// Empty after an interrupt, which like an Error leaves nothing written.
std::optional<ExportResult> export_model(const ExportOptions& options);

}  // namespace temper
