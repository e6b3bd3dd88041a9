#pragma once

#include <optional>

#include "jobs/export/merged_model.h"
#include "jobs/export/usage.h"

// Exports for mlx-lm.
namespace temper {

// An Error unless mlx-lm can compute the merged model `config`. Where it differs only slightly or only for
// long texts, that is logged.
void check_fits_mlx(const ModelSource& source, const DecoderConfig& config, const TextCodec& codec);

// Whether a folder is to have LongRoPE's short factors for all texts, as mlx-lm takes only one set: if the
// context `wanted` or else the rows fit in the original one. A line says what that means.
bool takes_short_factors(const DecoderConfig& config, std::optional<int64_t> wanted, int64_t longest_row);

// Whether mlx-lm computes the base as Temper does from its own files. `stored` is their quantised type.
bool mlx_loads_base(const ModelSource& source, const DecoderConfig& config, std::optional<DType> stored);

struct MlxFolderOptions {
  DType type;  // a floating-point one, or one of MLX's, whose scales' type the other tensors get
  bool short_factors = false;
  int64_t shard_bytes = 0;
};

// The folder that mlx_lm.convert would make of the merged model.
void write_mlx_folder(const Path& folder, const ModelSource& source, MergedModel& model, const Usage& usage,
                      const MlxFolderOptions& options, const ExportProgress& progress);

}  // namespace temper
