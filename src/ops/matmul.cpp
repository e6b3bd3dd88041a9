#include "ops/matmul.h"

#include <fmt/format.h>

namespace temper::ops {
namespace {

bool continues(const Tensor& main, const Tensor& extra, bool below) {
  // By owner, since in a dry run the addresses may all be null.
  const bool one_block = !main.buffer.owner_before(extra.buffer) && !extra.buffer.owner_before(main.buffer);
  const int64_t next = main.offset + (below ? main.rows * main.stride : main.cols) * size_of(main.type);
  return extra && one_block && extra.type == main.type && extra.offset == next &&
         extra.stride == main.stride && (below || main.cols + extra.cols <= main.stride);
}

}  // namespace

bool Matmul::joins_a() const { return continues(a, extra_a, layout == Layout::kTN); }
bool Matmul::joins_b() const { return continues(b, extra_b, layout != Layout::kNT); }

void Matmul::describe(Signature& s) {
  const auto a_shape = [&](int64_t k) {
    return layout == Layout::kTN ? Shape(k, out.rows) : Shape(out.rows, k);
  };
  const auto b_shape = [&](int64_t k) {
    return layout == Layout::kNT ? Shape(out.cols, k) : Shape(k, out.cols);
  };
  s.add(accumulate ? kReadWrite : kWrite, "out", out, s.act_or_f32(out));
  s.in("a", a, s.act, a_shape(depth()));
  s.in("b", b, is_quantized(b.type) && layout != Layout::kTN ? b.type : s.weight_type(b), b_shape(depth()));
  if (addend && accumulate) s.refuse("cannot both accumulate and take an addend");
  if (addend) s.in("addend", addend, out.type, out);
  if (!extra_a && !extra_b) return;
  s.in("extra_a", extra_a, s.act, a_shape(extra_depth()));
  s.in("extra_b", extra_b, s.act, b_shape(extra_depth()));
}

// The size left out is the count of tokens.
std::string Matmul::kind() const {
  if (layout == Layout::kTN) return fmt::format("tn m={} n={}", out.rows, out.cols);
  return fmt::format("{} n={} k={} {}", name_of(layout), out.cols, depth(), temper::name_of(b.type));
}

}  // namespace temper::ops
