// Transformers 4 has "rope_theta" and "rope_scaling". Transformers 5 has both in "rope_parameters", which may
// hold an object for each kind of layer.

#include "models/language/config_reader.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"

namespace temper {
namespace {

struct ScalingReader {
  const JsonFields& top;
  const JsonFields& fields;
  const DecoderConfig& config;

  RopeConfig read(double theta) const {
    RopeConfig rope{fields.positive("rope_theta", theta)};
    const std::string type = fields.text("rope_type", fields.text("type", "default"));
    // Phi-3's first configurations gave LongRoPE these other names.
    if (type == "longrope" || type == "su" || (type == "yarn" && fields.find("long_factor") != nullptr)) {
      read_long_rope(rope);
    } else if (type == "yarn") {
      read_yarn(rope);
    } else if (type == "llama3") {
      read_llama3(rope);
    } else if (type == "linear") {
      rope.linear_factor = fields.positive("factor");
    } else if (type == "proportional") {
      read_proportional(rope);
    } else if (type != "default") {
      fail("{}: unknown RoPE type {}: Temper has default, linear, llama3, yarn, longrope and proportional",
           top.source(), to_text(type));
    } else if (fields.positive("factor", 1) != 1) {
      fields.reject("rope_type", "the kind of scaling that \"factor\" is for");
    }
    return rope;
  }

  int64_t original_context() const {
    constexpr const char* kKey = "original_max_position_embeddings";
    return top.count(kKey, fields.count(kKey, config.context));
  }

  double factor() const {
    return fields.positive("factor",
                           static_cast<double>(config.context) / static_cast<double>(original_context()));
  }

  // The first pairs turn as they would with the whole head rotated, and the others stay.
  void read_proportional(RopeConfig& rope) const {
    const double share = fields.number("partial_rotary_factor", 0, 1).value_or(1);
    rope.linear_factor = fields.positive("factor", 1);
    rope.divisors.assign(static_cast<size_t>(share * static_cast<double>(config.head_size)) / 2, 1);
    rope.divisors.resize(config.head_size / 2, kUnturnedDivisor);
  }

  void read_llama3(RopeConfig& rope) const {
    rope.llama3 = {fields.positive("factor"), fields.positive("low_freq_factor"),
                   fields.positive("high_freq_factor"), original_context()};
    if (rope.llama3->high_frequency_factor <= rope.llama3->low_frequency_factor)
      fields.reject("high_freq_factor", "above low_freq_factor");
  }

  void read_yarn(RopeConfig& rope) const {
    if (rope.theta <= 1) fields.reject("rope_theta", "above 1");
    rope.yarn = {factor(), original_context(), fields.positive("beta_fast", 32),
                 fields.positive("beta_slow", 1), fields.flag("truncate", true)};
    const auto grown = [&](double by) { return 1 + 0.1 * by * std::log(std::max(factor(), 1.0)); };
    const bool has_ratio = fields.find("mscale") != nullptr && fields.find("mscale_all_dim") != nullptr;
    rope.magnitude = fields.positive(
        "attention_factor",
        has_ratio ? grown(fields.positive("mscale")) / grown(fields.positive("mscale_all_dim")) : grown(1));
  }

  void read_long_rope(RopeConfig& rope) const {
    rope.divisors = divisors("short_factor");
    rope.long_rope = {divisors("long_factor"), original_context()};
    if (original_context() < 2) fields.reject("original_max_position_embeddings", "2 or more");
    rope.magnitude = fields.positive(
        "attention_factor",
        std::sqrt(1 + std::log(std::max(factor(), 1.0)) / std::log(static_cast<double>(original_context()))));
  }

  std::vector<float> divisors(const char* key) const {
    const int64_t pairs = config.rotated_size() / 2;
    const Json* list = fields.find(key);
    if (list == nullptr || !list->is_array() || std::ssize(*list) != pairs ||
        !std::all_of(list->begin(), list->end(),
                     [](const Json& each) { return each.is_number() && each > 0; }))
      fields.reject(key, fmt::format("a list of {} positive numbers", pairs));
    return list->get<std::vector<float>>();
  }
};

void read_rotated_size(const JsonFields& top, const JsonFields& fields, bool partial, DecoderConfig& config) {
  constexpr const char* kKey = "partial_rotary_factor";
  if (fields.text("rope_type", "") == "proportional") return;
  if (!partial) return fields.require(kKey, 1);
  const double share = fields.positive(kKey, top.positive(kKey, 1));
  const auto rotated = static_cast<int64_t>(static_cast<double>(config.head_size) * std::min(share, 1.0));
  if (share > 1 || (share < 1 && (rotated < 2 || rotated % 2 != 0)))
    fail("{}: {} must leave an even part of a head of {}, but is {}", top.source(), to_text(kKey),
         config.head_size, share);
  config.unrotated_size = config.head_size - rotated;
}

// "rope_scaling" replaces all of "rope_parameters", and Transformers then falls back to its default theta
// unsaid. Adding YaRN as a model's card says, to a file that Transformers 5 has saved, does just that.
void refuse_lost_theta(const JsonFields& top, double theta) {
  const std::optional<JsonFields> replaced = top.object("rope_parameters");
  if (!replaced) return;
  const double stated = replaced->object("full_attention").value_or(*replaced).positive("rope_theta", theta);
  if (stated != theta) {
    fail(
        R"({}: "rope_scaling" hides the rope_theta of {} in "rope_parameters"; move its keys into the latter)",
        top.source(), stated);
  }
}

}  // namespace

Json llama3_scaling_json(const Llama3Scaling& scaling) {
  return {{"rope_type", "llama3"},
          {"factor", scaling.factor},
          {"low_freq_factor", scaling.low_frequency_factor},
          {"high_freq_factor", scaling.high_frequency_factor},
          {"original_max_position_embeddings", scaling.original_context}};
}

void ConfigReader::read_rope() {
  claim("rope_parameters");
  const Json none = Json::object();
  const JsonFields unscaled(none, fields.source());
  const JsonFields given =
      fields.object("rope_scaling").value_or(fields.object("rope_parameters").value_or(unscaled));
  const JsonFields of_full = given.object("full_attention").value_or(given);
  read_rotated_size(fields, of_full, is_claimed("partial_rotary_factor"), config);
  const double theta = fields.positive("rope_theta", 10000);
  config.rope = ScalingReader{fields, of_full, config}.read(theta);
  refuse_lost_theta(fields, config.rope.theta);

  const std::optional<JsonFields> of_windowed = given.object("sliding_attention");
  if (config.window == 0 || (!of_windowed && fields.find("rope_local_base_freq") == nullptr)) return;
  const JsonFields local = of_windowed.value_or(unscaled);
  local.require("partial_rotary_factor", 1);
  config.window_rope =
      ScalingReader{fields, local, config}.read(fields.positive("rope_local_base_freq", theta));
  if (config.rope.long_rope || config.window_rope->long_rope)
    fail("{}: LongRoPE must be the same for all layers", fields.source());
}

}  // namespace temper
