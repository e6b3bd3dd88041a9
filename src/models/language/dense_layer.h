#pragma once

#include "models/blocks/attention.h"
#include "models/blocks/gated_mlp.h"
#include "models/language/decoder_config.h"

namespace temper {

// Llama's layer under Llama's names, for a family to change before it takes the blocks.
class DenseLayer {
 public:
  DenseLayer(const DecoderConfig& config, int64_t index);

  // Modules of this layer, by their names within it in Hugging Face's checkpoints and in GGUF.
  Module norm(const char* name, const char* gguf_name, int64_t size) const;
  Module projection(const char* name, const char* gguf_name, int64_t out, int64_t in, bool bias,
                    GgufLayout::Output output = GgufLayout::Output::kOther) const;

  DenseLayer& add_head_norms();    // on queries and keys
  DenseLayer& add_output_norms();  // after attention and after the MLP, as well as before them

  Layer blocks() const;

  AttentionOptions attention;
  GatedMlpOptions mlp;

 private:
  const DecoderConfig& config_;
  int64_t index_;
};

}  // namespace temper
