#include <algorithm>
#include <array>

#include "backend/gpu/metal/metal.h"
#include "base/random.h"

namespace temper::gpu::metal {
namespace {

constexpr std::string_view kLanguage =
#include "embedded/backend/gpu/metal/prelude/language.h.inc"
    ;
constexpr std::string_view kCommon =
#include "embedded/backend/gpu/kernels/common.h.inc"
    ;
constexpr std::string_view kTiles =
#include "embedded/backend/gpu/metal/prelude/tiles.h.inc"
    ;
constexpr std::string_view kProbe =
#include "embedded/backend/gpu/metal/prelude/probe.h.inc"
    ;

constexpr int kSide = 16;
using Matrix = std::array<std::array<float, kSide>, kSide>;

// Small whole numbers, so that the result is exact in any order of summation.
Matrix random_matrix(Random& random) {
  Matrix matrix;
  for (auto& row : matrix) {
    for (float& value : row) value = static_cast<float>(random.below(128));
  }
  return matrix;
}

Matrix multiply_add(const Matrix& a, const Matrix& b, Matrix c) {
  for (int row = 0; row < kSide; ++row) {
    for (int col = 0; col < kSide; ++col) {
      for (int k = 0; k < kSide; ++k) c[row][col] += a[row][k] * b[k][col];
    }
  }
  return c;
}

}  // namespace

Prelude prelude() { return {kLanguage, kTiles}; }

KernelText probe_text() {
  std::string source = "#define WAVE 32\n#define THREADS 32\n";
  for (const std::string_view part : {kLanguage, kCommon, kTiles, kProbe}) source += part;
  return {"temper_probe_tiles", source, 32};
}

std::optional<std::string> probe_tiles(Driver& driver) {
  const KernelText text = probe_text();
  BuiltKernel kernel = driver.build({&text, 1}).front();
  if (!kernel.handle) {
    std::replace(kernel.diagnostics.begin(), kernel.diagnostics.end(), '\n', ' ');
    return "a test of its simdgroup matrices cannot be built (" + kernel.diagnostics + ")";
  }
  Random random(0);
  std::array matrices{random_matrix(random), random_matrix(random), random_matrix(random)};
  const Matrix wanted = multiply_add(matrices[0], matrices[1], matrices[2]);

  const std::shared_ptr<void> buffer = driver.allocate(sizeof(matrices));
  const BufferView view{buffer.get(), 0};
  driver.write(view, matrices.data(), sizeof(matrices));
  driver.launch(kernel.handle.get(), {{}, text.threads, std::as_bytes(std::span(&kSide, 1)), {&view, 1}, 1});
  driver.read(view, matrices.data(), sizeof(matrices));
  if (matrices[2] == wanted) return std::nullopt;
  return "its simdgroup matrices have a lane layout that Temper does not know";
}

}  // namespace temper::gpu::metal
