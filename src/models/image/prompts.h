#pragma once

#include <functional>
#include <span>

#include "backend/backend.h"
#include "models/image/lora_file.h"
#include "models/image/pipeline.h"

namespace temper {

// What a pipeline's text encoders make of a prompt, in the backend's activation type.
struct EncodedPrompt {
  HostTensor tokens;  // [tokens, width]
  HostTensor pooled;  // [1, width], for FLUX alone
};

// Calls `take` for each prompt in order. `length` is diffusers' max_sequence_length: a prompt that is cut
// gets a warning. The device holds one layer at a time, and nothing afterwards. A prompt's
// result does not depend on the other prompts. `clip` is as in TextLoras.
void encode_prompts(Backend& backend, const Pipeline& pipeline, std::span<const std::string> prompts,
                    int64_t length, const std::function<void(size_t, EncodedPrompt)>& take,
                    const LoraUpdates& clip = {});

// Each prompt's number of rows in EncodedPrompt::tokens. It needs no weights.
std::vector<int64_t> count_prompt_tokens(const Pipeline& pipeline, std::span<const std::string> prompts,
                                         int64_t length);

}  // namespace temper
