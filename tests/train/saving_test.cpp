// Whatever a plan does to save memory or time, the result stays the same.

#include "backend/cpu/cpu_backend.h"
#include "checkpoints/merged_tensor.h"
#include "infer/predict.h"
#include "quant/quantize.h"
#include "train/small_model.h"

namespace temper {
namespace {

using Change = std::function<void(Plan&)>;

struct Setting {
  int64_t rank = 8;
  std::optional<DType> quantize;
  int steps = 4;
  std::set<std::string> targets;
};

// Each step's loss and gradient norm, then the loss that they led to.
std::vector<float> history(Backend& backend, const Setting& setting, const Change& change = [](Plan&) {}) {
  ModelSpec spec = random_spec(small_config(), setting.rank);
  if (!setting.targets.empty()) {
    Adapter& adapter = *spec.adapter;
    std::erase_if(adapter.tensors, [&](const auto& entry) {
      return std::none_of(setting.targets.begin(), setting.targets.end(), [&](const std::string& name) {
        return entry.first.find(name) != std::string::npos;
      });
    });
  }
  std::vector<Example> examples = random_examples({40, 33, 9, 21});
  const Rows rows = rows_of(examples);
  Plan plan = plain_plan(backend, spec.config, workload_of(rows, Task::kTrain), 80);
  plan.placement = {setting.quantize, setting.rank};
  change(plan);
  const auto model = load_model(backend, spec, plan, Task::kTrain);
  SftTrainer trainer(*model, plan);
  std::vector<float> figures;
  for (int step = 0; step < setting.steps; ++step) {
    // Each step has other tokens and fewer targets, in about the same room.
    for (Example& example : examples) {
      std::rotate(example.ids.begin(), example.ids.begin() + 1, example.ids.end());
      *std::find(example.trained.begin(), example.trained.end(), true) = false;
    }
    const StepResult result = trainer.step(rows, 1e-3);
    figures.insert(figures.end(),
                   {static_cast<float>(result.loss.mean()), static_cast<float>(result.grad_norm)});
  }
  figures.push_back(static_cast<float>(trainer.evaluate(rows).mean()));
  return figures;
}

void no_replay(Plan& plan) {
  plan.replay = false;
  plan.token_step = plan.target_step = 0;
}

TEST(Saving, RecomputationParkingAndStreamingLeaveEveryBitOfTheCurve) {
  for (const std::optional<DType> quantize : {std::optional<DType>(), {DType::kNF4}}) {
    const Setting setting{.quantize = quantize, .steps = 2};
    const std::vector<float> plain = history(*open_test_device(), setting, no_replay);
    const auto expect_same = [&](const char* name, const Change& change) {
      EXPECT_EQ(history(*open_test_device(), setting, [&](Plan& plan) { no_replay(plan), change(plan); }),
                plain)
          << name;
    };
    expect_same("some layers recomputed", [](Plan& plan) { plan.recomputed_layers = 2; });
    expect_same("everything on the host", [](Plan& plan) {
      plan.recomputed_layers = 5;
      plan.offload_inputs = plan.placement.embedding_on_host = true;
      plan.placement.streamed_layers = 4;
    });
  }
}

TEST(Saving, DecodingAheadChangesOnlyTheRounding) {
  const auto backend = open_test_device();
  const Setting nf4{.quantize = DType::kNF4, .steps = 2};
  const auto ahead = history(*backend, nf4, [](Plan& plan) { plan.placement.decode_ahead = true; });
  EXPECT_LT(relative_error(ahead, history(*backend, nf4)),
            backend->activation_type() == DType::kF32 ? 1e-6 : 2e-3);
}

TEST(Saving, PaddingForReplayChangesOnlyTheRounding) {
  const auto backend = open_test_device();
  const auto padded = history(*backend, {}, [](Plan& plan) {
    plan.replay = true;
    plan.token_step = plan.target_step = 16;
  });
  EXPECT_LT(relative_error(padded, history(*backend, {}, no_replay)),
            backend->activation_type() == DType::kF32 ? 1e-6 : 2e-3);
}

// The CPU takes each projection by itself, as the comparisons with PEFT do. GPUs join them, with LoRA in the
// augmented weight, and with a library they put the down projections in spare columns and dequantise before
// each product.
TEST(Saving, EveryLayoutOfTheProductsGivesTheCpusCurve) {
  std::vector<Setting> settings{{.rank = 4},
                                {.rank = 40},
                                {.quantize = DType::kNF4},
                                {.quantize = DType::kInt8},
                                {.targets = {"q_proj", "v_proj", "up_proj", "down_proj"}}};
  for (Setting& setting : settings) {
    setting.steps = 2;
    const std::vector<float> wanted = history(*open_cpu(1), setting);
    for (const bool library : {false, true}) {
      PretendGpu gpu;
      gpu.library = library;
      int apart = 0;
      gpu.before_op = [&](ops::Op& op) {
        const auto* product = std::get_if<ops::Matmul>(&op);
        if (product == nullptr || !product->extra_a) return;
        const Tensor& b = product->b;
        const int64_t after_b = product->layout == ops::Layout::kNT ? b.cols : b.rows * b.stride;
        const bool joined = product->extra_a.offset == product->a.offset + 4 * product->a.cols &&
                            product->extra_b.offset == b.offset + 4 * after_b;
        apart += joined ? 0 : 1;
      };
      EXPECT_LT(relative_error(history(gpu, setting), wanted), 1e-5) << setting.rank << library;
      if (library && !setting.quantize) {
        EXPECT_EQ(apart, 0) << setting.rank;
      }
    }
  }
}

// Hands out the projections as quantising and then dequantising to `decoded` leaves them.
class RoundedWeights : public Weights {
 public:
  RoundedWeights(DType type, DType decoded) : type_(type), decoded_(decoded) {}

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    HostTensor whole = source_->take(name, shape);
    if (!name.ends_with("_proj.weight")) return whole;
    std::vector<float> values(whole.count());
    dequantize(type_, quantize(whole, type_).data, shape[0], shape[1], 0, shape[0], values.data());
    return MergedTensor{.base = HostTensor::from_floats(values, shape)}.as(decoded_, 1);
  }

