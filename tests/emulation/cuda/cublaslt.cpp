// Stands in for libcublasLt.so.13, with bf16 or FP8 inputs and f32 sums. The rules are those of cublasLt.h.

#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "backend/gpu/cuda/cublas_api.h"
#include "emulation/cuda/library_support.h"
#include "quant/dtype.h"

namespace temper::emulator {
namespace {

using namespace gpu::cuda::cublas;

constexpr int kInvalidValue = 7;  // CUBLAS_STATUS_INVALID_VALUE

// Column-major.
struct Layout {
  int type;
  int64_t rows, cols, leading;

  int64_t element_bytes() const {
    if (type == kE4M3) return 1;
    return type == kFloat ? 4 : 2;
  }
  int64_t bytes() const { return ((cols - 1) * leading + rows) * element_bytes(); }
  bool operator==(const Layout&) const = default;
};

struct Transposes {
  int32_t a = kAsStored, b = kAsStored;
  bool operator==(const Transposes&) const = default;
};

struct Description {
  Transposes transposes;
  int8_t fast_sums = 0;
  std::array<int32_t, 2> scale_modes{};  // of A and B
  std::array<const float*, 2> scales{};
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = 7;
  std::array<uint32_t, 4> alignments{256, 256, 256, 256};  // of A, B, C and D
};

// D = alpha op(A) op(B) + beta C.
struct Problem {
  Transposes transposes;
  std::array<Layout, 4> layouts;  // of A, B, C and D

