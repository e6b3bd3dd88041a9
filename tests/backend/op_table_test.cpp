#include "backend/check/op_table.h"

#include <bit>
#include <cmath>
#include <set>

#include "backend/check/case_tensors.h"
#include "backend/check/error_model.h"
#include "backend/check/operand_values.h"
#include "backend/reference/loops.h"
#include "backend/reference_backend.h"
#include "base/error.h"
#include "support/support.h"

// Tests of the table itself: that it covers the ops, passes a correct backend and fails a faulty one.
namespace temper {
namespace {

using ::testing::StartsWith;

class OpTable : public ::testing::Test {
 protected:
  // What the table says of `tested` in the first case whose name starts with `prefix`.
  std::string verdict(std::string_view prefix) {
    for (const OpCase& op_case : op_cases()) {
      if (op_case.name.starts_with(prefix)) return check_case(op_case, tested, trusted).value_or("agrees");
    }
    fail("no case is named {}", prefix);
  }

  template <class Op>
  static std::function<void(ops::Op&)> on(std::function<void(Op&)> fault) {
    return [fault = std::move(fault)](ops::Op& op) { fault(std::get<Op>(op)); };
  }

  ReferenceBackend tested{DType::kBF16};  // the looser of the two sets of tolerances
  ReferenceBackend trusted;
};

TEST_F(OpTable, CoversEveryOpUnderItsOwnName) {
  std::set<size_t> kinds;
  std::set<std::string> names;
  for (const OpCase& op_case : op_cases()) {
    CaseTensors tensors(tested, trusted, 0);
    const ops::Op op = op_case.make(tensors);
    kinds.insert(op.index());
    EXPECT_THAT(op_case.name, StartsWith(std::string(ops::name_of(op)) + "/"));
    EXPECT_TRUE(names.insert(op_case.name).second) << op_case.name;
  }
  EXPECT_EQ(kinds.size(), std::variant_size_v<ops::Op>);
}

TEST_F(OpTable, PassesABackendThatRoundsToBf16) {
  for (const OpCase& op_case : op_cases())
    EXPECT_EQ(check_case(op_case, tested, trusted), std::nullopt) << op_case.name;
}

TEST_F(OpTable, FindsAWrongElementInEveryOutputOfEveryOp) {
  std::set<std::string> planted;
  for (const OpCase& op_case : op_cases()) {
    CaseTensors tensors(tested, trusted, 0);
    ops::Op op = op_case.make(tensors);
    const std::vector<ops::Operand> operands = ops::operands_of(op);
    for (size_t i = 0; i < operands.size(); ++i) {
      const auto [name, tensor, access] = operands[i];
      if (access == ops::Access::kRead || !planted.insert(fmt::format("{} {}", op.index(), name)).second)
        continue;
      const int64_t row = tensor->rows - 1, col = tensor->cols - 1;
      // Fused LoRA products are sums of hundreds of rounded terms, and some tens in size.
      const double least =
          name.find('.') == std::string_view::npos && tensor->type != DType::kI32 ? 0.03 : 1.5;
      tested.after_op = [&](ops::Op& run) {
        const Tensor& out = *ops::operands_of(run)[i].tensor;
        set(out, row, col, get(out, row, col) * 1.03 + std::copysign(least, get(out, row, col)));
      };
      EXPECT_THAT(verdict(op_case.name), AllOf(StartsWith(fmt::format("{}[{}, {}] is ", name, row, col)),
                                               HasSubstr("where reference gives")));
    }
  }
}

TEST_F(OpTable, TheDefaultBoundPassesBf16AndFindsAnErrorOfOnePercentOfARow) {
  for (const std::string_view prefix : {"rms_norm/70x576", "softmax/33x172", "head_norm_backward/5x5x20"}) {
    CaseTensors tensors(tested, trusted, 0);
    ops::Op op = std::ranges::find_if(op_cases(), [&](const OpCase& each) {
                   return each.name.starts_with(prefix);
                 })->make(tensors);
    const OperandValues before = read_operands(tested, op), wanted = run_on_copies(op, before, trusted);
    tested.run(op);
    const std::vector<ops::Operand> operands = ops::operands_of(op);
    const auto [name, tensor, access] = *std::ranges::find(operands, ops::kWrite, &ops::Operand::access);
    const HostMatrix got = read_matrix(tested, *tensor), &want = wanted.at(name);
    OperandValues errors{{name, {got.rows, got.cols, std::vector<double>(got.values.size())}}};
    const double rounding = cases::rounding_of(DType::kBF16);
    cases::ErrorModel{rounding, before, wanted, errors}.add_default();
    for (int64_t row = 0; row < got.rows; ++row) {
      const double bound = errors.at(name)(row, 0);
      EXPECT_LT(bound, 0.01 * cases::largest_in_row(want, row)) << prefix;
      for (int64_t col = 0; col < got.cols; ++col)
        ASSERT_NEAR(got(row, col), want(row, col), bound + rounding * std::abs(want(row, col))) << prefix;
    }
  }
}

TEST_F(OpTable, EveryOperandOfEveryOpHasItsTypeCheckedUnderItsName) {
  for (const OpCase& op_case : op_cases()) {
    CaseTensors tensors(tested, trusted, 0);
    ops::Op op = op_case.make(tensors);
    for (const auto& [name, tensor, access] : ops::operands_of(op)) {
      const DType type = std::exchange(tensor->type, DType::kF16);
      EXPECT_THAT(error_of([&] { ops::check(op, DType::kBF16); }),
                  StartsWith(fmt::format("{}: wanted {} as ", ops::name_of(op), name)));
      tensor->type = type;
    }
  }
}

TEST_F(OpTable, FindsAnUnwrittenOutput) {
  tested.before_op = on<ops::Clear>([](ops::Clear& op) { --op.out.rows; });
  EXPECT_THAT(verdict("clear/33x7"), StartsWith("out[32, 0] is nan where reference gives 0"));
}

TEST_F(OpTable, FindsAnOverwrittenGuard) {
  tested.before_op = on<ops::Clear>([](ops::Clear& op) { ++op.out.cols; });
  EXPECT_EQ(verdict("clear/33x7"), "out[0, 7], a guard, changed from nan to 0");
}

TEST_F(OpTable, FindsAnAdditionToAGuard) {
  tested.after_op = on<ops::Copy>([](ops::Copy& op) { set(op.to, -1, 2, get(op.to, -1, 2) + 1); });
  EXPECT_EQ(verdict("copy/70x7_accumulate"), "to[-1, 2], a guard, changed from 0.375 to 1.375");
}

TEST_F(OpTable, FindsAChangedInput) {
  tested.after_op = on<ops::GatherRows>([](ops::GatherRows& op) { set(op.index, 0, 0, 1); });
  EXPECT_EQ(verdict("gather_rows/33x172"), "index[0, 0], an input, changed from 69 to 1");
}

TEST_F(OpTable, FindsPaddingInASum) {
  tested.before_op = on<ops::SumOfSquares>([](ops::SumOfSquares& op) { ++op.x.cols; });
  EXPECT_THAT(verdict("sum_of_squares/172"), StartsWith("out[0, 0] is nan"));
}

TEST_F(OpTable, FindsARunThatDoesNotRepeat) {
  int runs = 0;
  tested.after_op = on<ops::SumOfSquares>(
      [&](ops::SumOfSquares& op) { set(op.out, 0, 0, get(op.out, 0, 0) * (1 + 2e-7 * runs++)); });
  EXPECT_THAT(verdict("sum_of_squares/172"), AllOf(StartsWith("out[0, 0] is "), HasSubstr("in the next")));
}

TEST_F(OpTable, FindsOneMissingTermInEveryMatmul) {
  tested.before_op = on<ops::Matmul>([](ops::Matmul& op) {
    const bool k_first = op.layout == ops::Layout::kTN;
    for (int64_t i = 0; i < op.out.rows; ++i)
      set(op.a, k_first ? op.depth() - 1 : i, k_first ? i : op.depth() - 1, 0);
  });
  for (const OpCase& op_case : op_cases()) {
    if (!op_case.name.starts_with("matmul/")) continue;
    EXPECT_THAT(verdict(op_case.name), StartsWith("out[")) << op_case.name;
  }
}

TEST_F(OpTable, FindsOneMissingTermInEveryLoraProduct) {
  tested.before_op = on<ops::LoraBackward>([](ops::LoraBackward& op) { --op.parts[0].grad_out.cols; });
  EXPECT_THAT(verdict("lora_backward/300x600"), StartsWith("lora.grad_down["));
  tested.before_op = on<ops::LoraBackward>([](ops::LoraBackward& op) { --op.parts[0].grad_out.rows; });
  EXPECT_THAT(verdict("lora_backward/1100x70"), StartsWith("lora.grad_b["));
  tested.before_op = on<ops::SwiGluBackward>([](ops::SwiGluBackward& op) {
    const Tensor& grad_down = op.out_lora.grad_down;
    for (int64_t j = 0; j < grad_down.cols; ++j) set(grad_down, grad_down.rows - 1, j, 0);
  });
  EXPECT_THAT(verdict("swiglu_backward/1100x70"), StartsWith("lora.grad_a["));
}

TEST_F(OpTable, FindsAMomentCodeThatIsOneOut) {
  for (const int by : {-1, 1}) {
    tested.after_op = on<ops::AdamW>(
        [by](ops::AdamW& op) { set(op.second_moment, 0, 9, get(op.second_moment, 0, 9) + by); });
    EXPECT_THAT(verdict("adamw/8_bit_clipped"), StartsWith("second_moment[0, 9] is "));
  }
}

TEST_F(OpTable, FindsAFirstMomentThatLosesItsSign) {
  constexpr int kZero = 127;
  tested.after_op = on<ops::AdamW>([](ops::AdamW& op) {
    for (int64_t i = 0; i < op.values.cols; ++i) {
      if (get(op.first_moment, 0, i) == kZero - 1) set(op.first_moment, 0, i, kZero);
    }
  });
  EXPECT_THAT(verdict("adamw/8_bit_first_step"), HasSubstr("is 127 where reference gives 126"));
}

TEST_F(OpTable, RunningElsewhereGivesTheResultsOfEveryCase) {
  ReferenceBackend home;
  for (const OpCase& op_case : op_cases()) {
    CaseTensors tensors(home, trusted, 0);
    ops::Op op = op_case.make(tensors);
    const OperandValues wanted = run_on_copies(op, read_operands(home, op), trusted);
    run_elsewhere(op, home, trusted);
    for (const auto& [name, tensor, access] : ops::operands_of(op)) {
      if (access == ops::Access::kRead) continue;
      EXPECT_TRUE(read_matrix(home, *tensor).values == wanted.at(name).values)
          << op_case.name << ", " << name;
    }
  }
}

TEST_F(OpTable, CasesLikeAnOpHaveItsKindsOfOperands) {
  const auto types_of = [](ops::Op op) {
    std::map<std::string_view, DType> types;
    for (const ops::Operand& operand : ops::operands_of(op)) {
      if (!operand.name.starts_with("extra_")) types[operand.name] = operand.tensor->type;
    }
    return types;
  };
  for (const OpCase& op_case : op_cases()) {
    CaseTensors tensors(tested, trusted, 0);
    const ops::Op op = op_case.make(tensors);
    const ops::Op like = cases_like(op).back().make(tensors);
    ops::check(like, tested.activation_type());
    EXPECT_EQ(types_of(like), types_of(op)) << op_case.name;
  }
}

TEST_F(OpTable, FindsAWriteToANeighbouringSlice) {
  tested.after_op =
      on<ops::LoraBackward>([](ops::LoraBackward& op) { set(op.parts[0].lora.grad_down, 5, -16, 1); });
  EXPECT_EQ(verdict("lora_backward/300x600_rank16_sliced"),
            "lora.grad_down[5, -16], a guard, changed from nan to 1");
}

TEST_F(OpTable, FindsOneMissingKeyAmongHundreds) {
  constexpr int64_t kLastOfLongSegment = 304;
  const auto move_end = [](int64_t by) {
    return [by](ops::Op& op) {
      const auto* backward = std::get_if<ops::AttentionBackward>(&op);
      const Tensor& end = (backward ? backward->forward : std::get<ops::Attention>(op)).key_end;
      set(end, 0, kLastOfLongSegment, get(end, 0, kLastOfLongSegment) + by);
    };
  };
  tested.before_op = move_end(-1);
  tested.after_op = move_end(1);
  EXPECT_THAT(verdict("attention/head64_packed_long"), HasSubstr("304"));
  EXPECT_THAT(verdict("attention_backward/head64_packed_long"), HasSubstr("[304, "));
}

TEST_F(OpTable, FindsAMissingLastColumnInALongRow) {
  tested.before_op = on<ops::SumOfSquares>([](ops::SumOfSquares& op) { --op.x.cols; });
  EXPECT_THAT(verdict("sum_of_squares/70001"), StartsWith("out[0, 0]"));
  tested.before_op = on<ops::RmsNorm>([](ops::RmsNorm& op) { --op.x.cols; });
  EXPECT_THAT(verdict("rms_norm/3x4100"), StartsWith("out[0, 0]"));
}

TEST_F(OpTable, FindsAMissingRowOrKeyInTheSumsOfImageOps) {
  tested.before_op = on<ops::GroupNorm>([](ops::GroupNorm& op) { --op.x.rows; });
  EXPECT_THAT(verdict("group_norm/2111x"), StartsWith("out[0, "));
  tested.before_op = on<ops::Softmax>([](ops::Softmax& op) { --op.x.cols; });
  EXPECT_THAT(verdict("softmax/2x20001"), StartsWith("out[0, 0]"));
  tested.before_op = on<ops::ModulateBackward>([](ops::ModulateBackward& op) { --op.forward.x.rows; });
  EXPECT_THAT(verdict("modulate_backward/700x24_layer_sums_only"), StartsWith("grad_scale[0, "));
}

uint8_t* bytes_of(const Tensor& tensor) { return static_cast<uint8_t*>(tensor.buffer.get()) + tensor.offset; }

// One byte of each block has its halves swapped, which spoils two codes or a scale.
TEST_F(OpTable, FindsAWrongNibbleOrScaleInAProjection) {
  for (const auto& [name, p, at] : {std::tuple{"project/1x1280_q4_k", 0, 5},  // a sub-block's scale
                                    {"project/1x1280_q4_k", 0, 143},
                                    {"project/8x512_q4_k", 1, 77},
                                    {"project/2x768_q6_k", 0, 127},
                                    {"project/2x768_q6_k", 0, 207},
                                    {"project/1x4352_q5_k", 0, 16},  // fifth bits
                                    {"project/3x352_q4_0", 0, 17},
                                    {"project/3x352_q4_0", 1, 2}}) {
    tested.before_op = tested.after_op = on<ops::Project>([p = p, at = at](ops::Project& op) {
      const Tensor& weight = op.weights.at(p);
      for (int64_t i = at; i < weight.extent(); i += block_of(weight.type).bytes)
        bytes_of(weight)[i] = std::rotl(bytes_of(weight)[i], 4);
    });
    EXPECT_THAT(verdict(name), StartsWith("out[")) << name << ", byte " << at;
  }
}

TEST_F(OpTable, FindsAKeyMissingFromEitherEndOfALongCache) {
  for (const auto& [bound, by] :
       {std::pair{&ops::CachedAttention::key_begin, 1}, {&ops::CachedAttention::key_end, -1}}) {
    const auto move = [bound = bound](int step) {
      return on<ops::CachedAttention>(
          [=](ops::CachedAttention& op) { set(op.*bound, 0, 1, get(op.*bound, 0, 1) + step); });
    };
    tested.before_op = move(by);
    tested.after_op = move(-by);
    EXPECT_THAT(verdict("cached_attention/head64_group3_long"), StartsWith("out[1, "));
  }
}

TEST_F(OpTable, FindsAnIgnoredCapOrTheWrongGelu) {
  tested.before_op = [](ops::Op& any) {
    std::visit(
        [](auto& op) {
          if constexpr (requires { op.soft_cap; }) op.soft_cap = 0;
          if constexpr (requires { op.forward.soft_cap; }) op.forward.soft_cap = 0;
          if constexpr (requires { op.activation; }) op.activation = ops::Activation::kGeluTanh;
        },
        any);
  };
  for (const OpCase& op_case : op_cases()) {
    if (!op_case.name.ends_with("_capped") && !op_case.name.ends_with("_gelu")) continue;
    EXPECT_NE(verdict(op_case.name), "agrees") << op_case.name;
  }
}

TEST_F(OpTable, SamplesDependOnEachSettingButNotOnItsLastDigits) {
  for (const int setting : {ops::kTemperature, ops::kTopK, ops::kTopP, ops::kMinP, ops::kUniform}) {
    const auto scale_by = [&](double factor) {
      tested.before_op = on<ops::Sample>([=](ops::Sample& op) {
        const Tensor settings = op.settings;
        op.settings = reference::temporary(DType::kF32, settings.rows, settings.cols);
        reference::assign(op.settings, [&](int64_t row, int64_t col) {
          const bool is_off = col == ops::kTopP && get(settings, row, col) == 1;
          return get(settings, row, col) * (col == setting && !is_off ? factor : 1);
        });
      });
    };
    for (const char* name : {"sample/37", "sample/5001_tied"}) {
      scale_by(0.3);
      EXPECT_THAT(verdict(name), StartsWith("tokens[")) << name << ", setting " << setting;
      for (const double nudge : {-2e-5, 2e-5}) {
        scale_by(setting == ops::kTopK ? 1 : 1 + nudge);
        EXPECT_EQ(verdict(name), "agrees") << name << ", setting " << setting;
      }
    }
  }
}

}  // namespace
}  // namespace temper
