#pragma once

#include <cstdint>
#include <vector>

#include "base/files.h"
#include "base/json_fwd.h"
#include "models/language/families.h"
#include "models/language/rope_table.h"
#include "ops/ops.h"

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

  Family family = families().front();
  ops::Activation activation = ops::Activation::kSilu;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  int64_t unrotated_size = 0;  // the last values of a head, which RoPE leaves alone
  double query_scalar = 0;     // scores are divided by its root; 0 for the head size
  float attention_cap = 0;     // soft caps, or 0
  float logit_cap = 0;
  int64_t window = 0;                     // the keys that a windowed layer's query sees, its own included
  std::vector<bool> windowed;             // for each layer, or empty for none
  std::vector<bool> unrotated;            // likewise: layers without RoPE
  std::optional<RopeConfig> window_rope;  // for windowed layers, if theirs differs
  bool multimodal = false;                // the decoder is the language part of a checkpoint that also sees
  int64_t stored_vocabulary = 0;          // the base's own, where `vocabulary` is an adapter's; else 0

  int64_t rotated_size() const { return head_size - unrotated_size; }
  bool is_windowed(int64_t layer) const { return !windowed.empty() && windowed[layer]; }
  bool is_rotated(int64_t layer) const { return unrotated.empty() || !unrotated[layer]; }
};

// A model folder's config.json, or its params.json if it has only that: then it is in Meta's layout.
Path config_file(const Path& folder);

// Reads a config.json of Transformers 4 or 5, or Meta's params.json. An architecture or a setting that the
// decoder lacks is an Error.
DecoderConfig read_decoder_config(const Path& file);
// The same for the contents of a config.json. `source` names it in messages.
DecoderConfig parse_decoder_config(const Json& json, const std::string& source);

// The part of a config.json that describes the decoder, as a text-only model's would: all of it, unless the
// checkpoint is multimodal.
Json text_config_of(const Json& json, const std::string& source);

// The context length alone, of a model of any architecture, if the file is there and states it.
std::optional<int64_t> stated_context(const Path& file);

}  // namespace temper
