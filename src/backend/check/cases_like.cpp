#include <fmt/ranges.h>

#include "backend/check/case_kinds.h"
#include "quant/quantized.h"

namespace temper {
namespace {

using namespace cases;

constexpr int64_t kRows = 33;
// Riders sum across groups both ways.
constexpr int64_t kLoraRows = 270;
constexpr int64_t kLoraCols = 556;

// Launchers choose kernels by whether a size is above 64 or above 1024. This keeps both, and a ragged end.
int64_t small_width(int64_t width) { return width <= 1024 ? width : 1032 + width % 8; }

// About `size`, and like the width of `matrix` a multiple of 64, 32, 16, 8, 4 or 2, or odd: that decides how
// a quantised matrix's rows lie among its blocks and bytes. GGUF's rows keep their odd blocks.
int64_t aligned_like(const Tensor& matrix, int64_t size) {
  const int64_t unit = !is_gguf_type(matrix.type)             ? kQuantizedBlock
                       : gguf_block(matrix.type).values == 32 ? 256
                                                              : 512;
  return round_up(size, unit) + matrix.cols % unit;
}

// A cap that the cases' scores and logits reach.
float cap_like(float soft_cap) { return soft_cap > 0 ? 3 : 0; }

class Maker {
 public:
  explicit Maker(std::string_view op) : op_(op) {}
  Table take() { return std::move(table_); }

  void operator()(const ops::Copy& op) {
    if (is_quantized(op.from.type)) {
      const int64_t cols = aligned_like(op.from, 172);
      return add(table_, fmt::format("{}_{}", name(cols), name_of(op.from.type)),
                 DequantizeCase{131, cols, op.from.type});
    }
    make<CopyCase>(kRows, 172, is_f32(op.from), is_f32(op.to), op.accumulate);
  }

  void operator()(const ops::Clear& op) { make<ClearCase>(kRows, 172, is_f32(op.out)); }

  void operator()(const ops::GatherRows& op) {
    if (!is_gguf_type(op.table.type)) return make<GatherCase>(kRows, small_width(op.out.cols), 9);
    const int64_t cols = op.out.cols <= 1024 ? op.out.cols : aligned_like(op.table, 1032);
    add(table_, fmt::format("{}_{}", name(cols), name_of(op.table.type)),
        GatherCase{9, cols, 9, op.table.type});
  }

  void operator()(const ops::GatherRowsBackward& op) {
    make<GatherBackwardCase>(kRows, small_width(op.grad_out.cols), 9, is_f32(op.grad_table));
  }

  // The short k is too short for any chip to split, and the long one fills the kernel's pipeline.
  void operator()(const ops::Matmul& op) {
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
    const float cap = cap_like(op.soft_cap);
    add(table_, name(op.head_size, cap),
        AttentionCase{.segments = {kRows, 1, 140},
                      .heads = 2,
                      .kv_heads = 1,
                      .head_size = op.head_size,
                      .backward = backward,
                      .soft_cap = cap});
    if (op.segments) {
      add(table_, name(op.head_size, cap) + (op.causal ? "_segments" : "_segments_non_causal"),
          SegmentsCase{{kRows, 1, 140, 0}, 4, 2, op.head_size, 256, backward, cap, op.causal});
    }
  }

  void operator()(const ops::AttentionBackward& op) { (*this)(op.forward, true); }

  void operator()(const ops::LoraBackward& op) {
    make<LoraBackwardCase>(kLoraRows, kLoraCols, op.lora.b.cols, true);
  }
  void operator()(const ops::SwiGlu& op) { make_swiglu(false, op.out_lora.down.cols, op.activation); }
  void operator()(const ops::SwiGluBackward& op) {
    make_swiglu(true, op.out_lora.grad_down.cols, op.activation);
  }

  void operator()(const ops::CrossEntropy& op) {
    make<CrossEntropyCase>(3, op.logits.cols <= 1024 ? op.logits.cols : 163843, 0.0F,
                           static_cast<bool>(op.gradient_scales), cap_like(op.soft_cap));
  }

  void operator()(const ops::SumOfSquares& /*op*/) { make<SumOfSquaresCase>(5001); }
  void operator()(const ops::AdamW& op) {
    make<AdamWCase>(5001, 7, 9.0F, 1.0F, 0.5F, static_cast<bool>(op.working),
                    static_cast<bool>(op.moment_scales));
  }

  void operator()(const ops::HeadNorm& op) { make<HeadNormCase>(kRows, 3, op.weight.cols); }
  void operator()(const ops::HeadNormBackward& op) {
    make<HeadNormCase>(kRows, 3, op.weight.cols, true, true);
  }

