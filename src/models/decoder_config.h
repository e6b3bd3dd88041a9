#pragma once

#include <cstdint>

#include "base/files.h"
#include "models/rope_table.h"

namespace temper {

constexpr int64_t kMaxLayers = 1024;

struct DecoderConfig {
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t mlp_width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t context = 0;  // the longest sequence that the model was made for
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  RopeConfig rope;
};

// A model folder's config.json, or its params.json if it has only that: then it is in Meta's layout.
Path config_file(const Path& folder);

// Reads a config.json of Transformers 4 or 5, or Meta's params.json. An architecture or a setting that the
// decoder lacks is an Error.
DecoderConfig read_decoder_config(const Path& file);

// The context length alone, of a model of any architecture, if the file is there and states it.
std::optional<int64_t> stated_context(const Path& file);

}  // namespace temper
