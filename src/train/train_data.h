#pragma once

#include "data/dataset.h"
#include "data/packing.h"
#include "train/train_options.h"

namespace temper {

// Empty unless the whole text is a number. An empty text is 0.
std::optional<double> as_number(const std::string& text);

// The length at which rows are cut. Asking for more than the model's context gets a warning.
int64_t resolve_max_length(std::optional<int64_t> wanted, std::optional<int64_t> context);

// A run's rows, in two parts that point into it.
struct TrainData {
  TrainData(const TrainOptions& options, const TextCodec& codec, int64_t max_length);
  TrainData(const TrainData&) = delete;
  TrainData& operator=(const TrainData&) = delete;

  Json record(const TrainOptions& options) const;  // "data" in run.json

  Dataset main;
  Dataset separate;                // from --valid FILE, or a folder's validation files
  std::optional<Path> valid_file;  // the former
  Rows train;
  Rows valid;  // may be empty
};

// Stands for the rows' tokens and targets, whatever file or format they came from.
std::string fingerprint(const Rows& rows);

}  // namespace temper
