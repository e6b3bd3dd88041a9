#include "nn/recompute.h"

#include <algorithm>

namespace temper::nn {
namespace {

using Tensors = std::vector<Tensor>;

// A pass without transfers must not wait for any, or it could not be replayed.
void finish_transfers(Tape& tape, const RecomputedLayers& layers) {
  if (!layers.offload.empty() || std::ranges::any_of(layers.weights, &Tensor::on_host))
    tape.backend().finish_transfers();
}

// A layer's weights, on the device once the transfers have finished.
Tensor fetch_weights(Tape& tape, const Tensor& buffer) {
  if (!buffer.on_host) return buffer;
  Tensor place = tape.backend().scratch(buffer.type, buffer.rows, buffer.cols);
  tape.backend().start_transfer(buffer, place);
  return place;
}

Tensors fetch_inputs(Tape& tape, Tensors kept) {
  for (Tensor& input : kept) {
    if (!input.on_host) continue;
    Tensor place = tape.like(input);
    tape.backend().start_transfer(input, place);
    input = std::move(place);
  }
  return kept;
}

Tensors keep_inputs(Tape& tape, const RecomputedLayers& layers, int64_t layer,
                    const std::vector<Var>& inputs) {
  Tensors kept;
  for (const Var& input : inputs) kept.push_back(input.value);
  for (size_t i = 0; i < layers.offload.size(); ++i) {
    const int64_t share = layers.offload[i].rows / std::ssize(layers.weights);
    kept[i] = layers.offload[i].slice_rows(layer * share, kept[i].rows).slice_cols(0, kept[i].cols);
    tape.backend().start_transfer(inputs[i].value, kept[i]);
  }
  return kept;
}

std::vector<Gradient> gradients_of(const std::vector<Var>& values) {
  std::vector<Gradient> gradients(values.size());
  std::ranges::transform(values, gradients.begin(), &Var::gradient);
  return gradients;
}

// Moves each gradient that has a value to its counterpart.
void hand_on(Tape& tape, const std::vector<Gradient>& from, const std::vector<Gradient>& to) {
  for (size_t i = 0; i < from.size(); ++i) {
    if (from[i] && *from[i]) tape.add_gradient(to[i], take(from[i]));
  }
}

// From the gradients of the last layer's outputs to those of the first layer's inputs.
void backward_through(Tape& tape, const RecomputedLayers& layers, std::vector<Tensors> kept,
                      std::vector<Gradient> gradients, const std::vector<Gradient>& of_first_inputs) {
  const auto fetch = [&](size_t i) {
    return std::pair<Tensor, Tensors>{fetch_weights(tape, layers.weights[i]),
                                      fetch_inputs(tape, std::exchange(kept[i], {}))};
  };
  auto arriving = fetch(kept.size() - 1);
  for (size_t i = kept.size(); i-- > 0;) {
    finish_transfers(tape, layers);
    auto [weights, values] = std::exchange(arriving, {});
    if (i > 0) arriving = fetch(i - 1);

    Tape again(tape.backend(), tape.layout(), true);
    std::vector<Var> inputs;
    for (Tensor& value : values)
      inputs.push_back(again.result(std::move(value), i > 0 || of_first_inputs[inputs.size()]));
    const auto of_outputs = gradients_of(layers.forward(again, i, weights, inputs, Result::kGradientOnly));
    hand_on(again, gradients, of_outputs);
    again.backward();
    gradients = gradients_of(inputs);
  }
  hand_on(tape, gradients, of_first_inputs);
}

}  // namespace

std::vector<Var> recompute(Tape& tape, RecomputedLayers layers, std::vector<Var> inputs) {
  const std::vector<Gradient> of_inputs = gradients_of(inputs);
  for (Var& input : inputs) input.gradient = nullptr;
  Tape no_grad(tape.backend(), tape.layout(), false);
  std::vector<Tensors> kept;
  Tensor arriving = fetch_weights(tape, layers.weights.front());
  finish_transfers(tape, layers);
  for (size_t i = 0; i < layers.weights.size(); ++i) {
    const Tensor weights = std::exchange(arriving, {});
    if (i + 1 < layers.weights.size()) arriving = fetch_weights(tape, layers.weights[i + 1]);
    if (tape.recording()) kept.push_back(keep_inputs(tape, layers, static_cast<int64_t>(i), inputs));
    std::vector<Var> outputs = layers.forward(no_grad, i, weights, inputs, Result::kWanted);
    finish_transfers(tape, layers);  // which read the inputs
    inputs = std::move(outputs);
  }
  std::vector<Var> outputs = std::move(inputs);
  if (!tape.recording()) return outputs;
  for (Var& output : outputs) output = tape.result(std::move(output.value), true);
  tape.record([layers = std::move(layers), kept = std::move(kept), of_inputs,
               of_outputs = gradients_of(outputs)](Tape& back) mutable {
    backward_through(back, layers, std::move(kept), of_outputs, of_inputs);
  });
  return outputs;
}

}  // namespace temper::nn
