#include "models/image/denoiser_block.h"

#include <cmath>
#include <numeric>

#include "nn/functional.h"

namespace temper {
namespace {

Tensor upload_list(Backend& backend, const std::vector<int32_t>& values) {
  Tensor tensor = backend.scratch(DType::kI32, 1, std::ssize(values));
  backend.write(tensor, values);
  return tensor;
}

ImagePass::Span span_of(Backend& backend, int64_t first, int64_t count, int64_t bound) {
  const auto end = static_cast<int32_t>(count);
  return {first, upload_list(backend, std::vector(count, end)),
          bound > 0 ? upload_list(backend, {0, end}) : Tensor(), bound};
}

nn::QkvColumns thirds_of(const nn::Var& qkv) {
  const int64_t width = qkv.value.cols / 3;
  return {{0, width}, {width, width}, {2 * width, width}};
}

}  // namespace

ImagePass::ImagePass(Backend& backend, const DenoiserConfig& config, const TokenLayout& layout,
                     int64_t most_tokens)
    : config(config), patches(layout.grid.area()), image_tokens(padded_tokens(config, patches)) {
  const int64_t tokens = count_tokens(config, layout);
  table_ = backend.scratch(DType::kF32, tokens, config.head_size);
  if (!backend.in_dry_run()) backend.write(table_, rotation_table(config, layout));
  std::vector<int32_t> counting(tokens);
  std::iota(counting.begin(), counting.end(), 0);
  positions_ = upload_list(backend, counting);
  zeros_ = upload_list(backend, std::vector<int32_t>(tokens));
  all = span_of(backend, 0, tokens, most_tokens);
  image = span_of(backend, 0, image_tokens, most_tokens);
  text = span_of(backend, image_tokens, tokens - image_tokens, 0);
}

nn::Var ImagePass::attend(nn::Tape& tape, const nn::Var& qkv, const Span& span) const {
  const int64_t count = qkv.value.rows;
  const nn::Var rotated = nn::rope_in_place(tape, qkv, thirds_of(qkv),
                                            {.table = table_.slice_rows(span.first, count),
                                             .positions = positions_.slice_cols(0, count),
                                             .head_size = config.head_size,
                                             .pairing = ops::Pairing::kAdjacent});
  return nn::attention(tape, rotated, thirds_of(qkv),
                       {.key_begin = zeros_.slice_cols(0, count),
                        .key_end = span.key_end,
                        .head_size = config.head_size,
                        .scale = 1 / std::sqrt(static_cast<float>(config.head_size)),
                        .segments = span.segments,
                        .longest = span.longest,
                        .causal = false});
}

nn::Var ImagePass::join(nn::Tape& tape, const std::array<nn::Var, 2>& parts,
                        const std::array<Tensor, 2>& pads) const {
  const Tensor x = tape.activation(table_.rows, config.width);
  const std::array places{x.slice_rows(0, image_tokens), x.slice_rows(image_tokens, x.rows - image_tokens)};
  for (size_t i = 0; i < parts.size(); ++i) {
    const int64_t count = parts[i].value.rows;
    tape.run(ops::Copy{parts[i].value, places[i].slice_rows(0, count)});
    if (const int64_t rest = places[i].rows - count; rest > 0)
      tape.run(ops::GatherRows{pads[i], zeros_.slice_cols(0, rest), places[i].slice_rows(count, rest)});
  }
  return {x};
}

void DenoiserBlock::forward(nn::Tape& tape, const BlockWeights& weights, const Pass& pass, Streams& streams,
                            nn::Result /*result*/) const {
  streams.front() = {apply(tape, weights, pass.as<ImagePass>(), streams.front().branch)};
}

nn::Var DenoiserBlock::Qkv::operator()(nn::Tape& tape, const BlockWeights& weights, const nn::Var& x) const {
  nn::Var qkv = nn::linear(tape, weights[linear], x);
  if (!weights[q_norm].weight) return qkv;
  return nn::norm_heads(tape, qkv, thirds_of(qkv), {weights[q_norm].weight, weights[k_norm].weight}, epsilon);
}

LinearId DenoiserBlock::add_aliased(std::vector<Module> projections,
                                    std::initializer_list<std::string> aliases) {
  for (const std::string& name : aliases) add_alias(name, {projections});
  return add_linear(std::move(projections));
}

nn::Var DenoiserEnds::upload(nn::Tape& tape, const HostTensor& matrix) {
  const Tensor tensor = tape.activation(matrix.shape[0], matrix.shape[1]);
  tape.backend().write(tensor, matrix.type, matrix.data);
  return {tensor};
}

nn::Var DenoiserEnds::through(nn::Tape& tape, const BlockWeights& weights, const Embedder& embedder,
                              const HostTensor& row) {
  const nn::Var hidden = nn::linear(tape, weights[embedder[0]], upload(tape, row));
  return nn::linear(tape, weights[embedder[1]], nn::activate(tape, hidden, ops::Activation::kSilu));
}

HostTensor DenoiserEnds::sinusoids(double time) {
  constexpr int64_t kHalf = kSinusoids / 2;
  std::vector<float> values(kSinusoids);
  for (int64_t i = 0; i < kHalf; ++i) {
    const double angle = time * std::pow(10000, -static_cast<double>(i) / kHalf);
    values[i] = static_cast<float>(std::cos(angle));
    values[kHalf + i] = static_cast<float>(std::sin(angle));
  }
  return HostTensor::from_floats(std::move(values), {1, kSinusoids});
}

}  // namespace temper
