#pragma once

#include <span>
#include <string_view>

namespace temper {

// What sets a family of decoders apart, beyond the numbers in its configuration.
struct Family {
  std::string_view model_type;    // in config.json
  std::string_view architecture;  // likewise
  std::string_view gguf_architecture;
  // A JSON object: Transformers' values for keys that a config leaves out. A feature that only some families
  // have, such as a window, is theirs if its key is here.
  std::string_view defaults;
  bool adjacent_in_gguf = false;   // GGUF orders the rows of Q and K for rotation in adjacent pairs
  bool qkv_bias = false;           // whatever the configuration says
  bool fused_projections = false;  // qkv_proj and gate_up_proj
  bool head_norms = false;         // on queries and keys
  bool output_norms = false;       // after attention and after the MLP, as well as before them
  bool norms_add_one = false;      // to their stored weights
  bool scaled_embeddings = false;  // by the root of the width
  bool overflows_f16 = false;      // its published models give infinities if they compute in f16
};

std::span<const Family> families();

}  // namespace temper
