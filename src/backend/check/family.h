#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "backend/check/case_tensors.h"
#include "backend/check/error_model.h"
#include "backend/check/op_table.h"
#include "base/integers.h"
#include "quant/quantized.h"

// What each family's file is made of. A struct such as CopyCase describes a case, and its make() builds the
// op. Where a type may be act or f32, a flag asks for f32.
namespace temper::cases {

using enum DType;
using enum ops::Layout;
using enum ops::Pairing;
using enum ops::Activation;

// Cuts column slices off a matrix, from left to right, each starting where a GPU allows.
struct Slicer {
  Tensor matrix;
  int64_t at = 0;

  Tensor take(int64_t cols) {
    return matrix.slice_cols(std::exchange(at, at + round_up(cols, kRowAlignment)), cols);
  }
};

// Each row has a large value at one end, so that a sum that misses it is wrong by more than bf16's rounding.
inline Tensor spiked_input(CaseTensors& t, DType type, int64_t rows, int64_t cols) {
  return t.filled(type, rows, cols, [&](int64_t row, int64_t col) {
    const bool is_spike = col == (row % 2 == 0 ? cols - 1 : 0);
    return is_spike ? std::sqrt(static_cast<float>(cols)) / 4 : t.random().symmetric(1);
  });
}

// `count` different numbers below `limit` in no order, with both ends among them if there is room.
inline std::vector<int32_t> distinct_indices(CaseTensors& t, int64_t count, int64_t limit) {
  std::vector<int32_t> values(limit);
  std::iota(values.begin(), values.end(), 0);
  t.random().shuffle(values);
  std::stable_partition(values.begin(), values.end(), [&](int32_t i) { return i == 0 || i == limit - 1; });
  values.resize(count);
  return values;
}

inline ops::DropoutMask random_mask(CaseTensors& t, int64_t rows, bool drops = true) {
  if (!drops) return {};
  std::vector<int32_t> keys(rows);
  for (int32_t& key : keys) key = static_cast<int32_t>(t.random().next());
  return {t.integers(keys), 0.3F, 0x9000'0007U};
}

inline ops::Fp8Rows fp8_output(CaseTensors& t, int64_t rows, int64_t cols) {
  return {t.output(kI32, rows, cols / ops::kCodesInWord), t.output(kF32, 1, rows)};
}

using FloatLimits = std::numeric_limits<float>;

// For add_like.
constexpr int64_t kRows = 33;
// A size at which fused LoRA products sum across groups both ways.
constexpr int64_t kLoraRows = 270;
constexpr int64_t kLoraCols = 556;

inline bool is_f32(const Tensor& tensor) { return tensor.type == kF32; }

// Launchers choose kernels by whether a size is above 64 or above 1024. This keeps both, and a ragged end.
inline int64_t small_width(int64_t width) { return width <= 1024 ? width : 1032 + width % 8; }

// About `size`, and like the width of `matrix` a multiple of 64, 32, 16, 8, 4 or 2, or odd: that decides how
// a quantised matrix's rows lie among its blocks and bytes. GGUF's rows keep their odd blocks.
inline int64_t aligned_like(const Tensor& matrix, int64_t size) {
  const int64_t unit = !is_gguf_type(matrix.type)           ? kQuantizedBlock
                       : block_of(matrix.type).values == 32 ? 256
                                                            : 512;
  return round_up(size, unit) + matrix.cols % unit;
}

// A cap that the cases' scores and logits reach.
inline float cap_like(float soft_cap) { return soft_cap > 0 ? 3 : 0; }

// An optional tensor, as a field of a case, says whether it is given.
inline bool as_field(const Tensor& optional) { return static_cast<bool>(optional); }
template <class Field>
Field as_field(Field field) {
  return field;
}

// A case's name, from its fields.
template <class... Fields>
std::string joined(const Fields&... fields) {
  return fmt::to_string(fmt::join(std::array{static_cast<double>(as_field(fields))...}, "_"));
}

template <class Case>
OpCase named_case(std::string name, const Case& description) {
  return {std::move(name), [description](CaseTensors& t) { return description.make(t); }};
}

// Adds cases to a table, under an op's name.
struct Cases {
  std::vector<OpCase>& table;
  std::string_view op;

  template <class Case>
  void add(std::string_view name, const Case& description) {
    table.push_back(named_case(fmt::format("{}/{}", op, name), description));
  }

  template <class Case>
  void add_both_passes(std::string_view name, Case description) {
    add(name, description);
    description.backward = true;
    table.push_back(named_case(fmt::format("{}_backward/{}", op, name), description));
  }

  template <class Case, class... Fields>
  void make(const Fields&... fields) {
    add(joined(fields...), Case{as_field(fields)...});
  }
};

template <class Op>
struct CasesOf : Cases {};

// A family's file defines overloads with these names, and ends by passing TEMPER_DEFINE_CHECKS to its list of
// ops.
template <class Op>
struct OpChecks {
  // The op's rows of the table. Cases stay small, and share their layouts, types and head sizes where they
  // can: the table also runs in a GPU emulator, which is slow and compiles a kernel for each combination.
  void (*add_cases)(CasesOf<Op>&);
  void (*add_like)(Cases&, const Op&);           // see cases_like()
  void (*add_library_forms)(Cases&, const Op&);  // see library_cases_like()
  void (*add_errors)(ErrorModel&, const Op&);    // what the op may lose before its results are stored
};

// The defaults. A backward op's rows may come from its forward op's add_both_passes.
template <class Op>
void add_cases(CasesOf<Op>& /*cases*/) {}
template <class Op>
void add_library_forms(Cases& /*cases*/, const Op& /*op*/) {}
template <class Op>
void add_errors(ErrorModel& m, const Op& /*op*/) {
  m.add_default();
}

#define TEMPER_DECLARE_CHECKS(Name) OpChecks<ops::Name> checks_of(const ops::Name&);
TEMPER_ALL_OPS(TEMPER_DECLARE_CHECKS)
#define TEMPER_DEFINE_CHECKS(Name)                               \
  OpChecks<ops::Name> checks_of(const ops::Name&) {              \
    return {add_cases, add_like, add_library_forms, add_errors}; \
  }

}  // namespace temper::cases
