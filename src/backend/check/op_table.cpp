#include "backend/check/op_table.h"

#include <fmt/format.h>

#include <array>
#include <limits>

#include "backend/check/case_kinds.h"
#include "quant/quantized.h"

// Cases stay small, and share their layouts, types and head sizes where they can: the table also runs in a
// GPU emulator, which is slow and compiles a kernel for each combination.
namespace temper {
namespace {

using namespace cases;

void add_data_movement(Table& table) {
  add(table, "copy/33x172", CopyCase{33, 172});
  add(table, "copy/70x7_accumulate", CopyCase{.rows = 70, .cols = 7, .accumulate = true});
  add(table, "copy/1x20001_from_f32", CopyCase{.rows = 1, .cols = 20001, .from_f32 = true});
  add(table, "copy/31x1_to_f32_accumulate",
      CopyCase{.rows = 31, .cols = 1, .to_f32 = true, .accumulate = true});
  for (const DType stored : {kNF4, kNF4Single, kInt8}) {
    for (const auto& [rows, cols] : {std::pair{70, 576}, {131, 172}, {33, 7}})
      add(table, fmt::format("copy/{}x{}_from_{}", rows, cols, name_of(stored)),
          DequantizeCase{rows, cols, stored});
  }
  add(table, "copy/1x20001_from_nf4", DequantizeCase{1, 20001, kNF4});
  for (const DType stored : {kQ80, kQ40, kQ50, kQ4K, kQ5K, kQ6K}) {
    // An odd number of blocks starts the rows at every alignment.
    const int64_t cols = gguf_block(stored).values == 32 ? 352 : 768;
    add(table, fmt::format("copy/37x{}_from_{}", cols, name_of(stored)), DequantizeCase{37, cols, stored});
    add(table, fmt::format("gather_rows/9x{}_{}_weight", cols, name_of(stored)),
        GatherCase{9, cols, 20, stored});
  }
  add(table, "clear/33x7", ClearCase{33, 7});
  add(table, "clear/70x576_f32", ClearCase{.rows = 70, .cols = 576, .f32 = true});
  add(table, "gather_rows/70x576_bf16_weight", GatherCase{70, 576, 50, kBF16});
  add(table, "gather_rows/31x7_f16_weight", GatherCase{31, 7, 9, kF16});
  add(table, "gather_rows/1x172_f32_weight", GatherCase{1, 172, 9, kF32});
  add(table, "gather_rows/33x172", GatherCase{33, 172, 70});
  add(table, "gather_rows_backward/70x172_repeats", GatherBackwardCase{70, 172, 5});
  add(table, "gather_rows_backward/33x576_f32",
      GatherBackwardCase{.rows = 33, .cols = 576, .entries = 70, .f32 = true});
  add(table, "gather_rows_backward/1x7", GatherBackwardCase{1, 7, 3});
}

void add_matmuls(Table& table, const std::vector<MatmulCase>& cases) {
  for (const MatmulCase& each : cases) {
    constexpr std::array kLayouts{"nt", "nn", "tn"};
    std::string name = fmt::format("matmul/{}_{}x{}x{}", kLayouts.at(static_cast<size_t>(each.layout)),
                                   each.mnk[0], each.mnk[1], each.mnk[2]);
    if (each.extra > 0) name += fmt::format("_lora{}", each.extra);
    if (each.joined_a) name += "_joined";
    if (each.stored) name += fmt::format("_{}_weight", name_of(*each.stored));
    if (each.scale != 1) name += "_scaled";
    if (each.accumulate) name += "_accumulate";
    if (each.addend) name += "_addend";
    if (each.f32) name += "_to_f32";
    add(table, name, each);
  }
}

void add_dense_matmuls(Table& table) {
  const std::vector<MatmulCase> cases{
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
  add_matmuls(table, cases);
}

// A stored row is k long in kNT and n long in kNN. Those here are multiples of 64, of 8 only, of 2 only, and
// odd. A matrix of over 16384 values has several groups of scales.
void add_quantized_matmuls(Table& table) {
  const std::vector<MatmulCase> cases{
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
  };
  add_matmuls(table, cases);
}

template <class Case>
void add_both_passes(Table& table, std::string_view op, std::string_view name, Case description) {
  add(table, fmt::format("{}/{}", op, name), description);
  description.backward = true;
  add(table, fmt::format("{}_backward/{}", op, name), description);
}

void add_row_ops(Table& table) {
  add_both_passes(table, "rms_norm", "1x1", NormCase{.rows = 1, .cols = 1, .epsilon = 0.1F});
  add_both_passes(table, "rms_norm", "31x7_residual",
                  NormCase{.rows = 31, .cols = 7, .residual = true, .epsilon = 0.1F});
  add_both_passes(table, "rms_norm", "70x576_residual", NormCase{.rows = 70, .cols = 576, .residual = true});
  add_both_passes(table, "rms_norm", "3x4100", NormCase{3, 4100});
  add_both_passes(table, "swiglu", "70x172", SwiGluCase{70, 172});
  add_both_passes(table, "swiglu", "31x7_saturated", SwiGluCase{.rows = 31, .cols = 7, .bound = 150});
  add(table, "swiglu_backward/33x580_in_place",
      SwiGluCase{.rows = 33, .cols = 580, .backward = true, .in_place = true});

  add_both_passes(table, "swiglu", "33x172_gelu", SwiGluCase{.rows = 33, .cols = 172, .activation = kGelu});
  add_both_passes(table, "swiglu", "31x70_gelu_tanh_saturated",
                  SwiGluCase{.rows = 31, .cols = 70, .bound = 30, .activation = kGeluTanh});
  add_both_passes(table, "head_norm", "33x3x128",
                  HeadNormCase{.rows = 33, .heads = 3, .head_size = 128, .in_place = true});
  add_both_passes(table, "head_norm", "5x5x20", HeadNormCase{5, 5, 20});
  add_both_passes(table, "head_norm", "1x2x256", HeadNormCase{1, 2, 256});
  add(table, "adjust/70x172_bias", ScaleBiasCapCase{.rows = 70, .cols = 172, .bias = true});
  add(table, "adjust/33x7_scaled", ScaleBiasCapCase{.rows = 33, .cols = 7, .scale = 45.25F});
  add(table, "adjust/2x20001_f32_bias_scaled_capped",
      ScaleBiasCapCase{.rows = 2, .cols = 20001, .bias = true, .f32 = true, .scale = -0.5F, .soft_cap = 3});
  add(table, "dropout/70x172", DropoutCase{70, 172, 0.1F});
  add(table, "dropout/3x1101_accumulate", DropoutCase{3, 1101, 0.75F, /*accumulate=*/true});

  add(table, "rope/halves_head64", RopeCase{70, 3, 64, 32, kHalves});
  add(table, "rope/halves_head100_inverse", RopeCase{33, 2, 100, 50, kHalves, /*inverse=*/true});
  add(table, "rope/halves_head8_partial", RopeCase{1, 5, 8, 3, kHalves});
  add(table, "rope/adjacent_head8", RopeCase{31, 8, 8, 4, kAdjacent});
  add(table, "rope/adjacent_head100_partial_inverse", RopeCase{33, 2, 100, 21, kAdjacent, /*inverse=*/true});
}

void add_riders(Table& table) {
  add(table, "lora_backward/33x172_rank8", LoraBackwardCase{33, 172, 8});
  add(table, "lora_backward/1x7_rank16", LoraBackwardCase{1, 7, 16});
  add(table, "lora_backward/300x600_rank16_sliced", LoraBackwardCase{300, 600, 16, /*sliced=*/true});
  add(table, "lora_backward/70x1100_rank24_sliced", LoraBackwardCase{70, 1100, 24, /*sliced=*/true});
  // More steps than a large GPU has teams.
  add(table, "lora_backward/4300x300_rank16", LoraBackwardCase{4300, 300, 16});
  add(table, "lora_backward/1100x70_rank32", LoraBackwardCase{1100, 70, 32});

  const auto both = [&](std::string_view name, const SwiGluCase& description) {
    add_both_passes(table, "swiglu", name, description);
  };
  both("33x172_rank8", {.rows = 33, .cols = 172, .in_place = true, .rank = 8});
  both("1x7_rank16", {.rows = 1, .cols = 7, .rank = 16});
  both("300x600_rank16_sliced", {.rows = 300, .cols = 600, .in_place = true, .rank = 16, .sliced = true});
  both("70x1100_rank24_sliced", {.rows = 70, .cols = 1100, .in_place = true, .rank = 24, .sliced = true});
  both("1100x70_rank32", {.rows = 1100, .cols = 70, .in_place = true, .rank = 32});
  both("70x172_rank16_gelu_tanh",
       {.rows = 70, .cols = 172, .in_place = true, .rank = 16, .sliced = true, .activation = kGeluTanh});
}

void add_attention(Table& table) {
  const auto both = [&](std::string_view name, const AttentionCase& description) {
    add_both_passes(table, "attention", name, description);
  };
  both("head8_packed", {{1, 31, 33, 1, 70}, 8, 4, 8});
  both("head64_length1", {{1}, 2, 2, 64});
  both("head64_packed_long", {{33, 1, 1, 270, 31}, 3, 1, 64});
  both("head64_window", {.segments = {170, 31}, .heads = 1, .kv_heads = 1, .head_size = 64, .window = 40});
  both("head64_cached",
       {.segments = {33}, .heads = 2, .kv_heads = 1, .head_size = 64, .cached = 70, .unseen = 70});
  both("head100_non_causal",
       {.segments = {70, 33}, .heads = 2, .kv_heads = 2, .head_size = 100, .causal = false});
  both("head128_sharp", {.segments = {70}, .heads = 4, .kv_heads = 2, .head_size = 128, .sharpness = 150});
  both("head256", {{70, 31}, 2, 1, 256});
  both("head64_window_capped",
       {.segments = {100, 31}, .heads = 2, .kv_heads = 1, .head_size = 64, .window = 40, .soft_cap = 3});
  add_both_passes(table, "attention", "head64_segments", SegmentsCase{{33, 1, 140, 70, 0, 0}, 4, 2, 64, 256});
  add_both_passes(table, "attention", "head128_segments", SegmentsCase{{131, 31, 0}, 2, 1, 128, 200});
  add_both_passes(
      table, "attention", "head128_one_segment_non_causal",
      SegmentsCase{
          .segments = {140}, .heads = 2, .kv_heads = 2, .head_size = 128, .longest = 9000, .causal = false});
  add(table, "attention/head64_one_query_on_cache",
      AttentionCase{
          .segments = {1}, .heads = 9, .kv_heads = 3, .head_size = 64, .cached = 300, .unseen = 33});
}

void add_training_ops(Table& table) {
  add(table, "cross_entropy/31x7", CrossEntropyCase{31, 7});
  add(table, "cross_entropy/70x512_very_positive", CrossEntropyCase{70, 512, 120});
  add(table, "cross_entropy/33x512_very_negative_loss_only",
      CrossEntropyCase{33, 512, -120, /*write_gradient=*/false});
  add(table, "cross_entropy/31x515_capped", CrossEntropyCase{.rows = 31, .vocabulary = 515, .soft_cap = 5});
  add(table, "cross_entropy/3x32000_very_negative", CrossEntropyCase{3, 32000, -120});
  add(table, "cross_entropy/2x65537_very_negative", CrossEntropyCase{2, 65537, -120});
  add(table, "cross_entropy/2x262208_very_negative", CrossEntropyCase{2, 262208, -120});

  for (const int64_t count : {1, 172, 70001})
    add(table, fmt::format("sum_of_squares/{}", count), SumOfSquaresCase{count});

  using Limits = std::numeric_limits<float>;
  add(table, "adamw/first_step", AdamWCase{.count = 33, .step = 1});
  add(table, "adamw/clipped_decay_working",
      AdamWCase{.count = 20001, .max_norm = 1, .decay = 0.5F, .working = true});
  add(table, "adamw/within_max_norm", AdamWCase{.count = 1, .max_norm = 5});
  add(table, "adamw/infinite_norm",
      AdamWCase{
          .count = 70, .norm_squared = Limits::infinity(), .max_norm = 1, .decay = 0.5F, .working = true});
  add(table, "adamw/nan_norm", AdamWCase{.count = 31, .norm_squared = Limits::quiet_NaN()});
  add(table, "adamw/8_bit_first_step", AdamWCase{.count = 1030, .step = 1, .coded = true});
  add(table, "adamw/8_bit_clipped_decay_working",
      AdamWCase{.count = 20001, .max_norm = 1, .decay = 0.5F, .working = true, .coded = true});
  add(table, "adamw/8_bit_part_of_a_block", AdamWCase{.count = 33, .coded = true});
  add(table, "adamw/8_bit_infinite_norm",
      AdamWCase{.count = 2300,
                .norm_squared = Limits::infinity(),
                .max_norm = 1,
                .decay = 0.5F,
                .working = true,
                .coded = true});
  add(table, "adamw/8_bit_nan_norm",
      AdamWCase{.count = 300, .norm_squared = Limits::quiet_NaN(), .coded = true});
}

void add_modulation(Table& table) {
  using enum ops::Norm;
  using enum ops::Factor;
  add(table, "modulate/33x172_layer_shift",
      ModulateCase{.rows = 33, .cols = 172, .norm = kLayer, .factor = kOnePlus, .shift = true});
  add(table, "modulate/31x7_gate_addend",
      ModulateCase{.rows = 31, .cols = 7, .norm = kNone, .factor = kPlain, .addend = true});
  add(table, "modulate/3x3840_rms_tanh_addend",
      ModulateCase{.rows = 3, .cols = 3840, .norm = kRms, .factor = kTanh, .weight = true, .addend = true});
  add(table, "modulate/3x4100_layer_weight_bias",
      ModulateCase{.rows = 3, .cols = 4100, .norm = kLayer, .weight = true, .bias = true});
  add(table, "modulate/1x1001_rms", ModulateCase{.rows = 1, .cols = 1001, .norm = kRms});

  const auto backward = [&](std::string_view name, const ModulateBackwardCase& description) {
    add(table, fmt::format("modulate_backward/{}x{}_{}", description.rows, description.cols, name),
        description);
  };
  backward(
      "layer_other_shift",
      {.rows = 33, .cols = 172, .norm = kLayer, .factor = kOnePlus, .grad_other = true, .grad_shift = true});
  backward("rms_tanh", {.rows = 9, .cols = 3840, .norm = kRms, .factor = kTanh, .weight = true});
  backward("layer_no_sums",
           {.rows = 1, .cols = 2051, .norm = kLayer, .factor = kOnePlus, .grad_scale = false});
  // More rows than a large GPU has groups.
  backward("gate", {.rows = 700, .cols = 7, .norm = kNone, .factor = kPlain});
  backward("layer_sums_only",
           {.rows = 700, .cols = 24, .norm = kLayer, .factor = kPlain, .grad_x = false, .grad_shift = true});
}

void add_image_ops(Table& table) {
  add_modulation(table);
  add_both_passes(table, "activate", "33x172_gelu_tanh", ActivateCase{33, 172, kGeluTanh});
  add_both_passes(table, "activate", "31x7_in_place_gelu", ActivateCase{31, 7, kGelu, /*in_place=*/true});
  add_both_passes(table, "activate", "1x3001_saturated",
                  ActivateCase{.rows = 1, .cols = 3001, .activation = kSilu, .bound = 150});
  add(table, "activate/33x24_sharp",
      ActivateCase{.rows = 33, .cols = 24, .activation = kSilu, .sharpness = 1.702F});

  add(table, "softmax/33x172_bias", SoftmaxCase{33, 172, /*bias=*/true});
  add(table, "softmax/3x1", SoftmaxCase{3, 1});
  add(table, "softmax/2x20001", SoftmaxCase{2, 20001});

  add(table, "group_norm/70x128_groups32_silu", GroupNormCase{70, 128, 32, /*silu=*/true});
  add(table, "group_norm/2111x12_groups4", GroupNormCase{2111, 12, 4});
  add(table, "group_norm/33x7_groups7_silu", GroupNormCase{33, 7, 7, /*silu=*/true});
  add(table, "group_norm/1x2100_groups1", GroupNormCase{1, 2100, 1});
}

void add_projections(Table& table) {
  const auto project = [&](std::string_view name, const ProjectCase& description) {
    add(table, fmt::format("project/{}x{}_{}", description.rows, description.in, name), description);
  };
  project("bf16_norm_lora_bias", {.rows = 1,
                                  .in = 576,
                                  .weights = {{kBF16, 70, 16}, {kBF16, 24}, {kBF16, 25, 8}},
                                  .norm = true,
                                  .bias = true});
  project("f16_addend", {.rows = 8, .in = 333, .weights = {{kF16, 131, 48}}, .addend = true});
  project("f32_gelu_bias", {.rows = 3, .in = 7, .weights = {{kF32, 66, 8}}, .bias = true, .gate = kGelu});
  project("nf4_silu_lora",
          {.rows = 2, .in = 320, .weights = {{kNF4, 70, 16}, {kNF4, 70, 16}}, .gate = kSilu});
  project("nf4_single_int8_norm",
          {.rows = 3, .in = 173, .weights = {{kNF4Single, 33}, {kInt8, 31, 8}}, .norm = true});
  project("q4_k_q6_k_norm",
          {.rows = 1, .in = 1280, .weights = {{kQ4K, 64}, {kQ4K, 16}, {kQ6K, 17}}, .norm = true});
  project("q4_k_gelu_tanh", {.rows = 8, .in = 512, .weights = {{kQ4K, 37}, {kQ4K, 37}}, .gate = kGeluTanh});
  project("q6_k_to_f32", {.rows = 2, .in = 768, .weights = {{kQ6K, 515}}, .f32 = true});
  project("q5_k_addend", {.rows = 1, .in = 4352, .weights = {{kQ5K, 35, 16}}, .addend = true});
  project("q4_0_q5_0_q8_0_bias",
          {.rows = 3, .in = 352, .weights = {{kQ40, 40}, {kQ50, 33, 8}, {kQ80, 31}}, .bias = true});
}

void add_generation(Table& table) {
  add(table, "store_keys/head64", StoreKeysCase{8, 9, 3, 64, 32});
  add(table, "store_keys/head128_norm", StoreKeysCase{33, 4, 2, 128, 64, /*norm=*/true});
  add(table, "store_keys/head256_norm_no_rotation", StoreKeysCase{1, 2, 1, 256, 0, /*norm=*/true});
  add(table, "store_keys/head100_partial", StoreKeysCase{3, 3, 3, 100, 21});

  add(table, "cached_attention/head64_group3_long", CachedAttentionCase{{33, 2500, 1, 300, -299}, 6, 2, 64});
  add(table, "cached_attention/head64_group3_one_query", CachedAttentionCase{{1100}, 3, 1, 64});
  add(table, "cached_attention/head96_group1_sharp",
      CachedAttentionCase{
          .lengths = {1, 270, 33}, .heads = 3, .kv_heads = 3, .head_size = 96, .sharpness = 150});
  add(table, "cached_attention/head128_group7",
      CachedAttentionCase{{64, -63, -1, 1, 257, 33, 2, 128}, 7, 1, 128});
  add(table, "cached_attention/head256_group4_capped",
      CachedAttentionCase{{140, 1}, 4, 1, 256, /*soft_cap=*/3});

  add(table, "penalize/1_of_7", LogitPenaltyCase{7, 1});
  add(table, "penalize/1100_of_5001", LogitPenaltyCase{5001, 1100});
  add(table, "sample/37", SampleCase{37, 20});
  add(table, "sample/5001_tied", SampleCase{.vocabulary = 5001, .likely = 1500, .tied = true});
  add(table, "sample/151937", SampleCase{.vocabulary = 151937, .likely = 1500, .rows = 4});
}

}  // namespace

const std::vector<OpCase>& op_cases() {
  static const Table cases = [] {
    Table table;
    add_data_movement(table);
    add_dense_matmuls(table);
    add_quantized_matmuls(table);
    add_row_ops(table);
    add_riders(table);
    add_attention(table);
    add_training_ops(table);
    add_image_ops(table);
    add_projections(table);
    add_generation(table);
    return table;
  }();
  return cases;
}

}  // namespace temper
