#include "hub/gguf_choice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/strings.h"
#include "formats/gguf/gguf.h"

namespace temper {
namespace {

// "F16" is not the end of "model-BF16.gguf", nor "Q4_K" of "model-Q4_K_M.gguf".
bool has_quantization(const std::string& file, const std::string& wanted) {
  const size_t ending =
      std::string_view(gguf_parts(file).size() > 1 ? "-00001-of-00003.gguf" : ".gguf").size();
  const std::string stem = "-" + ascii_lower(file.substr(0, file.size() - ending));
  return stem.ends_with(ascii_lower(wanted)) && stem.size() > wanted.size() &&
         std::isalnum(static_cast<unsigned char>(stem[stem.size() - wanted.size() - 1])) == 0;
}

}  // namespace

std::vector<std::string> gguf_files_matching(const std::vector<std::string>& files,
                                             const std::string& wanted) {
  const Path named = gguf_parts(wanted).front();
  std::vector<std::string> matching;
  std::copy_if(files.begin(), files.end(), std::back_inserter(matching), [&](const std::string& file) {
    return names_gguf_model(file) && (wanted.empty() || named == file || named == Path(file).filename() ||
                                      has_quantization(Path(file).filename(), wanted));
  });
  const auto in_subfolder = [](const std::string& file) { return Path(file).has_parent_path(); };
  if (!wanted.empty() && !std::all_of(matching.begin(), matching.end(), in_subfolder))
    std::erase_if(matching, in_subfolder);
  return matching;
}

std::string choose_gguf_file(const std::vector<std::string>& files, const ModelId& id) {
  std::vector<std::string> choices = gguf_files_matching(files, id.gguf);
  const size_t count = choices.size();
  if (count == 1) return choices[0];
  if (count == 0) choices = gguf_files_matching(files, "");
  if (choices.empty()) fail("it has no GGUF model");
  if (choices.size() > 30) {
    choices.resize(30);
    choices.emplace_back("...");
  }
  if (id.gguf.empty()) {
    fail("its weights are {0} GGUF files; write {1}/{2}:QUANTISATION or {1}/{2}:FILE, for one of {3}", count,
         id.owner, id.name, fmt::join(choices, ", "));
  }
  fail("{} matches {} of its GGUF files; name one of {}", id.gguf, count, fmt::join(choices, ", "));
}

}  // namespace temper
