#pragma once

#include <string>

#include "base/json_fwd.h"
#include "checkpoints/mlx_adapter.h"
#include "models/language/decoder_config.h"

// A model as mlx-lm has it. mlx-lm has defaults of its own and ignores many keys of config.json, so a model
// that it loads without complaint may be another.
namespace temper {

// The paths are those that mlx-lm gives the same checkpoint or, for a GGUF file, its original.
MlxBase mlx_base(const DecoderConfig& config);

// What mlx-lm would refuse or compute otherwise, as a phrase, or nothing. The next two do not count.
std::string mlx_obstacle(const DecoderConfig& config);

// The window that mlx-lm would not apply, if a text can be longer.
std::optional<int64_t> window_that_mlx_lacks(const DecoderConfig& config);

// The original context, if the model has other factors of LongRoPE within it. mlx-lm takes the long ones for
// all texts.
std::optional<int64_t> short_context_that_mlx_lacks(const DecoderConfig& config);

// A text-only model's config.json, with all that mlx-lm reads stated under the keys that it reads. With
// `short_factors`, those of LongRoPE take the long ones' place. An Error if the keys cannot say it all.
Json mlx_settings(const Json& settings, bool short_factors);

// The same for mlx-lm's class that holds such a decoder, in a model that also sees.
Json wrapped_mlx_settings(const Json& settings, const Family& family);

// Whether mlx-lm is sure to find the model's class, its RoPE and its head in a config.json as that is.
bool mlx_reads(const Json& json, const DecoderConfig& config);

// For MlxArchitecture::write.

// A RoPE's theta and scaling as one object.
Json mlx_rope_parameters(const RopeConfig& rope);
// Puts "rope_parameters" in the place of "rope_theta" and "rope_scaling".
void state_rope_parameters(Json parameters, Json& settings);
Json windowed_layer_types(const DecoderConfig& config);

}  // namespace temper
