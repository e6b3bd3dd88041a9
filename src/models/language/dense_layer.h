#pragma once

#include "models/blocks/attention.h"
#include "models/blocks/experts.h"
#include "models/blocks/gated_mlp.h"
#include "models/language/decoder_config.h"

namespace temper {

// Llama's layer under Llama's names, for a family to change before it takes the blocks.
class DenseLayer {
 public:
  DenseLayer(const DecoderConfig& config, int64_t index);

  // Modules of this layer, by their names within it in Hugging Face's checkpoints and in GGUF.
  Module norm(const std::string& name, const std::string& gguf_name, int64_t size) const;
  // A tensor without ".weight", under its whole name in GGUF.
  Module parameter(const char* name, const char* gguf_name, int64_t size) const;
  Module projection(const std::string& name, const std::string& gguf_name, int64_t out, int64_t in, bool bias,
                    GgufLayout::Output output = GgufLayout::Output::kOther) const;

  // A gated MLP of this width, with `gguf_ending` after GGUF's names.
  GatedMlpOptions mlp_at(const std::string& path, int64_t width, const std::string& gguf_ending = "") const;
  // The configuration's experts under `path`, after the MLP's norm.
  ExpertsOptions experts_at(const std::string& path, const char* router) const;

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
