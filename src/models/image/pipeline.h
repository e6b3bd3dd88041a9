#pragma once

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

// Whether a folder or a Hugging Face id has a model_index.json. It downloads nothing, and asks the hub only
// about a model that is not cached. It fails only as finding any model by that id would: gated, unknown or
// out of reach.
bool is_pipeline(const std::string& model);

// A pipeline of another kind is refused by name. With ModelFiles::kTokenizer, no weights are downloaded.
Pipeline find_pipeline(const std::string& model, ModelFiles files);

// A file that exists, or "owner/name/path/in/the/repository", which is downloaded.
Path find_single_file(const std::string& name);

}  // namespace temper
