#include "backend/check/family.h"

namespace temper::cases {
namespace {

constexpr int64_t kPositions = 40;

Tensor rope_table(CaseTensors& t, int64_t pairs, double magnitude = 1) {
  return t.filled(kF32, kPositions, 2 * pairs, [&](int64_t position, int64_t col) {
    const double angle = position * std::pow(100.0, -static_cast<double>(col % pairs) / pairs);
    return static_cast<float>(magnitude * (col < pairs ? std::cos(angle) : std::sin(angle)));
  });
}

// The length of the pair that a value belongs to, over which a rotation in halves spreads its errors.
double size_of_pair(const HostMatrix& heads, int64_t row, int64_t col, int64_t head_size, int64_t pairs) {
  const int64_t i = col % head_size;
  return std::hypot(heads(row, col), i < 2 * pairs ? heads(row, i < pairs ? col + pairs : col - pairs) : 0);
}

// The heads differ in size, and the smallest are near the root of epsilon.
struct HeadNormCase {
  int64_t rows, heads, head_size;
  bool backward = false, in_place = false;
  int64_t pairs = 0;  // that are rotated

  ops::Op make(CaseTensors& t) const {
    const int64_t width = heads * head_size;
    const Tensor x = t.filled(t.act(), rows, width, [&](int64_t row, int64_t col) {
      return std::ldexp(t.random().symmetric(2), -static_cast<int>((row + col / head_size) % 4));
    });
    const Tensor weight = t.input(kF32, 1, head_size, 2);
    const Tensor table = pairs > 0 ? rope_table(t, pairs) : Tensor();
    const Tensor positions = pairs > 0 ? t.indices(rows, kPositions) : Tensor();
    if (!backward) return ops::HeadNorm{x, weight, t.output(rows, width), 0.01F, table, positions};
    const Tensor grad = t.input(rows, width);
    return ops::HeadNormBackward{x,     weight, grad,     in_place ? grad : t.output(rows, width),
                                 0.01F, table,  positions};
  }
};

void add_cases(CasesOf<ops::HeadNorm>& cases) {
  cases.add_both_passes("33x3x128", HeadNormCase{.rows = 33, .heads = 3, .head_size = 128, .in_place = true});
  cases.add_both_passes("5x5x20", HeadNormCase{5, 5, 20});
  cases.add_both_passes("1x2x256", HeadNormCase{1, 2, 256});
  cases.add_both_passes("3x2x512", HeadNormCase{3, 2, 512});
  cases.add_both_passes("9x3x64_rotated",
                        HeadNormCase{.rows = 9, .heads = 3, .head_size = 64, .in_place = true, .pairs = 32});
  cases.add_both_passes("5x2x100_partly_rotated",
                        HeadNormCase{.rows = 5, .heads = 2, .head_size = 100, .pairs = 21});
}

void add_like(Cases& cases, const ops::HeadNorm& op) {
  cases.make<HeadNormCase>(kRows, 3, op.weight.cols, false, false, op.table.cols / 2);
}

void add_like(Cases& cases, const ops::HeadNormBackward& op) {
  cases.make<HeadNormCase>(kRows, 3, op.weight.cols, true, true, op.table.cols / 2);
}

void add_errors(ErrorModel& m, const ops::HeadNorm& op) {
  m.add("out", [&](int64_t row, int64_t col) {
    return sum_error(op.weight.cols) *
           size_of_pair(m.wanted.at("out"), row, col, op.weight.cols, op.table.cols / 2);
  });
}

void add_errors(ErrorModel& m, const ops::HeadNormBackward& op) {
  const HostMatrix& grad_out = m.before.at("grad_out");
  HostMatrix sizes = grad_out;
  for (int64_t i = 0; i < std::ssize(sizes.values); ++i)
    sizes.values[i] =
        size_of_pair(grad_out, i / sizes.cols, i % sizes.cols, op.weight.cols, op.table.cols / 2);
  add_norm_gradient(m.errors.at("grad_x"), m.before.at("x"), m.before.at("weight"), sizes, op.epsilon,
                    sum_error(op.weight.cols));
}

struct RopeCase {
  int64_t rows, heads, head_size, pairs;
  ops::Pairing pairing;
  bool inverse = false;

