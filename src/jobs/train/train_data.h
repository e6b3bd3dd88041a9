#pragma once

#include "base/non_copyable.h"
#include "data/text/dataset.h"
#include "data/text/equal_rows.h"
#include "options/train_options.h"

namespace temper {

// How a run reads its rows. `context` is the model's.
DatasetOptions dataset_options(const TrainOptions& options, std::optional<int64_t> context,
                               bool held_out = false);

// A run's rows, in a trained and a held-out part that point into its datasets.
struct TrainData : NonCopyable {
  TrainData(const TrainOptions& options, const TextCodec& codec, std::optional<int64_t> context);

  Json record(const TrainOptions& options) const;  // "data" in run.json

  Dataset main;
  Dataset separate;                // from --valid FILE, or a folder's validation files
  std::optional<Path> valid_file;  // FILE, in the first case
  Rows train;
  Rows valid;              // may be empty
  Overlap overlap;         // only with `separate`
  int64_t max_length = 0;  // --max-length, or else one that gives the same rows
  int64_t piece_length = 0;
};

// A digest of the rows' tokens and targets, whatever file or format they came from.
std::string fingerprint(const Rows& rows);

}  // namespace temper
