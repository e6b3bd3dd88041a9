#pragma once

#include <span>
#include <string>

#include "hub/hub.h"
#include "models/image/image_family.h"

namespace temper {

// An image model's folder, in diffusers' layout.
struct Pipeline {
  const ImageFamily* family = nullptr;
  Path folder;
  std::string name;      // how to find it again: an absolute path or a Hugging Face id
  std::string revision;  // with an id, its commit

  // `name`, or the id where that is a snapshot in Hugging Face's cache.
  std::string known_as() const;
};

// A pipeline of another kind is refused by name. With ModelFiles::kTokenizer, no weights are downloaded.
Pipeline find_pipeline(const std::string& model, ModelFiles files);

// Calls `take` for each prompt in order. `length` is diffusers' max_sequence_length: a prompt that is cut
// gets a warning. The device holds one layer at a time, and nothing afterwards. A prompt's
// result does not depend on the other prompts. `clip` is as in TextLoras.
inline void encode_prompts(Backend& backend, const Pipeline& pipeline, std::span<const std::string> prompts,
                           int64_t length, const TakePrompt& take, const LoraUpdates& clip = {}) {
  pipeline.family->encode_prompts(backend, pipeline.folder, prompts, length, take, clip);
  backend.release_workspace();
}

// Each prompt's number of rows in EncodedPrompt::tokens. It needs no weights.
inline std::vector<int64_t> count_prompt_tokens(const Pipeline& pipeline,
                                                std::span<const std::string> prompts, int64_t length) {
  return pipeline.family->count_prompt_tokens(pipeline.folder, prompts, length);
}

}  // namespace temper
