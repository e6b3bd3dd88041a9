#pragma once

#include <fstream>

#include "base/files.h"
#include "base/json_fwd.h"
#include "models/model_source.h"
#include "text/codec.h"

namespace temper {

constexpr int kRunFormatVersion = 1;

// The base model's codec. If the model's adapter was trained with another chat template, a warning says so.
TextCodec open_codec(const ModelSource& source);

// What --quantize means for a model: `flag` is its value, or empty for the default, which is what the run of
// `source` was trained with. Weights that are stored quantised stay as they are, with a line that says so.
std::optional<DType> resolve_quantization(const std::string& flag, const ModelSource& source,
                                          const Blueprint& model);

// What a training run leaves behind; docs/training.md describes the files.
class RunFolder {
 public:
  // Throws unless a run may be written there. Nothing is touched yet.
  RunFolder(Path path, bool overwrite);

  // The files of an earlier run stay as they are until finish().
  void start();
  void add_metrics(const Json& line);
  void finish(const Adapter& adapter, const Json& record);

 private:
  Path path_;
  Path metrics_path_;
  std::ofstream metrics_;
};

}  // namespace temper
