// T5 1.1's encoder, whose states FLUX takes. Nothing is masked: padding is attended to like any token.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "checkpoints/module_weights.h"
#include "checkpoints/weights.h"
#include "formats/checkpoint.h"
#include "models/blocks/gated_mlp.h"
#include "models/encoders/text_encoder.h"
#include "nn/functional.h"

namespace temper {
namespace {

// Defaults are Transformers'.
struct T5Config {
  explicit T5Config(const JsonFields& fields)
      : vocabulary(fields.count("vocab_size", 32128)),
        width(fields.count("d_model", 512)),
        mlp_width(fields.count("d_ff", 2048)),
        layers(fields.count("num_layers", 6, kMaxLayers)),
        heads(fields.count("num_heads", 8)),
        head_size(fields.count("d_kv", 64)),
        buckets(fields.count("relative_attention_num_buckets", 32)),
        max_distance(fields.count("relative_attention_max_distance", 128)),
        epsilon(static_cast<float>(fields.positive("layer_norm_epsilon", 1e-6))) {
    fields.require("model_type", "t5");
    if (fields.text("feed_forward_proj", "relu") != "gated-gelu")
      fields.reject("feed_forward_proj", "gated-gelu, as in T5 1.1");
    fields.require("dense_act_fn", "gelu_new");
    fields.require("is_gated_act", true);
    fields.require("is_decoder", false);
    fields.require("quantization_config", nullptr);
    if (head_size % kRowAlignment != 0) fields.reject("d_kv", fmt::format("a multiple of {}", kRowAlignment));
    if (buckets < 4) fields.reject("relative_attention_num_buckets", "at least 4");
    if (max_distance <= buckets / 4)
      fields.reject("relative_attention_max_distance", "over a quarter of relative_attention_num_buckets");
  }

  // Each direction has half of the buckets: half of those for one distance each, and the rest ever wider.
  int64_t bucket_of(int64_t key_less_query) const {
    const int64_t half = buckets / 2;
    const int64_t exact = half / 2;
    const int64_t distance = std::abs(key_less_query);
    const int64_t first = key_less_query > 0 ? half : 0;
    if (distance < exact) return first + distance;
    const auto growth = [&](int64_t to) {
      return std::log(static_cast<double>(to) / static_cast<double>(exact));
    };
    constexpr double kNudge = 1e-9;  // some distances lie exactly on a bucket's edge
    const double place = growth(distance) / growth(max_distance) * static_cast<double>(half - exact) + kNudge;
    return first + std::min(exact + static_cast<int64_t>(place), half - 1);
  }

  int64_t vocabulary, width, mlp_width, layers, heads, head_size, buckets, max_distance;
  float epsilon;
};

// For each head, f32 [length, length]: what is added to a query's score for each key.
std::vector<Tensor> load_position_biases(Backend& backend, const T5Config& config, const HostTensor& stored,
                                         int64_t length) {
  const std::vector<float> table = stored.to_floats();  // [buckets, heads]
  const Tensor all = backend.allocate(DType::kF32, config.heads * length, length);
  std::vector<Tensor> biases;
  std::vector<float> by_offset(2 * length - 1);
  std::vector<float> square(length * length);
  for (int64_t head = 0; head < config.heads; ++head) {
    for (int64_t offset = 1 - length; offset < length; ++offset)
      by_offset[offset + length - 1] = table[config.bucket_of(offset) * config.heads + head];
    for (int64_t query = 0; query < length; ++query)
      std::copy_n(&by_offset[length - 1 - query], length, &square[query * length]);
    biases.push_back(all.slice_rows(head * length, length));
    backend.write(biases.back(), square);
  }
  return biases;
}

// Scores are not scaled, and have a bias for their distance. There is no backward step.
class T5Attention final : public TokenBlock {
 public:
  T5Attention(const T5Config& config, const ModulePath& in)
      : norm_(add_norm(in.norm("layer_norm", config.width))),
        qkv_(add_linear(in.projections({"SelfAttention.q", "SelfAttention.k", "SelfAttention.v"},
                                       config.heads * config.head_size, config.width))),
        out_(add_linear(in.projections({"SelfAttention.o"}, config.width, config.heads * config.head_size))),
        epsilon_(config.epsilon) {}

