#pragma once

#include "data/text/dataset.h"
#include "models/language/files/model_source.h"
#include "options/model_options.h"
#include "text/chat/codec.h"

// Using a tune as it was trained: what its folder says about its text and its base.
namespace temper {

// Whether the codec's tokenizer is an adapter's, and not its base's.
bool has_own_tokenizer(const TextCodec& codec);

// The keys of run.json that RunRecord::Text reads, once `codec` has read the rows to train on.
Json text_record(const TextCodec& codec, const Dataset& rows);

// The model's codec, with its adapter's tokenizer and template, and with its run's text options where `given`
// has none. Codecs that are opened with one `cache` share their vocabulary.
TextCodec open_codec(const ModelSource& source, const TextOptions& given = {},
                     TokenizerCache* cache = nullptr);

// What --quantize means for a model: `flag` is its value, or empty for the default, which is what the run of
// `source` was trained with. Weights that are stored quantised stay as they are, with a line that says so.
std::optional<DType> resolve_quantization(const std::string& flag, const ModelSource& source,
                                          const ModelSpec& model);

// The plan's options, with --quantize resolved in that way.
PlanOptions plan_options(const ModelOptions& options, const ModelSource& source, const ModelSpec& model);

// What --quantize means for weights that are stored as floats. `run` may be null.
std::optional<DType> quantization_of(const std::string& flag, const RunRecord* run);

}  // namespace temper
