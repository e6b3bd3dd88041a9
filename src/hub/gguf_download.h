#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hub/fetcher.h"
#include "hub/hub.h"

// The GGUF model that the `:Q4_K_M` or `:FILE.gguf` of an id means.
// A model is one file or its parts. The tokenizer is in it, so all of it comes whatever is wanted.
namespace temper {

// The models (of split ones, the first parts) that have that path or name, or whose names end in that
// quantisation. Those in subfolders count only if none at the top does. An empty `wanted` matches every
// model.
std::vector<std::string> gguf_files_matching(const std::vector<std::string>& files,
                                             const std::string& wanted);

// The one file that matches the id. Otherwise an Error lists the choices.
std::string choose_gguf_file(const std::vector<std::string>& files, const ModelId& id);

// The cached file that `wanted`, a quantisation or a name, chooses.
std::optional<std::string> cached_gguf(const ModelCache& cache, const std::string& commit,
                                       const std::string& wanted);

// What the cache lacks of that model, for Download::lack.
std::optional<std::string> gguf_lack(const ModelCache& cache, const std::string& commit,
                                     const std::string& wanted);

// Fetches every part of `file`, once all their headers have passed, and gives its path.
Path fetch_gguf(RemoteModel& remote, const ModelCache& cache, const std::string& commit,
                const std::string& file, const GgufCheck& check);

}  // namespace temper
