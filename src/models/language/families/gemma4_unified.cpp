// Gemma 4's 12B, which has no per-layer inputs and no experts. Its GGUF files are read as Gemma 4's.

#include "base/json.h"
#include "models/language/config_reader.h"

namespace temper::gemma4_unified {
namespace {

void read(ConfigReader& reader) {
  reader.fields.require("hidden_size_per_layer_input", 0);
  reader.fields.require("enable_moe_block", false);
  gemma4::family().read(reader);
}

}  // namespace

Family family() {
  Family unified = gemma4::family();
  static const std::string defaults = changed_defaults(
      unified,
      R"({"hidden_size_per_layer_input": 0, "max_position_embeddings": 262144, "sliding_window": 1024})");
  unified.model_type = "gemma4_unified_text";
  unified.architecture = "Gemma4UnifiedForCausalLM";
  unified.defaults = defaults;
  unified.read = read;
  unified.gguf.is_read = false;
  unified.mlx.always_wrapped = true;
  unified.multimodal_type = "gemma4_unified";
  return unified;
}

}  // namespace temper::gemma4_unified
