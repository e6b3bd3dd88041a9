#pragma once

#include <string>
#include <vector>

#include "hub/names.h"

// Which of a repository's files the `:Q4_K_M` or `:FILE.gguf` of an id means.
namespace temper {

// The models (of split ones, the first parts) that have that path or name, or whose names end in that
// quantisation. Those in subfolders count only if none at the top does. An empty `wanted` matches every
// model.
std::vector<std::string> gguf_files_matching(const std::vector<std::string>& files,
                                             const std::string& wanted);

// The one file that matches the id. Otherwise an Error lists the choices.
std::string choose_gguf_file(const std::vector<std::string>& files, const ModelId& id);

}  // namespace temper
