#include "models/layer_stack.h"

#include <fmt/format.h>

#include "backend/cpu/cpu_backend.h"
#include "nn/functional.h"
#include "train/small_model.h"

namespace temper {
namespace {

constexpr int64_t kStackWidth = 16;
constexpr int64_t kStackTokens = 5;

// Adds a projection of stream `from` to stream `to`, which it may start.
class Mix final : public Block {
 public:
  Mix(int64_t number, size_t from, size_t to)
      : linear_(add_linear(
            ModulePath{fmt::format("{}.", number)}.projections({"mix"}, kStackWidth, kStackWidth))),
        from_(from),
        to_(to) {}

  void forward(nn::Tape& tape, const BlockWeights& weights, const Pass& /*pass*/, Streams& streams,
               nn::Result /*result*/) const override {
    const nn::Var input = nn::copy_of(tape, streams[from_].branch);
    streams.resize(std::max(streams.size(), to_ + 1));
    streams[to_] = {nn::linear(tape, weights[linear_], input, streams[to_].branch)};
  }

 private:
  LinearId linear_;
  size_t from_, to_;
};

// The first layer starts a second stream, which passes through some layers and is read by others.
std::map<std::string, std::vector<float>> stack_gradients(Backend& backend, int64_t recomputed, bool offload,
                                                          int64_t streamed) {
  std::vector<Layer> layers;
  std::vector<Module> modules;
  for (const auto& [from, to] : {std::pair{0, 1}, {0, 0}, {1, 0}, {0, 1}, {1, 0}}) {
    layers.push_back({std::make_shared<Mix>(layers.size(), from, to)});
    modules.push_back(modules_of(layers.back()).front());
  }
  const auto weights = random_weights(1);
  LayerStack stack({backend, *weights, {.lora_rank = 4, .streamed_layers = streamed}}, layers);
  const LoraSet& adapter = stack.add_adapter(
      LoraSet(backend, stack.linears(), with_random_values(new_adapter(modules, 4, 8, 1)), true));
  const Recomputation recomputation =
      stack.make_recomputation(recomputed, offload ? kStackTokens : 0, kStackWidth);
  const auto pass = [&] {
    nn::Tape tape = stack.make_tape(kStackTokens, true);
    const auto noise = [&](uint64_t seed) {
      Tensor tensor = tape.activation(kStackTokens, kStackWidth);
      const HostTensor values = random_weights(seed)->take("noise", {kStackTokens, kStackWidth});
      backend.write(tensor, values.type, values.data);
      return tensor;
    };
    const Streams out = stack.forward(tape, std::make_shared<Pass>(), {Residual{{noise(2)}}}, recomputation);
    tape.add_gradient(out[0].branch.gradient, noise(3));
    tape.backward();
  };
  backend.prepare(pass);
  pass();
  std::map<std::string, std::vector<float>> gradients;
  for (const auto& [key, tensor] : adapter.read(&nn::Parameter::grad).tensors)
    gradients[key] = tensor.to_floats();
  return gradients;
}

TEST(LayerStack, TwoStreamsGiveTheSameGradientsRecomputedOffloadedAndStreamed) {
  PretendGpu backend;
  const auto wanted = stack_gradients(backend, 0, false, 0);
  for (const auto& [recomputed, offload, streamed] : {std::tuple{2, false, 0}, {5, false, 0}, {5, true, 3}}) {
    for (const auto& [key, values] : stack_gradients(backend, recomputed, offload, streamed)) {
      EXPECT_THAT(values, ::testing::Contains(::testing::Ne(0))) << key;
      EXPECT_LT(relative_error(values, wanted.at(key)), 1e-6) << key << " " << recomputed;
    }
  }
}

}  // namespace
}  // namespace temper
