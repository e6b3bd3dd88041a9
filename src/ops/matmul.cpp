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

void Matmul::check(const ShapeCheck& c) const {
  c.want(out, c.act_or_f32(out));
  const auto factor = [&](const Tensor& t, DType type, int64_t outer, int64_t k, bool k_first) {
    c.want(t, type, k_first ? k : outer, k_first ? outer : k);
  };
  const bool a_k_first = layout == Layout::kTN;
  const bool b_k_first = layout != Layout::kNT;
  factor(a, c.act, out.rows, depth(), a_k_first);
  const bool quantized = is_quantized(b.type) && layout != Layout::kTN;
  factor(b, quantized ? b.type : c.weight(b), out.cols, depth(), b_k_first);
  if (addend && accumulate) c.refuse("cannot both accumulate and take an addend");
  if (addend) c.want(addend, out.type, out);
  if (!extra_a && !extra_b) return;
  factor(extra_a, c.act, out.rows, extra_depth(), a_k_first);
  factor(extra_b, c.act, out.cols, extra_depth(), b_k_first);
}

// The size left out is the count of tokens.
std::string Matmul::kind() const {
  if (layout == Layout::kTN) return fmt::format("tn m={} n={}", out.rows, out.cols);
  return fmt::format("{} n={} k={} {}", name_of(layout), out.cols, depth(), temper::name_of(b.type));
}

}  // namespace temper::ops
