#pragma once

#include <optional>
#include <string>

#include "hub/fetcher.h"
#include "hub/hub.h"

// A GGUF model is one file or its parts. The tokenizer is in it, so all of it comes whatever is wanted.
namespace temper {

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
