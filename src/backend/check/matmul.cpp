#include "backend/check/family.h"
#include "quant/affine.h"

namespace temper::cases {
namespace {

struct MatmulCase {
  ops::Layout layout;
  std::array<int64_t, 3> mnk;
  int64_t extra = 0;            // the second product's k
  std::optional<DType> stored;  // b is a weight of this type
  float scale = 1;
  bool accumulate = false, f32 = false;
  // The extra factor continues the main one in memory. k is then a multiple of kRowAlignment.
  bool joined_a = false, joined_b = false;
  bool addend = false;

  ops::Op make(CaseTensors& t) const {
    const auto factors = [&](int64_t outer, bool k_first, bool joined, std::optional<DType> weight) {
      const auto one = [&](int64_t k, std::optional<DType> type) {
        const int64_t rows = k_first ? k : outer, cols = k_first ? outer : k;
        return type ? t.weight(*type, rows, cols) : t.input(rows, cols);
      };
      const int64_t k = mnk[2];
      if (!joined) return std::array{one(k, weight), extra > 0 ? one(extra, {}) : Tensor()};
      const Tensor both = one(k + extra, {});
      return k_first ? std::array{both.slice_rows(0, k), both.slice_rows(k, extra)}
                     : std::array{both.slice_cols(0, k), both.slice_cols(k, extra)};
    };
    const int64_t m = mnk[0], n = mnk[1];
    const auto [a, extra_a] = factors(m, layout == kTN, joined_a, {});
    const auto [b, extra_b] = factors(n, layout != kNT, joined_b, stored);
    const DType out = f32 ? kF32 : t.act();
    return ops::Matmul{layout,  a,          b,
                       extra_a, extra_b,    accumulate ? t.input(out, m, n, 4) : t.output(out, m, n),
                       scale,   accumulate, addend ? t.input(out, m, n, 4) : Tensor()};
  }
};

void add_matmuls(Cases& cases, const std::vector<MatmulCase>& rows) {
  for (const MatmulCase& each : rows) {
    std::string name =
        fmt::format("{}_{}x{}x{}", name_of(each.layout), each.mnk[0], each.mnk[1], each.mnk[2]);
    if (each.extra > 0) name += fmt::format("_lora{}", each.extra);
    if (each.joined_a) name += "_joined";
    if (each.stored) name += fmt::format("_{}_weight", name_of(*each.stored));
    if (each.scale != 1) name += "_scaled";
    if (each.accumulate) name += "_accumulate";
    if (each.addend) name += "_addend";
    if (each.f32) name += "_to_f32";
    cases.add(name, each);
  }
}

void add_dense_matmuls(Cases& cases) {
  const std::vector<MatmulCase> rows{
      {.layout = kNT, .mnk = {1, 1, 1}},
      {.layout = kNT,
       .mnk = {70, 172, 104},
       .extra = 16,
       .scale = 0.5F,
       .joined_a = true,
       .joined_b = true,
       .addend = true},
      {.layout = kNT, .mnk = {1, 172, 576}, .extra = 16, .stored = kBF16},
      {.layout = kNT, .mnk = {1, 515, 70}, .stored = kF32, .f32 = true},
      {.layout = kNT, .mnk = {3, 70, 172}, .extra = 4, .stored = kF16, .scale = 0.5F, .accumulate = true},
      {.layout = kNT, .mnk = {31, 7, 7}, .stored = kF16},
      {.layout = kNT, .mnk = {70, 33, 172}, .extra = 16, .stored = kBF16},
      {.layout = kNT, .mnk = {33, 172, 70}, .extra = 48, .stored = kF32, .scale = -2, .accumulate = true},
      {.layout = kNT, .mnk = {70, 16, 576}, .scale = 2},
      {.layout = kNT, .mnk = {150, 48, 172}},
      {.layout = kNT, .mnk = {33, 70, 1100}, .stored = kF16, .f32 = true},
      {.layout = kNT, .mnk = {270, 530, 100}, .extra = 16, .stored = kBF16},
      {.layout = kNT, .mnk = {1100, 50, 20}},
      {.layout = kNT, .mnk = {129, 257, 400}, .extra = 16},
      {.layout = kNT, .mnk = {70, 176, 168}, .extra = 16, .joined_a = true, .joined_b = true},
      {.layout = kNT, .mnk = {270, 172, 576}, .extra = 48, .joined_a = true, .joined_b = true},
      {.layout = kNN, .mnk = {1, 172, 70}, .stored = kBF16},
      {.layout = kNN, .mnk = {3, 7, 1}, .extra = 4, .stored = kF32},
      {.layout = kNN, .mnk = {70, 172, 33}, .extra = 16, .stored = kBF16, .accumulate = true},
      {.layout = kNN, .mnk = {31, 576, 172}, .extra = 48, .stored = kF16, .scale = 0.5F},
      {.layout = kNN, .mnk = {70, 16, 576}, .scale = 2},
      {.layout = kNN, .mnk = {33, 48, 172}, .accumulate = true, .f32 = true},
      {.layout = kNN, .mnk = {33, 70, 2100}, .stored = kBF16},
      {.layout = kNN, .mnk = {270, 530, 70}, .stored = kF32},
      {.layout = kNN, .mnk = {128, 256, 400}},
      {.layout = kNN, .mnk = {270, 176, 168}, .extra = 48, .joined_a = true, .joined_b = true},
      {.layout = kNN,
       .mnk = {33, 172, 576},
       .extra = 16,
       .scale = 0.5F,
       .accumulate = true,
       .joined_a = true,
       .joined_b = true},
      {.layout = kTN, .mnk = {128, 256, 400}, .f32 = true},
      {.layout = kTN, .mnk = {7, 172, 1}, .f32 = true},
      {.layout = kTN, .mnk = {1, 33, 31}},
      {.layout = kTN, .mnk = {31, 70, 600}, .stored = kBF16},
      {.layout = kTN, .mnk = {172, 70, 33}, .extra = 4, .scale = 0.5F, .accumulate = true},
      {.layout = kTN, .mnk = {576, 16, 70}, .scale = 2, .accumulate = true, .f32 = true},
      {.layout = kTN, .mnk = {172, 16, 1500}, .scale = 2, .accumulate = true, .f32 = true},
      {.layout = kTN, .mnk = {48, 172, 1531}, .f32 = true},
      {.layout = kTN, .mnk = {270, 530, 70}, .accumulate = true, .f32 = true},
  };
  add_matmuls(cases, rows);
}

// A stored row is k long in kNT and n long in kNN. Those here are multiples of 64, of 8 only, of 2 only, and
// odd. A matrix of over 16384 values has several groups of scales.
void add_quantized_matmuls(Cases& cases) {
  const std::vector<MatmulCase> rows{
      {.layout = kNT, .mnk = {1, 70, 1664}, .extra = 16, .stored = kNF4},
      {.layout = kNT, .mnk = {2, 131, 172}, .stored = kNF4, .scale = 0.5F, .accumulate = true},
      {.layout = kNT, .mnk = {8, 172, 200}, .extra = 16, .stored = kNF4},
      {.layout = kNT, .mnk = {33, 70, 333}, .extra = 48, .stored = kNF4, .accumulate = true},
      {.layout = kNT, .mnk = {512, 140, 192}, .extra = 16, .stored = kNF4},
      {.layout = kNT, .mnk = {140, 270, 640}, .extra = 16, .stored = kNF4, .joined_a = true},
      {.layout = kNT, .mnk = {3, 7, 1}, .stored = kNF4},
      {.layout = kNT, .mnk = {1, 70, 172}, .stored = kNF4Single},
      {.layout = kNT, .mnk = {70, 172, 128}, .extra = 16, .stored = kNF4Single},
      {.layout = kNT, .mnk = {1, 70, 333}, .extra = 16, .stored = kInt8},
      {.layout = kNT, .mnk = {70, 172, 640}, .extra = 16, .stored = kInt8, .accumulate = true},
      {.layout = kNT, .mnk = {33, 70, 172}, .stored = kInt8},
      {.layout = kNT, .mnk = {8, 70, 1}, .stored = kInt8},
      {.layout = kNN, .mnk = {1, 576, 70}, .stored = kNF4},
      {.layout = kNN, .mnk = {2, 172, 131}, .extra = 16, .stored = kNF4, .scale = 0.5F},
      {.layout = kNN, .mnk = {8, 200, 172}, .stored = kNF4, .accumulate = true},
      {.layout = kNN, .mnk = {33, 333, 70}, .extra = 48, .stored = kNF4},
      {.layout = kNN, .mnk = {512, 192, 140}, .extra = 16, .stored = kNF4, .accumulate = true},
      {.layout = kNN, .mnk = {140, 320, 600}, .extra = 16, .stored = kNF4, .joined_a = true},
      {.layout = kNN, .mnk = {70, 128, 172}, .extra = 16, .stored = kNF4Single},
      {.layout = kNN, .mnk = {70, 172, 33}, .stored = kNF4Single},
      {.layout = kNN, .mnk = {70, 192, 600}, .extra = 16, .stored = kInt8},
      {.layout = kNN, .mnk = {33, 333, 70}, .stored = kInt8, .accumulate = true},
      {.layout = kNT, .mnk = {33, 70, 352}, .extra = 16, .stored = kQ80},
      {.layout = kNT, .mnk = {3, 70, 96}, .stored = kQ50, .accumulate = true},
      {.layout = kNT, .mnk = {140, 131, 512}, .extra = 16, .stored = kQ4K, .joined_a = true},
      {.layout = kNT, .mnk = {17, 131, 768}, .stored = kQ6K, .f32 = true},
      {.layout = kNN, .mnk = {70, 160, 131}, .extra = 16, .stored = kQ40, .accumulate = true},
      {.layout = kNN, .mnk = {33, 512, 70}, .stored = kQ5K, .scale = 0.5F},
      {.layout = kNT, .mnk = {140, 131, 352}, .extra = 16, .stored = DType::kMxfp4},
      {.layout = kNN, .mnk = {33, 192, 140}, .stored = DType::kMxfp4},
      {.layout = kNT, .mnk = {33, 70, 333}, .extra = 16, .stored = DType::kFp8},
      {.layout = kNN, .mnk = {70, 300, 140}, .stored = DType::kFp8},
      {.layout = kNT, .mnk = {3, 70, 1152}, .stored = DType::kFp8},
      {.layout = kNT, .mnk = {70, 70, 320}, .stored = mlx_type_for({4, 64, kBF16})},
      {.layout = kNN, .mnk = {33, 512, 70}, .stored = DType::kQ3K},
      {.layout = kNT, .mnk = {70, 70, 512}, .stored = DType::kIq3S},
  };
  // Each further type would be one more large kernel for every compiler and emulator. They share this
  // kernel's code with the cases above, and their own with those of Copy and Project.
  add_matmuls(cases, rows);
}

void add_cases(CasesOf<ops::Matmul>& cases) {
  add_dense_matmuls(cases);
  add_quantized_matmuls(cases);
}

// The short k is too short for any chip to split, and the long one fills the kernel's pipeline.
void add_like(Cases& cases, const ops::Matmul& op) {
  const bool joined_a = op.joins_a();
  const bool joined_b = op.joins_b();
  const bool quantized = is_quantized(op.b.type);
  // Generation's few rows may have kernels of their own.
  const int64_t m = quantized && op.out.rows <= 8 ? op.out.rows : op.out.rows <= 64 ? kRows : 140;
  for (const int64_t k : {joined_a || joined_b ? 104 : 100, 600}) {
    MatmulCase each{.layout = op.layout,
                    .mnk = {m, op.out.cols <= 64 ? 48 : 270, k},
                    .extra = 16,
                    .scale = 0.5F,
                    .accumulate = op.accumulate,
                    .f32 = is_f32(op.out),
                    .joined_a = joined_a,
                    .joined_b = joined_b,
                    .addend = static_cast<bool>(op.addend)};
    if (quantized) {
      each.stored = op.b.type;
      int64_t& stored_width = each.mnk[op.layout == kNT ? 2 : 1];
      stored_width = op.b.cols <= 64 ? op.b.cols : aligned_like(op.b, std::max<int64_t>(stored_width, 65));
    }
    cases.add(joined(static_cast<int>(op.layout), m, each.mnk[1], each.mnk[2], each.accumulate, each.f32,
                     joined_a, joined_b, each.addend) +
                  (quantized ? fmt::format("_{}", name_of(op.b.type)) : ""),
              each);
  }
}

// The cases of add_like always have an extra product, for which a library may decline them.
void add_library_forms(Cases& cases, const ops::Matmul& op) {
  const bool f32 = is_f32(op.out), addend = static_cast<bool>(op.addend);
  cases.add(fmt::format("plain_{}_{}_{}_{}", static_cast<int>(op.layout), op.accumulate, f32, addend),
            MatmulCase{.layout = op.layout,
                       .mnk = {140, 270, 600},
                       .scale = 0.5F,
                       .accumulate = op.accumulate,
                       .f32 = f32,
                       .addend = addend});
}

// The length of each row, or of each column.
std::vector<double> norms(const HostMatrix& matrix, bool of_columns) {
  std::vector<double> result(of_columns ? matrix.cols : matrix.rows);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = 0; col < matrix.cols; ++col) {
      result[of_columns ? col : row] += matrix(row, col) * matrix(row, col);
    }
  }
  for (double& each : result) each = std::sqrt(each);
  return result;
}

void add_errors(ErrorModel& m, const ops::Matmul& op) {
  const double relative = sum_error(op.depth() + op.extra_depth());
  // The magnitudes of a dot product's terms sum to at most the product of the two lengths.
  const auto add_product = [&](std::string_view a_name, std::string_view b_name) {
    const std::vector<double> a = norms(m.before.at(a_name), op.layout == ops::Layout::kTN);
    const std::vector<double> b = norms(m.before.at(b_name), op.layout != ops::Layout::kNT);
    m.add("out", [&](int64_t row, int64_t col) { return relative * abs(op.scale) * a[row] * b[col]; });
  };
  add_product("a", "b");
  if (op.extra_a) add_product("extra_a", "extra_b");
  if (op.accumulate) m.add_relative("out", relative, m.before.at("out"));
  if (op.addend) m.add_relative("out", relative, m.before.at("addend"));
}

}  // namespace

TEMPER_MATMUL_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
