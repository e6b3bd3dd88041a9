#pragma once

#include <functional>
#include <string>

#include "infer/text/engine.h"

namespace temper {

// Adds a later event of the same request to those so far.
void append(GenerationEvent& whole, const GenerationEvent& next);

// Runs one request on an idle engine, and gives its events joined. `on_text` is called after each step, with
// text that may be empty; returning false cancels the request. Ending::kNotFinite is an Error.
GenerationEvent generate_reply(Engine& engine, GenerationRequest request,
                               const std::function<bool(const std::string&)>& on_text = nullptr);

}  // namespace temper
