#include "backend/check/family.h"
#include "quant/affine.h"
#include "quant/type_choices.h"

namespace temper::cases {
namespace {

// An odd number of blocks starts the rows at every alignment.
int64_t odd_blocks(DType type) { return block_of(type).values * (block_of(type).values == 32 ? 11 : 3); }

struct CopyCase {
  int64_t rows, cols;
  bool from_f32 = false, to_f32 = false, accumulate = false;

  ops::Op make(CaseTensors& t) const {
    const DType to = to_f32 ? kF32 : t.act();
    return ops::Copy{t.input(from_f32 ? kF32 : t.act(), rows, cols),
                     accumulate ? t.input(to, rows, cols) : t.output(to, rows, cols), accumulate};
  }
};

struct DequantizeCase {
  int64_t rows, cols;
  DType stored;

  ops::Op make(CaseTensors& t) const { return ops::Copy{t.weight(stored, rows, cols), t.output(rows, cols)}; }
};

void add_cases(CasesOf<ops::Copy>& cases) {
  cases.add("33x172", CopyCase{33, 172});
  cases.add("70x7_accumulate", CopyCase{.rows = 70, .cols = 7, .accumulate = true});
  cases.add("1x20001_from_f32", CopyCase{.rows = 1, .cols = 20001, .from_f32 = true});
  cases.add("31x1_to_f32_accumulate", CopyCase{.rows = 31, .cols = 1, .to_f32 = true, .accumulate = true});
  for (const DType stored : types_where(is_quantized)) {
    if (is_gguf_type(stored)) continue;
    for (const auto& [rows, cols] : {std::pair{70, 576}, {131, 172}, {33, 7}})
      cases.add(fmt::format("{}x{}_from_{}", rows, cols, name_of(stored)),
                DequantizeCase{rows, cols, stored});
  }
  cases.add("1x20001_from_nf4", DequantizeCase{1, 20001, kNF4});
  for (const DType stored : types_where(is_gguf_type)) {
    const int64_t cols = odd_blocks(stored);
    cases.add(fmt::format("37x{}_from_{}", cols, name_of(stored)), DequantizeCase{37, cols, stored});
  }
}

void add_like(Cases& cases, const ops::Copy& op) {
  if (is_quantized(op.from.type)) {
    const int64_t cols = aligned_like(op.from, 172);
    return cases.add(fmt::format("{}_{}", joined(cols), name_of(op.from.type)),
                     DequantizeCase{131, cols, op.from.type});
  }
  cases.make<CopyCase>(kRows, 172, is_f32(op.from), is_f32(op.to), op.accumulate);
}

struct ClearCase {
  int64_t rows, cols;
  bool f32 = false;

  ops::Op make(CaseTensors& t) const { return ops::Clear{t.output(f32 ? kF32 : t.act(), rows, cols)}; }
};

void add_cases(CasesOf<ops::Clear>& cases) {
  cases.add("33x7", ClearCase{33, 7});
  cases.add("70x576_f32", ClearCase{.rows = 70, .cols = 576, .f32 = true});
}

void add_like(Cases& cases, const ops::Clear& op) { cases.make<ClearCase>(kRows, 172, is_f32(op.out)); }

struct GatherCase {
  int64_t rows, cols, entries;
  std::optional<DType> stored;  // the table is a weight of this type

