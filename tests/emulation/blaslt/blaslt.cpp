// The calls that the stand-ins for cuBLASLt and hipBLASLt share, with bf16 or FP8 inputs and f32 sums. The
// rules are those of their headers. The build gives BLASLT_PREFIX.

#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "emulation/blaslt/dialect.h"
#include "emulation/core/library_support.h"
#include "quant/dtype.h"

namespace temper::emulator {
namespace {

bool is_fp8(int type) {
  const auto& extras = dialect().extras;
  return extras && type == extras->e4m3;
}

// Column-major.
struct Layout {
  int type;
  int64_t rows, cols, leading;

  int64_t element_bytes() const {
    if (is_fp8(type)) return 1;
    return type == dialect().f32 ? 4 : 2;
  }
  int64_t bytes() const { return ((cols - 1) * leading + rows) * element_bytes(); }
  bool operator==(const Layout&) const = default;
};

struct Transposes {
  int32_t a = dialect().as_stored, b = dialect().as_stored;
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
  std::array<uint32_t, 4> alignments{};  // of A, B, C and D
};

// D = alpha op(A) op(B) + beta C.
struct Problem {
  Transposes transposes;
  std::array<Layout, 4> layouts;  // of A, B, C and D

  // Whether a kernel for this one takes `other`, whose matrices may have fewer columns in cuBLASLt.
  bool covers(Problem other) const {
    for (size_t i = 0; dialect().checks_kernels && i < layouts.size(); ++i)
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

Handles<Handle> handles("the BLASLt library's handles");
Handles<Layout> layouts("the BLASLt library's matrix layouts");
Handles<Description> products("the BLASLt library's matmul descriptors");
Handles<Preference> preferences("the BLASLt library's preferences");

int status_of(const std::function<void()>& call) {
  try {
    call();
    return 0;
  } catch (const Error& error) {
    report(fmt::format("{}: {}", dialect().name, error.what()));
    return dialect().invalid_value;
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
      problem.transposes.a == dialect().as_stored ? std::pair(a.rows, a.cols) : std::pair(a.cols, a.rows);
  const auto [b_k, n] =
      problem.transposes.b == dialect().as_stored ? std::pair(b.rows, b.cols) : std::pair(b.cols, b.rows);
  require(k == b_k && m == d.rows && n == d.cols, "[{}, {}] times [{}, {}] is not [{}, {}]", m, k, b_k, n,
          d.rows, d.cols);
  require(c.type == d.type && c.rows == d.rows && c.cols == d.cols, "C and D differ in type or shape");
  require(a.type == b.type && a.type != dialect().f32, "inputs other than bf16 and FP8 have no model");
  const bool fp8 = is_fp8(a.type);
  const auto& extras = dialect().extras;
  for (size_t i = 0; i < 2; ++i) {
    require(description.scale_modes.at(i) == (fp8 && extras ? extras->scale_for_each_row : 0) &&
                (description.scales.at(i) != nullptr) == fp8,
            "only FP8 has scales, and only those of rows have a model");
    require_aligned("the scales", description.scales.at(i), 16);
  }
  require(!fp8 || (problem.transposes == Transposes{dialect().transposed, dialect().as_stored} &&
                   k % 16 == 0 && m % 8 == 0 && a.leading % 16 == 0 && b.leading % 16 == 0),
          "FP8 needs the layout TN, and whole multiples of 16 bytes");
  return problem;
}

float element(const Layout& layout, const void* matrix, int64_t row, int64_t col) {
  const int64_t at = row + col * layout.leading;
  if (is_fp8(layout.type)) return e4m3_to_float(static_cast<const uint8_t*>(matrix)[at]);
  return layout.type == dialect().f32 ? static_cast<const float*>(matrix)[at]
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
  const std::vector<float> left = lines_of(a, matrices[0], problem.transposes.a == dialect().as_stored);
  const std::vector<float> right = lines_of(b, matrices[1], problem.transposes.b != dialect().as_stored);
  const int64_t k = std::ssize(left) / d.rows;
  void* out = const_cast<void*>(matrices[3]);
  for (int64_t col = 0; col < d.cols; ++col) {
    for (int64_t row = 0; row < d.rows; ++row) {
      const float* line = &left[row * k];
      float value = alpha * std::inner_product(line, line + k, &right[col * k], 0.0F);
      if (is_fp8(a.type)) value *= scales[0][row] * scales[1][col];
      if (beta != 0) value += beta * element(c, matrices[2], row, col);  // C is not read otherwise
      if (d.type == dialect().f32) {
        static_cast<float*>(out)[row + col * d.leading] = value;
      } else {
        static_cast<uint16_t*>(out)[row + col * d.leading] = float_to_bf16(value);
      }
    }
  }
}

}  // namespace

#define BLASLT_JOIN(prefix, name) prefix##name
#define BLASLT_WITH(prefix, name) BLASLT_JOIN(prefix, name)
#define BLASLT(name) BLASLT_WITH(BLASLT_PREFIX, name)

extern "C" {

int BLASLT(Create)(void** handle) {
  return status_of([&] {
    require_context();
    handles.create(handle, {});
  });
}

int BLASLT(MatrixLayoutCreate)(void** layout, int type, uint64_t rows, uint64_t cols, int64_t leading) {
  return status_of([&] {
    const Layout made{type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), leading};
    require(type == dialect().f32 || type == dialect().bf16 || is_fp8(type), "type {} has no model", type);
    require(made.rows > 0 && made.cols > 0, "an empty matrix has no model");
    require(leading >= made.rows, "a leading dimension of {} is less than the {} rows", leading, rows);
    layouts.create(layout, made);
  });
}

int BLASLT(MatmulDescCreate)(void** product, int compute_type, int scale_type) {
  return status_of([&] {
    require(compute_type == dialect().compute_in_f32 && scale_type == dialect().f32,
            "only f32 sums and scales have a model");
    products.create(product, {});
  });
}

int BLASLT(MatmulDescSetAttribute)(void* product, int attribute, const void* value, size_t bytes) {
  return status_of([&] {
    Description& of = *products.at(product);
    if (const auto& extras = dialect().extras) {
      if (attribute == extras->fast_sums) return assign(of.fast_sums, value, bytes);
      for (int i = 0; i < 2; ++i) {
        if (attribute == extras->scale_mode_a + i) return assign(of.scale_modes.at(i), value, bytes);
        if (attribute == extras->scales_of_a + i) return assign(of.scales.at(i), value, bytes);
      }
    }
    require(attribute == dialect().transpose_a || attribute == dialect().transpose_b,
            "attribute {} has no model", attribute);
    int32_t operation = 0;
    assign(operation, value, bytes);
    require(operation == dialect().as_stored || operation == dialect().transposed,
            "operation {} has no model", operation);
    (attribute == dialect().transpose_a ? of.transposes.a : of.transposes.b) = operation;
  });
}

int BLASLT(MatmulPreferenceCreate)(void** preference) {
  Preference defaults;
  defaults.alignments.fill(dialect().alignment);
  return status_of([&] { preferences.create(preference, defaults); });
}

int BLASLT(MatmulPreferenceSetAttribute)(void* handle, int attribute, const void* value, size_t bytes) {
  return status_of([&] {
    Preference& preference = *preferences.at(handle);
    if (attribute == dialect().max_workspace) return assign(preference.workspace_bytes, value, bytes);
    if (const auto& extras = dialect().extras) {
      if (attribute == extras->reduction_schemes) return assign(preference.reduction_schemes, value, bytes);
      for (int i = 0; i < 4; ++i) {
        if (attribute == extras->alignment_a + i) return assign(preference.alignments.at(i), value, bytes);
      }
    }
    fail("preference {} has no model", attribute);
  });
}

int BLASLT(Destroy)(void* handle) {
  return status_of([&] { handles.destroy(handle); });
}

int BLASLT(MatrixLayoutDestroy)(void* layout) {
  return status_of([&] { layouts.destroy(layout); });
}

int BLASLT(MatmulDescDestroy)(void* product) {
  return status_of([&] { products.destroy(product); });
}

int BLASLT(MatmulPreferenceDestroy)(void* preference) {
  return status_of([&] { preferences.destroy(preference); });
}

int BLASLT(MatmulAlgoGetHeuristic)(void* handle, void* product, void* a, void* b, void* c, void* d,
                                   void* preference, int wanted, void* suggestions, int* count) {
  return status_of([&] {
    require_context();
    require(wanted > 0, "no suggestion is asked for");
    std::vector<Kernel>& kernels = handles.at(handle)->kernels;
    kernels.push_back({problem_of(product, {a, b, c, d}), *preferences.at(preference)});
    dialect().suggest(suggestions, kernels.size() - 1, kernels.back().preference.workspace_bytes);
    *count = 1;
  });
}

int BLASLT(Matmul)(void* handle, void* product, const float* alpha, const void* a, void* a_layout,
                   const void* b, void* b_layout, const float* beta, const void* c, void* c_layout, void* d,
                   void* d_layout, const uint64_t* algorithm, void* workspace, size_t workspace_bytes,
                   void* stream) {
  return status_of([&] {
    const Problem problem = problem_of(product, {a_layout, b_layout, c_layout, d_layout});
    const std::vector<Kernel>& kernels = handles.at(handle)->kernels;
    const bool suits =
        algorithm != nullptr && *algorithm < kernels.size() && kernels[*algorithm].problem.covers(problem);
    if (!suits && !dialect().checks_kernels) violation("a kernel was run on a product that it may not suit");
    require(suits, "the algorithm was not suggested for this product");
    const Preference& preference = kernels[*algorithm].preference;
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
