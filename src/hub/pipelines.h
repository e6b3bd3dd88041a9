#pragma once

#include <functional>
#include <string>
#include <vector>

#include "hub/hub.h"

// Image models in diffusers' layout: an index, and a folder for each part.
namespace temper {

struct PipelinePart {
  enum class Kind { kScheduler, kTokenizer, kTransformersModel, kDiffusersModel };

  std::string folder;
  Kind kind;
};

// Reads an index's file, and returns the parts that are needed. Throws for a pipeline that Temper cannot run.
using PartsOfIndex = std::function<std::vector<PipelinePart>(const Path& index)>;

// Whether a folder or an id is an image model. The hub is asked only about a model whose cached files do not
// tell. An Error here is one that locate_model and locate_pipeline would both meet.
bool has_pipeline_index(const std::string& model);

// As locate_model. Nothing is downloaded but the index and the parts' own files.
Path locate_pipeline(const std::string& model, ModelFiles files, const PartsOfIndex& parts_of);

// A file that exists, or "owner/name/path" or "owner/name@revision/path", which is downloaded.
Path locate_file(const std::string& name);

}  // namespace temper