  ops::Op make(CaseTensors& t) const {
    return ops::GatherRows{stored ? t.weight(*stored, entries, cols) : t.input(entries, cols),
                           t.indices(rows, entries), t.output(rows, cols)};
  }
};

void add_cases(CasesOf<ops::GatherRows>& cases) {
  // The kernel decodes as Copy's does, so one type of each family will do.
  using enum DType;
  for (const DType stored :
       {kQ80, kQ40, kQ50, kQ4K, kQ5K, kQ6K, kQ2K, kIq3S, mlx_type_for({4, 64, kBF16}).value()}) {
    const int64_t cols = odd_blocks(stored);
    cases.add(fmt::format("9x{}_{}_weight", cols, name_of(stored)), GatherCase{9, cols, 20, stored});
  }
  cases.add("70x576_bf16_weight", GatherCase{70, 576, 50, kBF16});
  cases.add("31x7_f16_weight", GatherCase{31, 7, 9, kF16});
  cases.add("1x172_f32_weight", GatherCase{1, 172, 9, kF32});
  cases.add("33x172", GatherCase{33, 172, 70});
}

void add_like(Cases& cases, const ops::GatherRows& op) {
  if (!is_gguf_type(op.table.type)) return cases.make<GatherCase>(kRows, small_width(op.out.cols), 9);
  const int64_t cols = op.out.cols <= 1024 ? op.out.cols : aligned_like(op.table, 1032);
  cases.add(fmt::format("{}_{}", joined(cols), name_of(op.table.type)),
            GatherCase{9, cols, 9, op.table.type});
}

// No rounding but that of storing the result.
void add_errors(ErrorModel& /*m*/, const ops::Copy& /*op*/) {}
void add_errors(ErrorModel& /*m*/, const ops::Clear& /*op*/) {}
void add_errors(ErrorModel& /*m*/, const ops::GatherRows& /*op*/) {}

struct GatherBackwardCase {
  int64_t rows, cols, entries;
  bool f32 = false;

  ops::Op make(CaseTensors& t) const {
    return ops::GatherRowsBackward{t.input(rows, cols), t.indices(rows, entries),
                                   t.input(f32 ? kF32 : t.act(), entries, cols)};
  }
};

void add_cases(CasesOf<ops::GatherRowsBackward>& cases) {
  cases.add("70x172_repeats", GatherBackwardCase{70, 172, 5});
  cases.add("33x576_f32", GatherBackwardCase{.rows = 33, .cols = 576, .entries = 70, .f32 = true});
  cases.add("1x7", GatherBackwardCase{1, 7, 3});
}

void add_like(Cases& cases, const ops::GatherRowsBackward& op) {
  cases.make<GatherBackwardCase>(kRows, small_width(op.grad_out.cols), 9, is_f32(op.grad_table));
}

void add_errors(ErrorModel& m, const ops::GatherRowsBackward& op) {
  const HostMatrix& grad_out = m.before.at("grad_out");
  const HostMatrix& table = m.before.at("grad_table");
  HostMatrix& error = m.errors.at("grad_table");
  for (int64_t i = 0; i < grad_out.rows; ++i) {
    const auto row = static_cast<int64_t>(m.before.at("index")(0, i));
    for (int64_t col = 0; col < grad_out.cols; ++col) {
      error(row, col) += sum_error(op.index.cols) * (abs(grad_out(i, col)) + abs(table(row, col)));
    }
  }
}

struct SumRowsCase {
  std::vector<int32_t> counts;  // of each entry's rows
  int64_t cols;

  ops::Op make(CaseTensors& t) const {
    std::vector<int32_t> starts{0};
    for (const int32_t count : counts) starts.push_back(starts.back() + count);
    return ops::SumRows{t.input(starts.back(), cols), t.integers(starts),
                        t.integers(distinct_indices(t, starts.back(), starts.back())),
                        t.output(std::ssize(counts), cols)};
  }
};

void add_cases(CasesOf<ops::SumRows>& cases) {
  cases.add("172_uneven", SumRowsCase{{0, 33, 1, 4, 0, 5, 1, 0}, 172});
  cases.add("2100", SumRowsCase{{1, 2, 1}, 2100});
  cases.add("7_one_row", SumRowsCase{{1}, 7});
}

void add_like(Cases& cases, const ops::SumRows& /*op*/) { cases.add("172", SumRowsCase{{9, 0, 1, 4}, 172}); }

// A case's values are at most 1 in size.
void add_errors(ErrorModel& m, const ops::SumRows& /*op*/) {
  const HostMatrix& starts = m.before.at("starts");
  m.add("out", [&](int64_t row, int64_t) {
    const double count = starts(0, row + 1) - starts(0, row);
    return count * sum_error(static_cast<int64_t>(count));
  });
}

}  // namespace

TEMPER_COPY_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
