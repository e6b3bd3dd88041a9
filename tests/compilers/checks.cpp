#include "compilers/checks.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <sstream>

#include "base/error.h"
#include "kernel_list/kernel_list.h"

namespace temper {
namespace {

// The constants are the lines that the text starts with.
std::string name_of(const gpu::KernelText& text) {
  constexpr std::string_view kDefine = "#define";
  std::string name = text.entry;
  std::istringstream lines(text.source);
  for (std::string line; std::getline(lines, line) && line.starts_with(kDefine);)
    name += "," + line.substr(kDefine.size());
  return name;
}

}  // namespace

std::vector<CompiledKernel> compile_table(const gpu::Compiler& compiler, gpu::Chip chip,
                                          const gpu::Prelude& prelude) {
  std::vector<gpu::KernelText> texts = kernels_of_table(chip, prelude);
  const auto stands_for_its_family = [&](const char* target) { return chip.target.starts_with(target); };
  const std::array with_plain_tiles{"sm_90", "gfx942", "gfx1100"};
  if (std::any_of(with_plain_tiles.begin(), with_plain_tiles.end(), stands_for_its_family))
    chip.matrix_unit = false;
  for (const gpu::KernelText& plain : kernels_of_table(chip, prelude)) {
    if (std::none_of(texts.begin(), texts.end(),
                     [&](const auto& text) { return text.source == plain.source; }))
      texts.push_back(plain);
  }
  EXPECT_FALSE(texts.empty());

  std::vector<CompiledKernel> kernels;
  const std::vector<gpu::Compiled> results = gpu::compile_all(compiler, texts);
  for (size_t i = 0; i < texts.size(); ++i) {
    if (results[i].binary.empty()) {
      ADD_FAILURE() << name_of(texts[i]) << ": " << results[i].diagnostics;
      continue;
    }
    const bool has_matrix_tiles = texts[i].source.find(prelude.tiles) != std::string::npos;
    kernels.push_back({name_of(texts[i]), results[i].binary, has_matrix_tiles});
  }
  fmt::print("{} compiled {} kernels for {}\n", compiler.name(), kernels.size(), chip.target);
  return kernels;
}

void require_compiler(const std::function<void()>& open) {
  try {
    open();
  } catch (const Error& error) {
    if (environment("CI") == "true") FAIL() << error.what();
    GTEST_SKIP() << error.what() << "\n`./run verify` installs the compilers that it can.";
  }
}

std::string output_of(const std::string& command) {
  std::FILE* pipe = popen((command + " 2>&1").c_str(), "r");
  if (pipe == nullptr) fail("cannot start {}", command);
  std::string output;
  std::array<char, 65536> buffer{};
  while (const size_t count = std::fread(buffer.data(), 1, buffer.size(), pipe))
    output.append(buffer.data(), count);
  if (pclose(pipe) != 0) fail("{} failed: {}", command, output);
  return output;
}

}  // namespace temper
