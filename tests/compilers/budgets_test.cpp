// What can be counted of the speed of chips that have not been timed. Each budget has its limit from a peer's
// kernel or from the chip's documentation, and a regression that is planted in its first kernel to show that
// it can fail.

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "backend/devices/kernel_list.h"
#include "base/integers.h"
#include "compilers/main_kernels.h"
#include "quant/affine.h"

namespace temper {
namespace {

using enum ops::Layout;
using enum DType;

struct Built {
  const gpu::Chip& chip;
  const gpu::KernelText& text;
  Listing listing;

  int operator[](const std::string& constant) const { return constant_of(text, constant); }
};

using Measure = std::function<double(const Built&)>;

// Replaces a piece of a kernel's text.
struct Edit {
  std::string from, to;
};

struct Budget {
  std::string what;
  Measure measure;
  double limit;
  std::vector<Edit> regression;
  bool is_least = false;
  bool is_of_all = false;  // the kernels' measures are added up
};

gpu::KernelText edited(gpu::KernelText text, const Edit& edit) {
  size_t at = text.source.find(edit.from);
  EXPECT_NE(at, std::string::npos) << text.entry << " has no " << edit.from;
  for (; at != std::string::npos; at = text.source.find(edit.from, at + edit.to.size()))
    text.source.replace(at, edit.from.size(), edit.to);
  return text;
}

std::vector<double> measures_of(const Target& target, const Texts& texts, const Budget& budget) {
  const std::vector<Listing> listings =
      target.listings_of(compile_texts(target.compiler, target.prelude, texts));
  std::vector<double> values;
  for (size_t i = 0; i < listings.size(); ++i)
    values.push_back(budget.measure({target.chip, texts[i], listings[i]}));
  if (budget.is_of_all) return {std::accumulate(values.begin(), values.end(), 0.0)};
  return values;
}

void expect_within(const Budget& budget, const Target& target, const std::vector<Texts>& kernels) {
  Texts texts;
  for (const Texts& some : kernels) texts.insert(texts.end(), some.begin(), some.end());
  const auto holds = [&](double value) {
    return budget.is_least ? value >= budget.limit : value <= budget.limit;
  };
  const std::vector<double> values = measures_of(target, texts, budget);
  ASSERT_FALSE(values.empty());
  for (size_t i = 0; i < values.size(); ++i)
    EXPECT_TRUE(holds(values[i])) << budget.what << " of " << texts[i].entry << " (" << i << ") is "
                                  << values[i];

  texts.resize(budget.is_of_all ? texts.size() : 1);
  for (gpu::KernelText& text : texts) {
    for (const Edit& edit : budget.regression) text = edited(text, edit);
  }
  const double planted = measures_of(target, texts, budget).at(0);
  EXPECT_FALSE(holds(planted)) << budget.what << " misses the regression, at " << planted;
  const bool is_short = values.size() <= 12;
  const auto worst = budget.is_least ? std::ranges::min_element(values) : std::ranges::max_element(values);
  fmt::print("{}{}, {}: {}: {:.5g}; limit {:.5g}, planted {:.5g}\n", target.chip.target,
             target.chip.tensor_tiles ? " M5" : "", target.compiler.name, budget.what,
             fmt::join(is_short ? values.begin() : worst, is_short ? values.end() : worst + 1, " "),
             budget.limit, planted);
}

// One variant of every kernel, so that a new kernel is held to the general budgets as soon as it has a case.
// `first` takes the regressions.
std::vector<Texts> every_kernel(const Target& target, const Texts& first) {
  Texts texts;
  std::set<std::string> entries;
  for (const gpu::KernelText& text : kernels_of_table(target.chip, target.prelude)) {
    if (entries.insert(text.entry).second) texts.push_back(text);
  }
  return {first, texts};
}

// Measures.

const std::regex kMatrixInstruction("^v_mfma|^v_wmma|__simdgroup_product|__matmul2d");
const std::regex kMultiplyAdd("^v_(dual_)?fma|llvm.fmuladd");

double group_bytes(const Built& kernel) {
  return static_cast<double>(kernel.listing.field("group_segment_fixed_size"));
}

// Of the loops that have the most such instructions, the shortest: the others are for a matrix's edges.
Loop main_loop(const Built& kernel, const std::regex& work = kMatrixInstruction) {
  const std::vector<Loop> loops = kernel.listing.loops();
  const auto found = std::ranges::max_element(loops, {}, [&](const Loop& loop) {
    return std::pair(loop.count(work), -std::ssize(loop.instructions));
  });
  if (found != loops.end() && found->count(work) > 0) return *found;
  ADD_FAILURE() << kernel.text.entry << " has no such loop";
  return {};
}

Measure count_in_matrix_loops(const char* pattern) {
  return [pattern = std::regex(pattern)](const Built& kernel) {
    int count = 0;
    for (const Loop& loop : kernel.listing.loops())
      count += loop.count(kMatrixInstruction) > 0 ? loop.count(pattern) : 0;
    return count;
  };
}

Measure count_anywhere(const std::string& text) {
  return [=](const Built& kernel) { return kernel.listing.text.find(text) != std::string::npos; };
}

double ir_for_each_product(const Built& kernel) {
  const Loop loop = main_loop(kernel);
  return 1.0 * issued_instructions(loop) / loop.count(kMatrixInstruction) - 1;
}

double ir_for_each_weight(const Built& kernel) {
  return issued_instructions(main_loop(kernel, kMultiplyAdd)) / (32.0 * kernel["WAVE_ROWS"]);
}

// A dual instruction of RDNA 3 and 4 takes one turn.
double arithmetic_for_each_product(const Built& kernel) {
  const Loop loop = main_loop(kernel);
  return 1.0 * loop.count(std::regex("^v_")) / loop.count(kMatrixInstruction) - 1;
}

double multiply_add_share(const Built& kernel) {
  const Loop loop = main_loop(kernel, kMultiplyAdd);
  return 1.0 * loop.count(kMultiplyAdd) / loop.count(std::regex("^v_|^ds_"));
}

// In products of every query with every key, as a share of `needed`. Inner loops must have been unrolled.
Measure attention_products(int needed) {
  return [=](const Built& kernel) {
    const int of_instruction = kernel.chip.tensor_tiles                    ? 16 * 32 * 16
                               : kernel.chip.family == gpu::Family::kApple ? 512
                                                                           : 4096;
    const int64_t in_step = int64_t{of_instruction} * main_loop(kernel).count(kMatrixInstruction) *
                            (kernel["PAIRED"] + 1) * ceil_div(kernel["HEAD_SIZE"], 16 * kernel["OUT_TILES"]);
    return static_cast<double>(in_step) /
           (kernel["TILE_ROWS"] * kernel["ROW_TILES"] * kernel["STEP"] * kernel["HEAD_SIZE"] * needed);
  };
}

// The only loop of products that is not unrolled as it stands.
Texts unrolled(Texts texts) {
  const Edit edit{"NO_UNROLL for (int i = kFirstSpilled", "UNROLL for (int i = kFirstSpilled"};
  for (gpu::KernelText& text : texts) text = edited(text, edit);
  return texts;
}

// AMD's "CDNA 3 ISA", section 3.6: each of a compute unit's four SIMDs has 512 registers for a lane, in
// blocks of 8, and the unit has 64 KB of group memory.
double waves_on_a_simd(const Built& kernel) {
  const int64_t waves = kernel["THREADS"] / 64;
  const int64_t by_registers = std::min<int64_t>(8, 512 / round_up(kernel.listing.field("vgpr_count"), 8));
  const int64_t by_memory =
      64 * kKiB / std::max<int64_t>(1, kernel.listing.field("group_segment_fixed_size"));
  return static_cast<double>(std::min(4 * by_registers / waves, by_memory) * waves) / 4;
}

// Regressions.

const Edit kSecondStage{"#define STAGES 1\n", "#define STAGES 2\n"};
const Edit kOneWave{"#define LEAST_WAVES 2", "#define LEAST_WAVES 1"};

const Edit kSplitHead{"#define OUT_TILES ", "#define OUT_TILES 2 // "};

// The backward pass needs seven products where no two groups add to one gradient, as in
// metal-flash-attention.
void expect_few_repeated_products(const Target& target) {
  for (const auto& [head_size, limit] : {std::pair{128, 1.1}, {256, 1.6}}) {
    expect_within({fmt::format("backward attention's products over those needed, heads of {}", head_size),
                   attention_products(7),
                   limit,
                   {kSplitHead},
                   false,
                   /*is_of_all=*/true},
                  target, {unrolled(attention_backward_kernels(target, head_size))});
  }
}

class Budgets : public testing::Test {
 protected:
  void SetUp() override {
    require_compiler([&] {
      m1_ = apple_target(false);
      m5_ = apple_target(true);
      for (const char* name : {"gfx942", "gfx1100", "gfx1201"}) {
        for (const auto open : {hiprtc_target, clang_target})
          (name[3] == '9' ? cdna_ : rdna_).push_back(open(name));
      }
    });
  }

