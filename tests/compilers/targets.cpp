#include "compilers/targets.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "backend/gpu/hip/hip.h"
#include "backend/gpu/metal/metal.h"
#include "base/integers.h"
#include "msl/msl_check.h"

namespace temper {
namespace {

// The system's LLVM must not pick up conda's libraries.
std::string system_output_of(const std::string& command) { return output_of("LD_LIBRARY_PATH= " + command); }

gpu::Chip amd_chip(std::string_view name) {
  gpu::Chip chip = gpu::hip::chip_of(name, name.starts_with("gfx9") ? 64 : 32);
  chip.group_memory = (chip.target == "gfx950" ? 160 : 64) * kKiB;
  chip.compute_units = 40;
  return chip;
}

// One run of each tool reads all the files, and names each before its part of the output.
std::vector<Listing> disassemble(const std::vector<CompiledKernel>& kernels) {
  const TemporaryFolder folder;
  std::vector<std::string> files;
  std::vector<Listing> listings(kernels.size());
  for (size_t i = 0; i < kernels.size(); ++i)
    files.push_back(folder.write(fmt::format("{}.hsaco", i), kernels[i].binary));
  for (const char* tool : {"readelf --notes", "objdump -d --symbolize-operands"}) {
    const std::string output =
        system_output_of(fmt::format("/usr/lib/llvm-19/bin/llvm-{} '{}'", tool, fmt::join(files, "' '")));
    // readelf names no file if there is only one.
    for (size_t i = 0, start = 0; i < files.size(); ++i) {
      const size_t end = i + 1 < files.size() ? output.find(files[i + 1], start) : output.size();
      listings[i].text += output.substr(start, end - start);
      start = end;
    }
  }
  return listings;
}

std::vector<Listing> as_they_are(const std::vector<CompiledKernel>& kernels) {
  std::vector<Listing> listings(kernels.size());
  std::ranges::transform(kernels, listings.begin(),
                         [](const CompiledKernel& each) { return Listing{each.binary}; });
  return listings;
}

// Its "binary" is text.
gpu::Compiler clang_compiler(const std::string& program, const std::vector<std::string>& options) {
  std::string name = "clang " + system_output_of(program + " -dumpversion");
  name.pop_back();  // the newline
  return {name, options, [=](const std::string& source) {
            const TemporaryFolder folder;
            return system_output_of(fmt::format("{} {} -S -o - '{}'", program, fmt::join(options, " "),
                                                folder.write("kernel", source).string()));
          }};
}

}  // namespace

Target hiprtc_target(std::string_view name) {
  const gpu::Chip chip = amd_chip(name);
  system_output_of("/usr/lib/llvm-19/bin/llvm-objdump --version");
  return {chip, gpu::hip::prelude(), gpu::hip::open_compiler(chip), disassemble};
}

Target clang_target(std::string_view name) {
  const gpu::Chip chip = amd_chip(name);
  std::vector<std::string> options = gpu::hip::compiler_options(chip);
  options.emplace_back("-x hip --cuda-device-only -nogpuinc -nogpulib");
  return {chip, gpu::hip::prelude(), clang_compiler("clang-22", options), as_they_are};
}

Target apple_target(bool tensor_tiles) {
  gpu::Compiler compiler = clang_compiler(
      "clang-19",
      {"-x c++ -std=c++14 -target arm64-apple-macos14 -w -nostdinc -emit-llvm -O2 -fno-vectorize",
       "'-Dannotate(...)=ignored'",  // or the entry point's arguments would stay on the stack
       "-ffreestanding -fno-slp-vectorize -fno-strict-aliasing -isystem '" MSL_FOLDER "/include'"});
  // The headers are part of the cache's key.
  for (const char* name : {"metal_stdlib", "metal_simdgroup_matrix"})
    compiler.options.push_back(read_file(Path(MSL_FOLDER) / "include" / name, kMiB));
  compiler.compile = [compile = compiler.compile](const std::string& source) {
    const std::string ir =
        compile(with_extern_group_memory(source) + "extern const int group_bytes = sizeof(Shared);\n");
    const size_t at = ir.find("@group_bytes");
    return fmt::format("{}; .group_segment_fixed_size: {}\n", ir, ir.substr(ir.find("i32 ", at) + 4, 12));
  };
  return {gpu::metal::typical_chip(tensor_tiles), gpu::metal::prelude(tensor_tiles), compiler, as_they_are};
}

}  // namespace temper
