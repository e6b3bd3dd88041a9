// Which files are GGUF models, and which of them belong together.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <fstream>

#include "base/strings.h"
#include "formats/gguf/gguf.h"
#include "formats/gguf/gguf_types.h"

namespace temper {

bool is_gguf_file(const Path& path) {
  if (!is_file(path)) return false;
  if (path.extension() == ".gguf") return true;
  std::string start(kGgufMagic.size(), '\0');  // Ollama's files are named by their hash
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kGgufMagic;
}

std::vector<Path> gguf_parts(const Path& file) {
  constexpr size_t kEnding = std::string_view("-00001-of-00003.gguf").size();
  const std::string name = file.string();
  if (name.size() < kEnding) return {file};
  const std::string_view stem = std::string_view(name).substr(0, name.size() - kEnding);
  int count = 0;
  std::from_chars(&name[name.size() - 10], &name[name.size() - 5], count);
  std::vector<Path> parts;
  for (int i = 1; i <= count; ++i) parts.emplace_back(fmt::format("{}-{:05}-of-{:05}.gguf", stem, i, count));
  if (std::ranges::find(parts, file) == parts.end()) return {file};
  return parts;
}

bool names_gguf_model(const Path& file) {
  const std::string name = file.filename().string();
  return file.extension() == ".gguf" && !name.starts_with('.') && !contains(name, "mmproj") &&
         gguf_parts(file).front() == file;
}

std::vector<Path> gguf_models_in(const Path& folder) {
  std::vector<Path> models = entries_of(folder);
  std::erase_if(models, [](const Path& file) { return !names_gguf_model(file) || !is_gguf_file(file); });
  return models;
}

}  // namespace temper