  static std::vector<Texts> products(const Target& on) {
    return {product_kernel(on, kNN, kBF16), product_kernel(on, kNT, kBF16), product_kernel(on, kTN, kBF16)};
  }

  static std::vector<Texts> products_of_any_weight(const Target& on) {
    std::vector<Texts> all = products(on);
    all.push_back(product_kernel(on, kNN, kNF4));
    all.push_back(product_kernel(on, kNT, kQ4K));
    return all;
  }

  Target m1_, m5_;
  std::vector<Target> cdna_, rdna_;
};

// MLX's steel GEMM of 64 x 64 x 16 and ggml's kernel_mul_mm each take 6 KB. NF4 adds a table of 1 KB.
TEST_F(Budgets, AppleProductsLeaveRoomForManyGroups) {
  for (const Target& on : {m1_, m5_})
    expect_within({"the product's group memory", group_bytes, 8 * kKiB, {kSecondStage}}, on,
                  products_of_any_weight(on));
}

// metal-benchmarks: an 8 x 8 x 8 product takes 16 turns of a SIMD. metal-flash-attention's GEMM reaches 87%
// of the peak, and its attention 62% over both passes.
TEST_F(Budgets, AppleLoopsAreMostlyProducts) {
  const Edit rounded{"= sum.thread_elements()[0];",
                     "= low_half(pack_bf16(sum.thread_elements()[0], sum.thread_elements()[1]));"};
  const Edit rooted{"= sum.thread_elements()[1];",
                    "= as_float(round_to_bf16(from_f16(round_to_bf16(sum.thread_elements()[1]))));"};
  expect_within({"the product's other instructions", ir_for_each_product, 16 / 0.872 - 16, {rounded, rooted}},
                m1_, {product_kernel(m1_, kNN, kBF16), product_kernel(m1_, kNT, kBF16)});
  expect_within(
      {"attention's other instructions", ir_for_each_product, 16 / 0.62 - 16, {rounded, rooted}}, m1_,
      {attention_kernel(m1_, 128), attention_backward_kernels(m1_, 128), attention_kernel(m1_, 64)});
}

// MLX's qmv_fast and ggml's kernel_mul_mv take no group memory but a table of 16 codes. The counts are of
// ggml's kernel_mul_mv_q4_0, q4_K and iq4_nl at commit d99724f2, with their rows unrolled, by apple_target()
// and issued_instructions(): instructions in a turn of the loop, over its weights.
TEST_F(Budgets, AppleDecodesAsGgmlDoes) {
  const DType mlx4 = mlx_type_for({4, 64, kBF16}).value();
  expect_within(
      {"4-bit decoding's group memory", group_bytes, kKiB, {{"HOLDS_SCALE_TABLE 0", "HOLDS_SCALE_TABLE 1"}}},
      m1_,
      {decoding_kernel(m1_, kNF4), decoding_kernel(m1_, kQ40), decoding_kernel(m1_, kQ4K),
       decoding_kernel(m1_, mlx4), decoding_kernel(m1_, kNF4, 8)});
  const std::vector<Edit> one_row{{"#define WAVE_ROWS 4\n", "#define WAVE_ROWS 1\n"}};
  expect_within(
      {"instructions for each weight of Q4_0 and MLX's 4 bits", ir_for_each_weight, 296.0 / 64, one_row}, m1_,
      {decoding_kernel(m1_, kQ40), decoding_kernel(m1_, mlx4)});
  expect_within({"instructions for each weight of Q4_K", ir_for_each_weight, 420.0 / 64, one_row}, m1_,
                {decoding_kernel(m1_, kQ4K)});
  expect_within({"instructions for each weight of NF4 and IQ4_NL", ir_for_each_weight, 183.0 / 32, one_row},
                m1_, {decoding_kernel(m1_, kNF4), decoding_kernel(m1_, kIq4Nl)});
}

// metal-benchmarks: a core has about 60 KB of group memory, and registers for 12 waves of these kernels.
TEST_F(Budgets, AppleAttentionLeavesRoomForTwelveWaves) {
  const Measure waves = [](const Built& kernel) {
    return std::floor(60 * kKiB / group_bytes(kernel)) * kernel["THREADS"] / 32;
  };
  expect_within(
      {"attention's waves on a core",
       waves,
       12,
       {{"#define BUFFERS 1\n", "#define BUFFERS 2\n"}, {"#define TILE_ROWS 8", "#define TILE_ROWS 16"}},
       true},
      m1_,
      {cached_attention_kernel(m1_, 128), attention_kernel(m1_, 128), attention_backward_kernels(m1_, 128),
       attention_backward_kernels(m1_, 256)});
}

TEST_F(Budgets, AttentionRepeatsFewProducts) {
  for (const Target& on : {m1_, m5_, cdna_[0], rdna_[0], rdna_[2]}) expect_few_repeated_products(on);
}

// A lane's array that is indexed at run time lies in device memory.
TEST_F(Budgets, NoAppleKernelHasAStack) {
  const Edit rolled{"UNROLL for (int e = 0; e < kTileValues; ++e)",
                    "NO_UNROLL for (int e = 0; e < kTileValues; ++e)"};
  expect_within({"any kernel's stack", count_anywhere("alloca "), 0, {rolled}}, m1_,
                every_kernel(m1_, attention_kernel(m1_, 128)));
  expect_within(
      {"the main kernels' stack", count_anywhere("alloca "), 0, {rolled}}, m5_,
      {attention_kernel(m5_, 128), attention_backward_kernels(m5_, 128), product_kernel(m5_, kNT, kQ4K)});
}

// With one wave, a SIMD idles whenever that waits. Composable Kernel's products and attention ask for two.
TEST_F(Budgets, CdnaHasTwoWavesOnASimd) {
  for (const Target& on : cdna_) {
    std::vector<Texts> kernels = products_of_any_weight(on);
    for (const int head_size : {64, 128, 256}) {
      kernels.push_back(attention_kernel(on, head_size));
      kernels.push_back(attention_backward_kernels(on, head_size));
    }
    expect_within({"waves on a SIMD", waves_on_a_simd, 2, {kSecondStage}, true}, on, kernels);
    expect_within({"any kernel's waves on a SIMD", waves_on_a_simd, 2, {kSecondStage}, true}, on,
                  every_kernel(on, kernels[0]));
  }
}

// From CDNA 2 on, matrix instructions work on ordinary registers too.
TEST_F(Budgets, CdnaMovesNothingBetweenRegisterFiles) {
  const Target& on = cdna_[0];
  expect_within({"any kernel's moves between register files", count_anywhere("v_accvgpr"), 0, {kOneWave}}, on,
                every_kernel(on, attention_kernel(on, 128)));
  const Edit forced{"c.value[e] = sums[e];",
                    R"({ float x = sums[e]; asm volatile("" : "+a"(x)); c.value[e] = x; })"};
  for (const Target& each : cdna_) {
    std::vector<Texts> kernels{attention_kernel(each, 128), attention_backward_kernels(each, 128),
                               attention_backward_kernels(each, 256)};
    std::ranges::copy(products_of_any_weight(each), std::back_inserter(kernels));
    expect_within({"moves between register files", count_anywhere("v_accvgpr"), 0, {forced}}, each, kernels);
  }
}

// Composable Kernel transposes its factors on their way into group memory.
TEST_F(Budgets, AmdReadsNoFactorTwoBytesAtATime) {
  const Edit unpaired{"kPairsB = HAS_PAIRED_ROWS != 0", "kPairsB = false"};
  for (const Target& on : {cdna_[0], rdna_[0], rdna_[1], rdna_[2], rdna_[3]}) {
    std::vector<Texts> kernels = products_of_any_weight(on);
    kernels.push_back(attention_kernel(on, 128));
    kernels.push_back(attention_backward_kernels(on, 128));
    expect_within(
        {"16-bit reads of group memory", count_in_matrix_loops("^ds_(read|load)_[ui]16"), 0, {unpaired}}, on,
        kernels);
  }
}

// AMD's matrix instruction calculator: a product takes 32 turns on gfx11 and 16 on gfx12, which overlap
// nothing. On gfx942 it takes four turns of four cycles, of which other arithmetic may have three. The limits
// leave the shares of the peak that the best kernels are reported to reach: 81% and 68% for PyTorch's
// products, and 49%, 43% and 32% for the forward attention of AMD's aiter.
TEST_F(Budgets, AmdLoopsAreMostlyProducts) {
  const Edit rooted{"c.value[e] = sums[e];", "c.value[e] = square_root(sums[e]);"};
  const auto expect = [&](const Target& on, double of_products, double of_attention) {
    expect_within({"the product's other arithmetic", arithmetic_for_each_product, of_products, {rooted}}, on,
                  products(on));
    expect_within({"attention's other arithmetic", arithmetic_for_each_product, of_attention, {rooted}}, on,
                  {attention_kernel(on, 128), attention_backward_kernels(on, 128)});
  };
  for (const Target& on : cdna_) expect(on, 3, 4 / 0.32 - 1);
  for (const Target& on : {rdna_[0], rdna_[1]}) expect(on, 32 / 0.81 - 32, 32 / 0.49 - 32);
  for (const Target& on : {rdna_[2], rdna_[3]}) expect(on, 16 / 0.68 - 16, 16 / 0.43 - 16);
}

// An RX 7900 XTX does 15.4 x 10^12 operations in the time that it reads 960 GB. A weight of Q4_K is 4.5 bits.
// The loop has two steps of four rows, and the rare change of slab counts as if it came with each.
TEST_F(Budgets, RadeonsDecodeAsFastAsTheyRead) {
  const Measure for_each_weight = [](const Built& kernel) {
    return main_loop(kernel, kMultiplyAdd).count(std::regex("^v_")) / (2 * 4 * 32.0);
  };
  const Edit rooted{"const float code = code_of(tables, codes, vec, index % 8);",
                    "const float code = square_root(code_of(tables, codes, vec, index % 8));"};
  for (const Target& on : {rdna_[0], rdna_[2]})
    expect_within({"arithmetic for each weight of Q4_K", for_each_weight, 15.4 / 0.96 * 4.5 / 8, {rooted}},
                  on, {decoding_kernel(on, kQ4K)});
}

// A lane that keeps 4 x 4 sums, the usual least in such kernels, has 16 multiply-adds for 8 conversions and 2
// reads.
TEST_F(Budgets, PlainTilesAreMostlyMultiplyAdds) {
  const Target on = hiprtc_target("gfx1030");
  expect_within({"the share of multiply-adds",
                 multiply_add_share,
                 16.0 / 26,
                 {{"#ifdef HAS_TALL_TILES", "#if 0"}},
                 true},
                on, {product_kernel(on, kNN, kBF16), product_kernel(on, kNT, kBF16)});
}

}  // namespace
}  // namespace temper
