#include <fmt/ranges.h>

#include "backend/check/case_kinds.h"

namespace temper {
namespace {

using namespace cases;

constexpr int64_t kRows = 33;
// Riders sum across groups both ways.
constexpr int64_t kRiderRows = 270;
constexpr int64_t kRiderCols = 556;

// Launchers choose kernels by whether a size is above 64 or above 1024. This keeps both, and a ragged end.
int64_t small_width(int64_t width) { return width <= 1024 ? width : 1032 + width % 8; }

// About `size`, and like `width` a multiple of 64, 32, 16, 8, 4 or 2, or odd: that decides how a quantised
// matrix's rows lie among its blocks and bytes.
int64_t aligned_like(int64_t width, int64_t size) {
  return round_up(size, kQuantizedBlock) + width % kQuantizedBlock;
}

// Whether `extra` starts where `main` ends: below it, or else to its right.
bool continues(const Tensor& main, const Tensor& extra, bool below) {
  const int64_t elements = below ? main.rows * main.stride : main.cols;
  return extra && extra.buffer == main.buffer && extra.type == main.type && extra.stride == main.stride &&
         extra.offset == main.offset + elements * size_of(main.type);
}

class Maker {
 public:
  explicit Maker(std::string_view op) : op_(op) {}
  Table take() { return std::move(table_); }

  void operator()(const ops::Copy& op) {
    if (is_quantized(op.from.type)) {
      const int64_t cols = aligned_like(op.from.cols, 172);
      return add(table_, fmt::format("{}_{}", name(cols), name_of(op.from.type)),
                 DequantizeCase{131, cols, op.from.type});
    }
    make<CopyCase>(kRows, 172, is_f32(op.from), is_f32(op.to), op.accumulate);
  }

  void operator()(const ops::Clear& op) { make<ClearCase>(kRows, 172, is_f32(op.out)); }

  void operator()(const ops::GatherRows& op) { make<GatherCase>(kRows, small_width(op.out.cols), 9); }

  void operator()(const ops::GatherRowsBackward& op) {
    make<GatherBackwardCase>(kRows, small_width(op.grad_out.cols), 9, is_f32(op.grad_table));
  }

  // The short k is too short for any chip to split, and the long one fills the kernel's pipeline.
  void operator()(const ops::Matmul& op) {
    const bool joined_a = continues(op.a, op.extra_a, op.layout == kTN);
    const bool joined_b = continues(op.b, op.extra_b, op.layout != kNT);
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
        stored_width =
            op.b.cols <= 64 ? op.b.cols : aligned_like(op.b.cols, std::max<int64_t>(stored_width, 65));
      }
      add(table_,
          name(static_cast<int>(op.layout), m, each.mnk[1], each.mnk[2], each.accumulate, each.f32, joined_a,
               joined_b, each.addend) +
              (quantized ? fmt::format("_{}", name_of(op.b.type)) : ""),
          each);
    }
  }

  void operator()(const ops::RmsNorm& op) {
    make<NormCase>(3, small_width(op.x.cols), static_cast<bool>(op.residual));
  }

  void operator()(const ops::RmsNormBackward& op) {
    make<NormCase>(3, small_width(op.sum.cols), static_cast<bool>(op.grad_sum), true);
  }

  void operator()(const ops::Rope& op) {
    add(table_, name(op.head_size, op.table.cols, static_cast<int>(op.pairing), op.inverse),
        RopeCase{kRows, 3, op.head_size, op.table.cols / 2, op.pairing, op.inverse});
  }

  void operator()(const ops::Attention& op, bool backward = false) {
    add(table_, name(op.head_size),
        AttentionCase{.segments = {kRows, 1, 140},
                      .heads = 2,
                      .kv_heads = 1,
                      .head_size = op.head_size,
                      .backward = backward});
    if (op.segments) {
      add(table_, name(op.head_size) + "_segments",
          SegmentsCase{{kRows, 1, 140, 0}, 4, 2, op.head_size, 256, backward});
    }
  }

  void operator()(const ops::AttentionBackward& op) { (*this)(op.forward, true); }

  void operator()(const ops::LoraBackward& op) {
    make<LoraBackwardCase>(kRiderRows, kRiderCols, op.lora.b.cols, true);
  }
  void operator()(const ops::SwiGlu& op) { make_swiglu(false, op.of_out.t.cols); }
  void operator()(const ops::SwiGluBackward& op) { make_swiglu(true, op.of_out.u.cols); }

  void operator()(const ops::CrossEntropy& op) {
    make<CrossEntropyCase>(3, op.logits.cols <= 1024 ? op.logits.cols : 163843, 0.0F,
                           static_cast<bool>(op.gradient_scales));
  }

  void operator()(const ops::SumOfSquares& /*op*/) { make<SumOfSquaresCase>(5001); }
  void operator()(const ops::AdamW& op) {
    make<AdamWCase>(5001, 7, 9.0F, 1.0F, 0.5F, static_cast<bool>(op.working),
                    static_cast<bool>(op.moment_scales));
  }

 private:
  static bool is_f32(const Tensor& tensor) { return tensor.type == kF32; }

  template <class... Fields>
  std::string name(Fields... fields) const {
    return fmt::format("{}/{}", op_, fmt::join(std::array{static_cast<double>(fields)...}, "_"));
  }

  template <class Case, class... Fields>
  void make(Fields... fields) {
    add(table_, name(fields...), Case{fields...});
  }

  void make_swiglu(bool backward, int64_t rank) {
    make<SwiGluCase>(rank > 0 ? kRiderRows : kRows, rank > 0 ? kRiderCols : 172, 6.0F, backward, true, rank,
                     true);
  }

  std::string_view op_;
  Table table_;
};

}  // namespace

std::vector<OpCase> cases_like(const ops::Op& op) {
  Maker maker(ops::name_of(op));
  std::visit(maker, op);
  return maker.take();
}

}  // namespace temper
