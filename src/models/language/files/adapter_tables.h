#pragma once

#include "models/language/model_spec.h"

// Adapters that bring embeddings or a head of their own.
namespace temper {

// A model's embeddings or head, which its weights will still hand out.
HostTensor peek_table(ModelSpec& model, const char* module);

// Gives the base's tables that many rows, as resize_token_embeddings() does before PEFT loads such an
// adapter. The adapter's rows for single tokens become whole frozen tables.
void fit_tables(ModelSpec& model, int64_t vocabulary);

}  // namespace temper