 private:
  DType type_, decoded_;
  std::unique_ptr<Weights> source_ = random_weights(1);
};

std::vector<float> predictions(Backend& backend, Weights& weights, const Placement& placement) {
  Decoder model(backend, small_config(), weights, placement);
  model.add_adapter(*random_spec(small_config()).adapter, false);
  Engine engine(model, nullptr, {.context = 32, .cache_tokens = 32, .chunk = 16, .replay = false});
  const std::vector<int32_t> ids = random_examples({24})[0].ids;
  predict(engine, std::span(ids).first(23));
  return predict(engine, ids);
}

TEST(Saving, QuantisingRoundsTheProjectionsAndNothingElse) {
  const auto backend = open_test_device();
  // For one token, a GPU does not round the decoded weights to bf16.
  const double rounding = backend->activation_type() == DType::kF32 ? 1e-5 : 0x1p-7;
  for (const DType type : {DType::kNF4, DType::kInt8}) {
    RoundedWeights rounded(type, backend->activation_type());
    const std::vector<float> quantized = predictions(*backend, *random_weights(1), {.quantize = type});
    EXPECT_LT(relative_error(quantized, predictions(*backend, rounded, {})), rounding);
    EXPECT_NE(quantized, predictions(*backend, *random_weights(1), {}));
  }
}

TEST(Saving, AFrozenAdapterStaysInTheAugmentedWeightUntilAnotherReplacesIt) {
  PretendGpu gpu;
  const std::vector<int32_t> ids = random_examples({9})[0].ids;
  Adapter partial = *random_spec(small_config()).adapter;
  std::erase_if(partial.tensors,
                [](const auto& entry) { return entry.first.find("q_proj") != std::string::npos; });
  Decoder augmented(gpu, small_config(), *random_weights(1), {.lora_rank = 8});
  Decoder plain(gpu, small_config(), *random_weights(1));
  for (const Adapter& adapter : {*random_spec(small_config()).adapter, partial}) {
    augmented.add_adapter(adapter, false);
    plain.add_adapter(adapter, false);
    const EngineLimits limits{.context = 32, .cache_tokens = 32, .chunk = 32};
    Engine of_plain(plain, nullptr, limits);
    const std::vector<float> wanted = predict(of_plain, ids);
    Engine engine(augmented, nullptr, limits);
    int copies = 0;
    gpu.before_op = [&](ops::Op& op) { copies += std::holds_alternative<ops::Copy>(op) ? 1 : 0; };
    EXPECT_LT(relative_error(predict(engine, ids), wanted), 1e-6);
    gpu.before_op = nullptr;
    EXPECT_EQ(copies, 0);
  }
}

TEST(Saving, StreamedLayersGenerateTheSameLogits) {
  const auto backend = open_test_device();
  EXPECT_EQ(predictions(*backend, *random_weights(1), {.embedding_on_host = true, .streamed_layers = 4}),
            predictions(*backend, *random_weights(1), {}));
}

}  // namespace
}  // namespace temper