  // Whether a kernel for this one takes `other`, whose matrices may have fewer columns.
  bool covers(Problem other) const {
    for (size_t i = 0; i < layouts.size(); ++i)
      other.layouts[i].cols = std::max(other.layouts[i].cols, layouts[i].cols);
    return other.transposes == transposes && other.layouts == layouts;
  }
};

// An algorithm is the index of a Kernel, which serves what its problem covers and takes all that the
// preference allows.
struct Kernel {
  Problem problem;
  Preference preference;
};

struct Handle {
  std::vector<Kernel> kernels;
};

Handles<Handle> handles("cuBLASLt's handles");
Handles<Layout> layouts("cuBLASLt's matrix layouts");
Handles<Description> products("cuBLASLt's matmul descriptors");
Handles<Preference> preferences("cuBLASLt's preferences");

int status_of(const std::function<void()>& call) {
  try {
    call();
    return 0;
  } catch (const Error& error) {
    report(fmt::format("cuBLASLt: {}", error.what()));
    return kInvalidValue;
  }
}

template <class Value>
void assign(Value& attribute, const void* value, size_t bytes) {
  require(bytes == sizeof(Value), "an attribute of {} bytes was given {}", sizeof(Value), bytes);
  std::memcpy(static_cast<void*>(&attribute), value, bytes);
}

Problem problem_of(void* product, const std::array<void*, 4>& matrices) {
  const Description& description = *products.at(product);
  Problem problem{description.transposes};
  for (size_t i = 0; i < matrices.size(); ++i) problem.layouts.at(i) = *layouts.at(matrices.at(i));
  const auto& [a, b, c, d] = problem.layouts;
  const auto [m, k] =
      problem.transposes.a == kAsStored ? std::pair(a.rows, a.cols) : std::pair(a.cols, a.rows);
  const auto [b_k, n] =
      problem.transposes.b == kAsStored ? std::pair(b.rows, b.cols) : std::pair(b.cols, b.rows);
  require(k == b_k && m == d.rows && n == d.cols, "[{}, {}] times [{}, {}] is not [{}, {}]", m, k, b_k, n,
          d.rows, d.cols);
  require(c.type == d.type && c.rows == d.rows && c.cols == d.cols, "C and D differ in type or shape");
  require(a.type == b.type && a.type != kFloat, "inputs other than bf16 and FP8 have no model");
  const bool fp8 = a.type == kE4M3;
  for (size_t i = 0; i < 2; ++i) {
    require(description.scale_modes.at(i) == (fp8 ? kScaleForEachRow : 0) &&
                (description.scales.at(i) != nullptr) == fp8,
            "only FP8 has scales, and only those of rows have a model");
    require_aligned("the scales", description.scales.at(i), 16);
  }
  require(!fp8 || (problem.transposes == Transposes{kTransposed, kAsStored} && k % 16 == 0 && m % 8 == 0 &&
                   a.leading % 16 == 0 && b.leading % 16 == 0),
          "FP8 needs the layout TN, and whole multiples of 16 bytes");
  return problem;
}

float element(const Layout& layout, const void* matrix, int64_t row, int64_t col) {
  const int64_t at = row + col * layout.leading;
  if (layout.type == kE4M3) return e4m3_to_float(static_cast<const uint8_t*>(matrix)[at]);
  return layout.type == kFloat ? static_cast<const float*>(matrix)[at]
                               : bf16_to_float(static_cast<const uint16_t*>(matrix)[at]);
}

// The stored matrix's rows, or else its columns, one after another.
std::vector<float> lines_of(const Layout& layout, const void* matrix, bool rows) {
  std::vector<float> lines(layout.rows * layout.cols);
  for (int64_t col = 0; col < layout.cols; ++col) {
    for (int64_t row = 0; row < layout.rows; ++row)
      lines[rows ? row * layout.cols + col : col * layout.rows + row] = element(layout, matrix, row, col);
  }
  return lines;
}

void multiply(const Problem& problem, float alpha, float beta, const std::array<const void*, 4>& matrices,
              const std::array<const float*, 2>& scales) {
  const auto& [a, b, c, d] = problem.layouts;
  const std::vector<float> left = lines_of(a, matrices[0], problem.transposes.a == kAsStored);
  const std::vector<float> right = lines_of(b, matrices[1], problem.transposes.b != kAsStored);
  const int64_t k = std::ssize(left) / d.rows;
  void* out = const_cast<void*>(matrices[3]);
  for (int64_t col = 0; col < d.cols; ++col) {
    for (int64_t row = 0; row < d.rows; ++row) {
      const float* line = &left[row * k];
      float value = alpha * std::inner_product(line, line + k, &right[col * k], 0.0F);
      if (a.type == kE4M3) value *= scales[0][row] * scales[1][col];
      if (beta != 0) value += beta * element(c, matrices[2], row, col);  // C is not read otherwise
      if (d.type == kFloat) {
        static_cast<float*>(out)[row + col * d.leading] = value;
      } else {
        static_cast<uint16_t*>(out)[row + col * d.leading] = float_to_bf16(value);
      }
    }
  }
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return 130000; }
const char* cublasLtGetStatusString(int /*status*/) { return "an invalid value was given"; }

int cublasLtCreate(void** handle) {
  return status_of([&] {
    require_context();
    handles.create(handle, {});
  });
}

int cublasLtMatrixLayoutCreate(void** layout, int type, uint64_t rows, uint64_t cols, int64_t leading) {
  return status_of([&] {
    const Layout made{type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), leading};
    require(type == kFloat || type == kBfloat16 || type == kE4M3, "type {} has no model", type);
    require(made.rows > 0 && made.cols > 0, "an empty matrix has no model");
    require(leading >= made.rows, "a leading dimension of {} is less than the {} rows", leading, rows);
    layouts.create(layout, made);
  });
}

int cublasLtMatmulDescCreate(void** product, int compute_type, int scale_type) {
  return status_of([&] {
    require(compute_type == kComputeInFloat && scale_type == kFloat, "only f32 sums and scales have a model");
    products.create(product, {});
  });
}

int cublasLtMatmulDescSetAttribute(void* product, int attribute, const void* value, size_t bytes) {
  return status_of([&] {
    Description& of = *products.at(product);
    if (attribute == kFastSums) return assign(of.fast_sums, value, bytes);
    if (attribute == kScaleModeA || attribute == kScaleModeB)
      return assign(of.scale_modes.at(attribute - kScaleModeA), value, bytes);
    if (attribute == kScalesOfA || attribute == kScalesOfB)
      return assign(of.scales.at(attribute - kScalesOfA), value, bytes);
    require(attribute == kTransposeA || attribute == kTransposeB, "attribute {} has no model", attribute);
    int32_t operation = 0;
    assign(operation, value, bytes);
    require(operation == kAsStored || operation == kTransposed, "operation {} has no model", operation);
    (attribute == kTransposeA ? of.transposes.a : of.transposes.b) = operation;
  });
}

int cublasLtMatmulPreferenceCreate(void** preference) {
  return status_of([&] { preferences.create(preference, {}); });
}

int cublasLtMatmulPreferenceSetAttribute(void* handle, int attribute, const void* value, size_t bytes) {
  return status_of([&] {
    Preference& preference = *preferences.at(handle);
    if (attribute == kMaxWorkspace) return assign(preference.workspace_bytes, value, bytes);
    if (attribute == kReductionSchemes) return assign(preference.reduction_schemes, value, bytes);
    require(attribute >= kAlignmentA && attribute <= kAlignmentD, "preference {} has no model", attribute);
    assign(preference.alignments.at(attribute - kAlignmentA), value, bytes);
  });
}

int cublasLtDestroy(void* handle) {
  return status_of([&] { handles.destroy(handle); });
}

int cublasLtMatrixLayoutDestroy(void* layout) {
  return status_of([&] { layouts.destroy(layout); });
}

int cublasLtMatmulDescDestroy(void* product) {
  return status_of([&] { products.destroy(product); });
}

int cublasLtMatmulPreferenceDestroy(void* preference) {
  return status_of([&] { preferences.destroy(preference); });
}

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* product, void* a, void* b, void* c, void* d,
                                   void* preference, int wanted, Suggestion* suggestions, int* count) {
  return status_of([&] {
    require_context();
    require(wanted > 0, "no suggestion is asked for");
    std::vector<Kernel>& kernels = handles.at(handle)->kernels;
    kernels.push_back({problem_of(product, {a, b, c, d}), *preferences.at(preference)});
    suggestions[0] = {{kernels.size() - 1}, kernels.back().preference.workspace_bytes};
    *count = 1;
  });
}

