#include "compilers/checks.h"

#include <array>
#include <cstdio>
#include <regex>
#include <set>
#include <sstream>
#include <utility>

#include "backend/devices/kernel_list.h"
#include "base/error.h"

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
                                          const gpu::Prelude& prelude, Coverage coverage) {
  if (environment("TEMPER_TEST_EVERY_KERNEL")) coverage = Coverage::kAllAndPlainTiles;
  std::vector<gpu::KernelText> texts;
  std::set<std::string> sources, entries;
  for (const bool fallback : {false, true}) {
    if (fallback && !std::exchange(chip.matrix_unit, false)) break;
    entries.clear();
    for (const gpu::KernelText& text : kernels_of_table(chip, prelude)) {
      const Coverage least = fallback          ? Coverage::kAllAndPlainTiles
                             : text.uses_tiles ? Coverage::kTiled
                                               : Coverage::kAll;
      if (sources.insert(text.source).second && (entries.insert(text.entry).second || coverage >= least))
        texts.push_back(text);
    }
  }
  if (const auto only = environment("TEMPER_TEST_KERNELS")) {
    const std::regex wanted(*only);
    std::erase_if(texts, [&](const gpu::KernelText& text) { return !std::regex_search(text.entry, wanted); });
  }
  EXPECT_FALSE(texts.empty());
  std::vector<CompiledKernel> kernels = compile_texts(compiler, prelude, texts);
  fmt::print("{} compiled {} kernels for {}\n", compiler.name, kernels.size(), chip.target);
  return kernels;
}

std::vector<CompiledKernel> compile_texts(const gpu::Compiler& compiler, const gpu::Prelude& prelude,
                                          const std::vector<gpu::KernelText>& texts) {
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
