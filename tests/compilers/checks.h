#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/gpu/compile/compiler.h"
#include "support/support.h"

namespace temper {

struct CompiledKernel {
  std::string name;  // the entry point and its constants
  std::string binary;
  bool has_matrix_tiles = false;
};

// Which of the op table's kernels a chip gets. Each level includes those before it, and
// TEMPER_TEST_EVERY_KERNEL asks for the last on every chip. TEMPER_TEST_KERNELS, a regular expression, keeps
// only the entry points that it finds.
enum class Coverage {
  kEachEntry,  // one variant of each kernel, and one on plain tiles: another chip has the same code
  kTiled,      // every variant that uses tiles: the others are the same as on another chip
  kAll,
  kAllAndPlainTiles,  // which the chip may fall back to
};

// Those that do not compile fail the test, and are left out.
std::vector<CompiledKernel> compile_texts(const gpu::Compiler& compiler, const gpu::Prelude& prelude,
                                          const std::vector<gpu::KernelText>& texts);
std::vector<CompiledKernel> compile_table(const gpu::Compiler& compiler, gpu::Chip chip,
                                          const gpu::Prelude& prelude, Coverage coverage);

// Calls `open`, whose Error means that the compiler is absent. That fails the test under CI=true, and
// otherwise skips it. For SetUp().
void require_compiler(const std::function<void()>& open);

// What a shell command prints. It is an Error if the command fails.
std::string output_of(const std::string& command);

}  // namespace temper
