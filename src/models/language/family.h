#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "checkpoints/module.h"

namespace temper {

struct DecoderConfig;
class ConfigReader;
class GgufConfigReader;
class GgufKeys;

// What llama.cpp's code for an architecture fixes, and so what a GGUF file of it can and cannot say.
struct GgufArchitecture {
  enum class SoftCap { kNever, kOptional, kAlways };

  std::string_view name;
  bool is_read = true;         // false for a family whose files are read as another's
  bool adjacent_rope = false;  // see GgufLayout::adjacent_head_size
  bool gelu = false;           // rather than SiLU
  bool untied_head = true;
  bool output_biases = false;  // after attention, and in the MLP
  bool any_head_size = true;   // rather than only the width over the heads
  SoftCap attention_cap = SoftCap::kNever;
  SoftCap logit_cap = SoftCap::kNever;
  // With this many layers, scores are scaled as if heads were of the width over the heads.
  int64_t layers_of_wide_scale = 0;
  bool own_scale = false;      // or else they are scaled as the model has it, by a key or by the code
  bool fused_experts = false;  // gate and up are one tensor
  std::string_view final_norm = "output_norm";
  // Of the keys that make another kind of model than a dense decoder, those that this one has.
  std::vector<std::string_view> own_keys;

  bool partial_rope = false;
  bool long_rope = false;  // which is also whether RoPE's divisors are read from tensors
  bool llama3_rope = false;
  bool any_yarn = false;         // llama.cpp runs the model although it always rounds the ends of YaRN's ramp
  int64_t unrotated_period = 0;  // the last of every so many layers has no RoPE
  bool windows = false;          // in all layers but the last of each period
  bool window_theta = false;     // the windowed layers' RoPE has a theta of its own, and no scaling

  bool window_list = false;      // or in any layers, which `write` lists
  bool per_layer_sizes = false;  // the numbers of KV heads and the MLPs' widths may be lists

  // All optional. The keys beyond those that every architecture has, in and out.
  void (*read)(GgufConfigReader&) = nullptr;
  void (*write)(const DecoderConfig&, GgufKeys&) = nullptr;
  // What else llama.cpp would compute otherwise, as a phrase, or nothing.
  std::string_view (*obstacle)(const DecoderConfig&) = nullptr;
  // Changes a config.json to have a window in every layer, which llama.cpp ignores. False if it cannot.
  bool (*take_window)(Json& config, int64_t window) = nullptr;
  // Whether llama-quantize takes the model for one of the 70Bs, whose values get a fifth bit.
  bool (*is_70b)(const DecoderConfig&) = nullptr;
  // Why Ollama would compute another model where llama.cpp does not, as a phrase, or nothing.
  std::string_view (*ollama_obstacle)(const DecoderConfig&) = nullptr;
};

// What mlx-lm's code for a family fixes, and which keys of config.json it reads.
struct MlxArchitecture {
  enum class Windows {
    kIgnored,
    kListed,  // in "layer_types", as long as some layer has none
    kOwn,     // as `write` states them
  };
  enum class Gelu { kNo, kExact, kTanh };

  std::string_view experts = "switch_mlp";  // as in MlxNames
  bool always_wrapped = false;              // it has no class for the decoder alone
  Gelu gelu = Gelu::kNo;                    // rather than SiLU
  bool untied_head = true;
  bool attention_biases = false;  // on all four projections
  bool any_head_size = true;      // rather than only the width over the heads
  Windows windows = Windows::kIgnored;
  bool scaled_rope = true;  // in any way but LongRoPE
  bool long_rope = false;
  bool any_yarn = false;         // as in GgufArchitecture
  bool rope_parameters = false;  // it reads that key of Transformers 5

  // Both optional. States the keys beyond those that every family has.
  void (*write)(const DecoderConfig&, Json& settings) = nullptr;
  // What else mlx-lm would compute otherwise, as a phrase, or nothing.
  std::string_view (*obstacle)(const DecoderConfig&) = nullptr;
};

// A family of decoders. Each is the file families/NAME.cpp, which defines `Family NAME::family()`; the build
// finds it there. No code outside that file asks for a family's name.
struct Family {
  std::string_view model_type;    // in config.json
  std::string_view architecture;  // in config.json
  std::string_view defaults;      // a JSON object: Transformers' values for keys that a config leaves out
  // Reads the keys beyond those that every family has, and says how its layers are made.
  void (*read)(ConfigReader&) = nullptr;
  GgufArchitecture gguf;
  MlxArchitecture mlx;
  bool overflows_f16 = false;  // its published models give infinities if they compute in f16

  // For checkpoints that also see: their model_type, and the prefixes of the tensors that are left out.
  std::string_view multimodal_type;
  bool always_multimodal = false;  // as published, and so is the original of any GGUF file
  std::vector<std::string_view> vision_prefixes;

  std::string_view final_norm = kFinalNormModule;
  // Optional. Whether a tensor that checkpoints or GGUF files hold plays no part in the model.
  bool (*is_unused)(const DecoderConfig&, std::string_view name) = nullptr;
};

std::span<const Family> families();

// Another family's defaults, with those of a JSON object in their place.
std::string changed_defaults(const Family& other, std::string_view changes);

// The build writes TEMPER_FAMILIES(X) as X(NAME) for each file in families/.
#include "embedded/families.inc"
#define TEMPER_DECLARE_FAMILY(name) \
  namespace name {                  \
  Family family();                  \
  }
TEMPER_FAMILIES(TEMPER_DECLARE_FAMILY)

}  // namespace temper
