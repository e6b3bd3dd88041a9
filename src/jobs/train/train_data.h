#pragma once

#include "base/non_copyable.h"
#include "data/text/dataset.h"
#include "data/text/equal_rows.h"
#include "data/text/packing.h"
#include "models/language/model_spec.h"
#include "options/train_options.h"
#include "text/chat/codec.h"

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
  TextOptions text;  // the codec's
};

// A digest of the rows' tokens and targets, whatever file or format they came from.
std::string fingerprint(const Rows& rows);

// The embeddings and the head, where training has to look into them.

// Makes the spec's adapter replace the two tables, starting from the base's values. With `shapes_only` no
// value is read, and the adapter serves only for planning.
void add_tables_to_adapter(ModelSpec& model, bool shapes_only);

// A base model often has rows for a chat's tokens that it never trained, and LoRA cannot tell tokens with the
// same row apart. Such tokens in `rows` are an Error that names them, unless `allowed`. A row that is only
// near zero gets a warning. Tables that the adapter replaces are not looked at.
void check_for_untrained_tokens(ModelSpec& model, const Rows& rows, const TextCodec& codec, bool allowed);

}  // namespace temper