  void operator()(const ops::ScaleBiasCap& op) {
    make<ScaleBiasCapCase>(kRows, 172, static_cast<bool>(op.bias), is_f32(op.x), op.scale == 1 ? 1 : 0.5F,
                           cap_like(op.soft_cap));
  }

  void operator()(const ops::Dropout& op) { make<DropoutCase>(kRows, 172, 0.25F, op.accumulate); }

  // Few outputs make the case small enough, so the rows and the input's width are the op's own.
  void operator()(const ops::Project& op) {
    ProjectCase each{.rows = op.x.rows,
                     .in = op.x.cols,
                     .norm = static_cast<bool>(op.norm_weight),
                     .bias = static_cast<bool>(op.bias),
                     .addend = static_cast<bool>(op.addend),
                     .f32 = is_f32(op.out),
                     .gate = op.gate};
    std::string title = name(each.rows, each.in, each.norm, each.bias, each.addend, each.f32,
                             op.gate ? 1 + static_cast<int>(*op.gate) : 0);
    for (size_t p = 0; p < op.weights.size() && op.weights[p]; ++p) {
      const Tensor& weight = op.weights[p];
      const int64_t out = std::min(weight.rows, 32 + weight.rows % 32);
      each.weights.push_back({weight.type, out, op.lora_b[p].cols});
      title += fmt::format("_{}_{}_{}", name_of(weight.type), out, op.lora_b[p].cols);
    }
    add(table_, title, each);
  }

  void operator()(const ops::StoreKeys& op) {
    make<StoreKeysCase>(3, op.q.cols / op.head_size, op.k.cols / op.head_size, op.head_size,
                        op.table.cols / 2, static_cast<bool>(op.q_norm));
  }

  void operator()(const ops::CachedAttention& op) {
    const int64_t group = op.heads() / op.kv_heads();
    const float cap = cap_like(op.soft_cap);
    add(table_, name(op.head_size, group, cap),
        CachedAttentionCase{{kRows, 600, 1}, 2 * group, 2, op.head_size, cap});
  }

  // Threads hold a whole row, so the width is the op's own.
  void operator()(const ops::Modulate& op) {
    const ModulateCase each{3,
                            op.x.cols,
                            op.norm,
                            op.scale ? std::optional(op.factor) : std::nullopt,
                            static_cast<bool>(op.weight),
                            static_cast<bool>(op.bias),
                            static_cast<bool>(op.shift),
                            static_cast<bool>(op.addend)};
    add(table_,
        name(each.cols, op.norm, op.scale.rows, op.factor, each.weight, each.bias, each.shift, each.addend),
        each);
  }

  void operator()(const ops::ModulateBackward& op) {
    const ops::Modulate& forward = op.forward;
    make<ModulateBackwardCase>(kRows, forward.x.cols, forward.norm, forward.factor,
                               static_cast<bool>(forward.weight), static_cast<bool>(op.grad_other),
                               static_cast<bool>(op.grad_x), static_cast<bool>(op.grad_scale),
                               static_cast<bool>(op.grad_shift));
  }

  void operator()(const ops::Activate& op) {
    for (const bool in_place : {false, true})
      make<ActivateCase>(kRows, 172, op.activation, in_place, false, 6.0F, op.sharpness);
  }

  void operator()(const ops::ActivateBackward& op) {
    for (const bool in_place : {false, true}) make<ActivateCase>(kRows, 172, op.activation, in_place, true);
  }

  void operator()(const ops::Softmax& op) {
    make<SoftmaxCase>(3, op.x.cols <= 1024 ? 515 : 5001, static_cast<bool>(op.bias));
  }

  void operator()(const ops::GroupNorm& op) { make<GroupNormCase>(140, op.x.cols, op.groups, op.silu); }

  void operator()(const ops::LogitPenalty& /*op*/) { make<LogitPenaltyCase>(5001, 1100); }

  void operator()(const ops::Sample& op) {
    make<SampleCase>(op.logits.cols <= 1024 ? 515 : 5001, 200, false);
    make<SampleCase>(op.logits.cols <= 1024 ? 515 : 5001, 200, true);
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

  void make_swiglu(bool backward, int64_t rank, ops::Activation activation) {
    make<SwiGluCase>(rank > 0 ? kLoraRows : kRows, rank > 0 ? kLoraCols : 172, 6.0F, backward, true, rank,
                     true, activation);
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
