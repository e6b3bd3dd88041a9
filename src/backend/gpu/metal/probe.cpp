#include <algorithm>
#include <array>

#include "backend/gpu/metal/metal.h"
#include "base/integers.h"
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
#include "embedded/backend/gpu/metal/prelude/lanes.h.inc"
#include "embedded/backend/gpu/metal/prelude/tiles.h.inc"
    ;
constexpr std::string_view kTensorTiles =
#include "embedded/backend/gpu/metal/prelude/lanes.h.inc"  // NOLINT(readability-duplicate-include): a literal
#include "embedded/backend/gpu/metal/prelude/tensor_tiles.h.inc"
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

Matrix transposed(Matrix matrix) {
  for (int row = 0; row < kSide; ++row) {
    for (int col = 0; col < row; ++col) std::swap(matrix[row][col], matrix[col][row]);
  }
  return matrix;
}

}  // namespace

Chip typical_chip(bool tensor_tiles) {
  return {.target = "apple",
          .family = Family::kApple,
          .wave = 32,
          .group_memory = 32 * kKiB,
          .compute_units = 8,
          .matrix_unit = true,
          .tensor_tiles = tensor_tiles};
}

Prelude prelude(bool tensor_tiles) { return {kLanguage, tensor_tiles ? kTensorTiles : kTiles}; }

bool has_tensor_tiles(const KernelText& text) { return text.source.find(kTensorTiles) != std::string::npos; }

KernelText without_tensor_tiles(KernelText text) {
  text.source.replace(text.source.find(kTensorTiles), kTensorTiles.size(), kTiles);
  return text;
}

KernelText probe_text(bool tensor_tiles) {
  std::string source = "#define WAVE 32\n#define THREADS 32\n";
  for (const std::string_view part : {kLanguage, kCommon, prelude(tensor_tiles).tiles, kProbe})
    source += part;
  return {"temper_probe_tiles", source, 32};
}

std::optional<std::string> probe_tiles(Driver& driver, bool tensor_tiles) {
  const std::string what = tensor_tiles ? "its neural accelerators" : "its simdgroup matrices";
  const KernelText text = probe_text(tensor_tiles);
  BuiltKernel kernel = driver.build({&text, 1}).front();
  if (!kernel.handle) {
    std::replace(kernel.diagnostics.begin(), kernel.diagnostics.end(), '\n', ' ');
    return "a test of " + what + " cannot be built (" + kernel.diagnostics + ")";
  }
  Random random(0);
  std::array matrices{random_matrix(random), random_matrix(random), random_matrix(random),
                      random_matrix(random)};
  const auto& [a, b, c, d] = matrices;
  const std::array wanted{
      a, b, multiply_add(a, c, multiply_add(a, transposed(b), {})),
      multiply_add(a, b,
                   multiply_add(a, transposed(c), multiply_add(transposed(a), b, multiply_add(d, b, d))))};

  const std::shared_ptr<void> buffer = driver.allocate(sizeof(matrices));
  const BufferView view{buffer.get(), 0};
  driver.write(view, matrices.data(), sizeof(matrices));
  driver.launch(kernel.handle.get(), {{}, text.threads, std::as_bytes(std::span(&kSide, 1)), {&view, 1}, 1});
  driver.read(view, matrices.data(), sizeof(matrices));
  if (matrices == wanted) return std::nullopt;
  return what + " have a lane layout that Temper does not know";
}

}  // namespace temper::gpu::metal
