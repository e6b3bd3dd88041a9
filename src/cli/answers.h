#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "infer/text/generator.h"
#include "text/chat/codec.h"

// What `generate`, `chat` and the Python package's models share.
namespace temper::cli {

// For one answer at a time.
Generator load_generator(Backend& backend, const ModelSpec& model, const ModelSource& source,
                         const TextCodec& codec, const GenerateOptions& options, int64_t context,
                         const char* context_option);

// Sets `options.raw` if the model has no chat template.
std::vector<int32_t> encode_prompt(GenerateOptions& options, const TextCodec& codec);

void check_prompt_fits(const std::vector<int32_t>& prompt, int64_t context);

// Streams the reply to standard output, or prints it as one line of JSON. Ctrl-C cuts it short, as does a
// false from `on_text`. Each turn of a conversation draws other numbers.
GenerationEvent answer(Engine& engine, const std::vector<int32_t>& prompt, const GenerateOptions& options,
                       uint64_t turn, bool json,
                       const std::function<bool(const std::string&)>& on_text = nullptr);

}  // namespace temper::cli