  ops::Op make(CaseTensors& t) const {
    const Tensor table = rope_table(t, pairs);
    return ops::Rope{
        t.input(rows, heads * head_size), table, t.indices(rows, kPositions), head_size, pairing, inverse};
  }
};

void add_cases(CasesOf<ops::Rope>& cases) {
  cases.add("halves_head64", RopeCase{70, 3, 64, 32, kHalves});
  cases.add("halves_head100_inverse", RopeCase{33, 2, 100, 50, kHalves, /*inverse=*/true});
  cases.add("halves_head8_partial", RopeCase{1, 5, 8, 3, kHalves});
  cases.add("adjacent_head8", RopeCase{31, 8, 8, 4, kAdjacent});
  cases.add("adjacent_head100_partial_inverse", RopeCase{33, 2, 100, 21, kAdjacent, /*inverse=*/true});
}

void add_like(Cases& cases, const ops::Rope& op) {
  cases.make<RopeCase>(kRows, 3, op.head_size, op.table.cols / 2, op.pairing, op.inverse);
}

void add_errors(ErrorModel& m, const ops::Rope& /*op*/) {
  const HostMatrix& x = m.before.at("x");
  HostMatrix& error = m.errors.at("x");
  for (int64_t row = 0; row < x.rows; ++row) {
    const auto position = static_cast<int64_t>(m.before.at("positions")(0, row));
    const double term = largest_in_row(x, row) * largest_in_row(m.before.at("table"), position);
    std::fill_n(&error(row, 0), x.cols, 4 * kF32Step * term);
  }
}

// q, k and v lie side by side in one matrix.
struct StoreKeysCase {
  int64_t rows, heads, kv_heads, head_size;
  int64_t pairs;  // 0 for no rotation
  bool norm = false, q_table = false;

  ops::Op make(CaseTensors& t) const {
    const int64_t width = heads * head_size, kv_width = kv_heads * head_size, capacity = rows + 9;
    Slicer qkv{t.input(rows, round_up(width, kRowAlignment) + 2 * round_up(kv_width, kRowAlignment))};
    const auto norm_weight = [&] { return norm ? t.input(kF32, 1, head_size, 2) : Tensor(); };
    return ops::StoreKeys{.q = qkv.take(width),
                          .k = qkv.take(kv_width),
                          .v = qkv.take(kv_width),
                          .q_norm = norm_weight(),
                          .k_norm = norm_weight(),
                          .table = pairs > 0 ? rope_table(t, pairs) : Tensor(),
                          .positions = pairs > 0 ? t.indices(rows, kPositions) : Tensor(),
                          .slots = t.integers(distinct_indices(t, rows, capacity)),
                          .keys = t.input(capacity, kv_width),
                          .values = t.input(capacity, kv_width),
                          .head_size = head_size,
                          .epsilon = 0.05F,
                          .q_table = q_table ? rope_table(t, pairs, 1.25) : Tensor()};
  }
};

void add_cases(CasesOf<ops::StoreKeys>& cases) {
  cases.add("head64", StoreKeysCase{8, 9, 3, 64, 32});
  cases.add("head128_norm", StoreKeysCase{33, 4, 2, 128, 64, /*norm=*/true});
  cases.add("head256_norm_no_rotation", StoreKeysCase{1, 2, 1, 256, 0, /*norm=*/true});
  cases.add("head100_partial", StoreKeysCase{3, 3, 3, 100, 21});
  cases.add("head512_norm_q_table", StoreKeysCase{2, 2, 1, 512, 256, /*norm=*/true, /*q_table=*/true});
}

void add_like(Cases& cases, const ops::StoreKeys& op) {
  cases.make<StoreKeysCase>(3, op.q.cols / op.head_size, op.k.cols / op.head_size, op.head_size,
                            op.table.cols / 2, op.q_norm, op.q_table);
}

// The norm's result may be rounded before the rotation.
void add_errors(ErrorModel& m, const ops::StoreKeys& op) {
  const double relative = 4 * kF32Step + (op.q_norm ? m.act_rounding + sum_error(op.head_size) : 0);
  const auto add_row = [&](std::string_view name, int64_t row) {
    const HostMatrix& wanted = m.wanted.at(name);
    HostMatrix& error = m.errors.at(name);
    for (int64_t col = 0; col < wanted.cols; ++col)
      error(row, col) = relative * size_of_pair(wanted, row, col, op.head_size, op.table.cols / 2);
  };
  for (int64_t row = 0; row < op.q.rows; ++row) {
    add_row("q", row);
    add_row("keys", static_cast<int64_t>(m.before.at("slots")(0, row)));
  }
}

struct SplitHeadsCase {
  int64_t rows, heads, head_size;
  bool inverse = false;

  ops::Op make(CaseTensors& t) const {
    const int64_t width = heads * head_size;
    if (inverse)
      return ops::SplitHeads{t.output(rows, 2 * width), t.input(rows, width), t.input(rows, width), head_size,
                             true};
    return ops::SplitHeads{t.input(rows, 2 * width), t.output(rows, width), t.output(rows, width), head_size};
  }
};

void add_cases(CasesOf<ops::SplitHeads>& cases) {
  cases.add("9x3x64", SplitHeadsCase{9, 3, 64});
  cases.add("5x3x22_inverse", SplitHeadsCase{5, 3, 22, /*inverse=*/true});
}

void add_like(Cases& cases, const ops::SplitHeads& op) {
  cases.make<SplitHeadsCase>(9, 3, op.head_size, op.inverse);
}
void add_errors(ErrorModel& /*m*/, const ops::SplitHeads& /*op*/) {}

}  // namespace

TEMPER_HEADS_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
