#pragma once

#include "data/text/packing.h"
#include "models/language/model_spec.h"
#include "text/chat/codec.h"

// The embeddings and the head, where training has to look into them.
namespace temper {

// Makes the spec's adapter replace the two tables, starting from the base's values. With `shapes_only` no
// value is read, and the adapter serves only for planning.
void add_tables_to_adapter(ModelSpec& model, bool shapes_only);

// A base model often has rows for a chat's tokens that it never trained, and LoRA cannot tell tokens with the
// same row apart. Such tokens in `rows` are an Error that names them, unless `allowed`. A row that is only
// near zero gets a warning. Tables that the adapter replaces are not looked at.
void check_for_untrained_tokens(ModelSpec& model, const Rows& rows, const TextCodec& codec, bool allowed);

}  // namespace temper
