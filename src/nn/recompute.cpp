#include "nn/recompute.h"

#include <algorithm>
#include <array>

namespace temper::nn {
namespace {

// A pass that has none can be replayed.
void finish_transfers(Tape& tape, const RecomputedLayers& layers) {
  const auto is_streamed = [](const Tensor& block) { return block.on_host; };
  if (layers.parking || std::any_of(layers.weights.begin(), layers.weights.end(), is_streamed))
    tape.backend().finish_transfers();
}

// A layer's weights, on the device once the transfers have finished.
Tensor fetch_weights(Tape& tape, const Tensor& block) {
  if (!block.on_host) return block;
  Tensor place = tape.backend().scratch(block.type, block.rows, block.cols);
  tape.backend().start_transfer(block, place);
  return place;
}

Tensor fetch_input(Tape& tape, Tensor kept) {
  if (!kept.on_host) return kept;
  Tensor place = tape.like(kept);
  tape.backend().start_transfer(kept, place);
  return place;
}

Tensor park(Tape& tape, const RecomputedLayers& layers, size_t layer, const Tensor& input) {
  const int64_t share = layers.parking.rows / std::ssize(layers.weights);
  Tensor place =
      layers.parking.slice_rows(static_cast<int64_t>(layer) * share, input.rows).slice_cols(0, input.cols);
  tape.backend().start_transfer(input, place);
  return place;
}

// Turns the gradient of the last layer's output into that of the first one's input, if that is wanted.
Tensor go_back(Tape& tape, const RecomputedLayers& layers, std::vector<Tensor> inputs, Tensor gradient,
               bool to_the_start) {
  const auto fetch = [&](size_t i) {
    return std::array{fetch_weights(tape, layers.weights[i]),
                      fetch_input(tape, std::exchange(inputs[i], {}))};
  };
  auto arriving = fetch(inputs.size() - 1);
  for (size_t i = inputs.size(); i-- > 0;) {
    finish_transfers(tape, layers);
    auto [weights, input] = std::exchange(arriving, {});
    if (i > 0) arriving = fetch(i - 1);

    Tape again(tape.backend(), tape.layout(), true);
    const Var x = again.result(std::move(input), i > 0 || to_the_start);
    const Gradient of_output = layers.forward(again, i, weights, x, Result::kGradientOnly).gradient;
    again.add_gradient(of_output, std::exchange(gradient, {}));
    again.backward();
    if (x.gradient) gradient = take(x.gradient);
  }
  return gradient;
}

}  // namespace

Var recompute(Tape& tape, RecomputedLayers layers, Var x) {
  if (layers.weights.empty()) return x;
  Tape forgetful(tape.backend(), tape.layout(), false);
  std::vector<Tensor> inputs;
  Tensor arriving = fetch_weights(tape, layers.weights.front());
  finish_transfers(tape, layers);
  for (size_t i = 0; i < layers.weights.size(); ++i) {
    const Tensor weights = std::exchange(arriving, {});
    const Tensor input = x.value;
    if (i + 1 < layers.weights.size()) arriving = fetch_weights(tape, layers.weights[i + 1]);
    if (tape.recording()) inputs.push_back(layers.parking ? park(tape, layers, i, input) : input);
    x.value = layers.forward(forgetful, i, weights, {input}, Result::kWanted).value;
    finish_transfers(tape, layers);
  }
  Var y = tape.result(x.value, true);
  if (!y.gradient) return y;
  tape.record([layers = std::move(layers), inputs = std::move(inputs), of_x = x.gradient,
               of_y = y.gradient](Tape& t) mutable {
    t.add_gradient(of_x, go_back(t, layers, std::move(inputs), take(of_y), of_x != nullptr));
  });
  return y;
}

}  // namespace temper::nn
