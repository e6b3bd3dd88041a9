#include "hub/gguf_choice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "formats/gguf.h"

namespace temper {
namespace {

std::string in_lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

// "F16" is not the end of "model-BF16.gguf", nor "Q4_K" of "model-Q4_K_M.gguf".
bool has_quantization(const std::string& file, const std::string& wanted) {
  const size_t ending =
      std::string_view(gguf_parts(file).size() > 1 ? "-00001-of-00003.gguf" : ".gguf").size();
  const std::string stem = "-" + in_lower_case(file.substr(0, file.size() - ending));
  return stem.ends_with(in_lower_case(wanted)) && stem.size() > wanted.size() &&
         std::isalnum(static_cast<unsigned char>(stem[stem.size() - wanted.size() - 1])) == 0;
}

}  // namespace

std::vector<std::string> gguf_files_matching(const std::vector<std::string>& files,
                                             const std::string& wanted) {
  std::vector<std::string> matching;
  std::copy_if(files.begin(), files.end(), std::back_inserter(matching), [&](const std::string& file) {
    return names_gguf_model(file) && (gguf_parts(wanted).front() == file || has_quantization(file, wanted));
  });
  return matching;
}

std::string choose_gguf_file(const std::vector<std::string>& files, const std::string& wanted) {
  std::vector<std::string> choices = gguf_files_matching(files, wanted);
  const size_t count = choices.size();
  if (count == 1) return choices[0];
  if (count == 0) std::copy_if(files.begin(), files.end(), std::back_inserter(choices), names_gguf_model);
  if (choices.empty()) fail("it has no GGUF model outside subfolders");
  if (choices.size() > 30) {
    choices.resize(30);
    choices.emplace_back("...");
  }
  fail("{} matches {} of its GGUF files; name one of {}", wanted, count, fmt::join(choices, ", "));
}

}  // namespace temper
