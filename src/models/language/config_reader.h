#pragma once

#include <functional>
#include <set>
#include <string>

#include "base/json_fields.h"
#include "models/language/decoder_config.h"

namespace temper {

// Reads a config.json of Transformers 4 or 5. An architecture or a setting that the decoder lacks is an
// Error, which names `source`.
DecoderConfig parse_decoder_config(const Json& json, const std::string& source);

// The part of a config.json that describes the decoder, as a text-only model's would: all of it, unless the
// checkpoint is multimodal.
Json text_config_of(const Json& json, const std::string& source);

// A text-only model's config.json, with Transformers' values for the keys that it leaves out.
Json with_defaults(Json json, const Family& family);

// As "rope_scaling" has it.
Json llama3_scaling_json(const Llama3Scaling& scaling);

// An Error unless the attention kernels can take heads of this size.
void check_head_size(int64_t size, const std::string& source, int64_t rotated_size = 0);

// What Family::read is given: a config.json with the family's defaults, whose sizes are in `config` already.
// Afterwards, a key that may change the mathematics is refused unless the family has claimed it, since
// Transformers would ignore what the configuration's author may have meant.
class ConfigReader {
 public:
  using LayerTest = std::function<bool(int64_t layer)>;

  ConfigReader(const JsonFields& fields, DecoderConfig& config) : fields(fields), config(config) {}

  // Returns `key`, as in fields.count(claim("num_experts")).
  const char* claim(const char* key) {
    claimed_.emplace(key);
    return key;
  }

  // The same for a key that changes nothing, or whose meaning the family has put into `config` already.
  const char* accept(const char* key) {
    accepted_.emplace(key);
    return claim(key);
  }

  bool is_claimed(const std::string& key) const { return claimed_.contains(key); }

  // All of these claim their keys.
  double positive_or_zero(const char* key);
  void read_activation(const char* key);
  void read_attention_bias();
  // For a family that has YaRN in Transformers unless its file says otherwise.
  void expect_stated_rope() const;
  // The number of experts is under "num_experts" or "num_local_experts".
  void read_experts(const char* used_key, const char* width_key);
  // For each layer, whether the list under `key` holds `yes` rather than `no`.
  std::vector<bool> layer_list(const char* key, const Json& yes, const Json& no);
  // Which layers "layer_types" calls `name` rather than full attention, or else `by_default` does.
  void read_recurrent_layers(const char* name, const LayerTest& by_default);
  // "sliding_window", for the layers that "layer_types" names, or else `by_default` does.
  void read_windows(const LayerTest& by_default, bool switched_on = true);
  // Qwen's form: "use_sliding_window", and the layers from "max_window_layers" on.
  void read_late_windows();
  // Call once the windows are read. Only a family that has claimed "partial_rotary_factor" may rotate part of
  // a head.
  void read_rope();

  // An Error for a key of `given`, the config.json without the family's defaults, that may change the
  // mathematics and is not claimed. The family's own keys go into DecoderConfig::family_settings.
  void settle_claims(const Json& given);

  const JsonFields& fields;
  DecoderConfig& config;
  bool has_head_norms = false;  // claims the keys that say so, which go by several names

 private:
  std::set<std::string> claimed_, accepted_;
};

}  // namespace temper