int cublasLtMatmul(void* handle, void* product, const float* alpha, const void* a, void* a_layout,
                   const void* b, void* b_layout, const float* beta, const void* c, void* c_layout, void* d,
                   void* d_layout, const Algorithm* algorithm, void* workspace, size_t workspace_bytes,
                   void* stream) {
  return status_of([&] {
    const Problem problem = problem_of(product, {a_layout, b_layout, c_layout, d_layout});
    const std::vector<Kernel>& kernels = handles.at(handle)->kernels;
    require(algorithm != nullptr && algorithm->front() < kernels.size() &&
                kernels[algorithm->front()].problem.covers(problem),
            "the algorithm was not suggested for this product");
    const Preference& preference = kernels[algorithm->front()].preference;
    require(workspace_bytes >= preference.workspace_bytes,
            "the algorithm needs {} bytes of workspace, not {}", preference.workspace_bytes, workspace_bytes);
    require_aligned("the workspace", workspace, 16);
    const std::array<const void*, 4> matrices{a, b, c, d};
    for (size_t i = 0; i < matrices.size(); ++i)
      require_aligned(std::string_view("ABCD").substr(i, 1), matrices.at(i), preference.alignments.at(i));
    require(c != d || problem.layouts[2] == problem.layouts[3], "in place, C and D need one layout");

    launch_library_kernel(stream, [=, alpha = *alpha, beta = *beta,
                                   scales = products.at(product)->scales](const DeviceMemory& memory) {
      for (size_t i = 0; i < matrices.size(); ++i)
        require(memory.holds(matrices.at(i), problem.layouts.at(i).bytes()), "{} leaves its buffer",
                "ABCD"[i]);
      if (workspace_bytes > 0) {
        require(memory.holds(workspace, workspace_bytes), "the workspace leaves its buffer");
        std::memset(workspace, 0xff, workspace_bytes);
      }
      multiply(problem, alpha, beta, matrices, scales);
    });
  });
}

}  // extern "C"

}  // namespace temper::emulator