 private:
  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, Streams& streams,
             nn::Result /*result*/) const override {
    TEMPER_ASSERT(!tape.recording());
    const nn::Var x = streams.front().sum(tape);
    const Tensor qkv =
        nn::linear(tape, weights[qkv_], nn::add_rms_norm(tape, x, {}, weights[norm_].weight, epsilon_).out)
            .value;
    const auto part = [&](size_t i) { return weights[qkv_].projections[i].columns.of(qkv); };
    const int64_t tokens = qkv.rows;
    const Tensor out = tape.like(part(0));
    const Tensor scores = tape.per_token(DType::kF32, tokens, tokens);
    const Tensor shares = tape.activation(tokens, tokens);
    nn::Columns head{0, out.cols / std::ssize(pass.score_biases)};
    for (const Tensor& bias : pass.score_biases) {
      tape.run(ops::Matmul{.a = head.of(part(0)), .b = head.of(part(1)), .out = scores});
      tape.run(ops::Softmax{scores, bias.slice_rows(0, tokens).slice_cols(0, tokens), shares});
      tape.run(
          ops::Matmul{.layout = ops::Layout::kNN, .a = shares, .b = head.of(part(2)), .out = head.of(out)});
      head.first = head.end();
    }
    streams.front() = {nn::linear(tape, weights[out_], {out}, x)};
  }

  NormId norm_;
  LinearId qkv_, out_;
  float epsilon_;
};

class T5FinalNorm final : public TokenBlock {
 public:
  explicit T5FinalNorm(const T5Config& config)
      : norm_(add_norm({.name = "encoder.final_layer_norm", .out = config.width})),
        epsilon_(config.epsilon) {}

 private:
  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& /*pass*/, Streams& streams,
             nn::Result /*result*/) const override {
    Residual& x = streams.front();
    x = {x.rms_norm(tape, weights[norm_].weight, epsilon_).out};
  }

  NormId norm_;
  float epsilon_;
};

Layer t5_layer(const T5Config& config, int64_t index) {
  const ModulePath in{fmt::format("encoder.block.{}.layer.1.", index)};
  const GatedMlpOptions mlp{
      .norm = in.norm("layer_norm", config.width),
      .gate_up =
          in.projections({"DenseReluDense.wi_0", "DenseReluDense.wi_1"}, config.mlp_width, config.width),
      .down = in.projections({"DenseReluDense.wo"}, config.width, config.mlp_width).front(),
      .activation = ops::Activation::kGeluTanh,
      .epsilon = config.epsilon,
      .always_add_in_product = true};
  return {std::make_shared<T5Attention>(config, ModulePath{fmt::format("encoder.block.{}.layer.0.", index)}),
          gated_mlp_block(mlp)};
}

}  // namespace

TextEncoder open_t5_encoder(const Path& folder) {
  const T5Config config(JsonFields(folder / "config.json"));
  TextEncoder encoder{folder, read_checkpoint(folder)};
  for (int64_t i = 0; i < config.layers; ++i) encoder.layers.push_back(t5_layer(config, i));
  encoder.layers.push_back({std::make_shared<T5FinalNorm>(config)});

  const auto weights = stored_weights(encoder.tensors, folder);
  // The table has two names, and is saved under either or both.
  for (const char* name : {"shared.weight", "encoder.embed_tokens.weight"}) {
    if (!encoder.tensors.contains(name)) continue;
    const HostTensor table = weights->take(name, {config.vocabulary, config.width});
    if (encoder.token_table.data != nullptr && !are_equal(table, encoder.token_table))
      fail("{}: shared.weight and {} should be the same, but differ", folder, name);
    encoder.token_table = table;
  }
  if (encoder.token_table.data == nullptr) fail("{}: the tensor shared.weight is missing", folder);
  const HostTensor biases =
      decoded(weights->take("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
                            {config.buckets, config.heads}));
  encoder.load_score_biases = [config, biases](Backend& backend, int64_t longest) {
    return load_position_biases(backend, config, biases, longest);
  };
  check_modules(*weights, modules_of(blocks_of(encoder.layers)));
  return encoder;
}

}  // namespace temper
