// T5 1.1's encoder, whose states FLUX takes. Nothing is masked: padding is attended to like any token.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "checkpoints/weights.h"
#include "formats/checkpoint.h"
#include "models/encoders/text_encoder.h"
#include "models/language/decoder_config.h"
#include "nn/norm.h"

namespace temper {
namespace {

// Defaults are Transformers'.
struct T5Config {
  explicit T5Config(const JsonFields& fields)
      : vocabulary(fields.count("vocab_size", 32128)),
        width(fields.count("d_model", 512)),
        mlp_width(fields.count("d_ff", 2048)),
        layers(fields.count("num_layers", 6)),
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
    if (layers > kMaxLayers) fields.reject("num_layers", fmt::format("at most {}", kMaxLayers));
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

// T is HostTensor in the files, and Tensor on the device.
template <class T>
struct T5Layer {
  T attention_norm, q, k, v, attention_out, mlp_norm, gate, up, down;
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

Tensor t5_norm(nn::Tape& tape, const Tensor& x, const Tensor& weight, float epsilon) {
  return nn::add_rms_norm(tape, {x}, {}, weight, epsilon).out.value;
}

// Scores are not scaled.
Tensor biased_attention(nn::Tape& tape, const T5Layer<Tensor>& layer, const std::vector<Tensor>& biases,
                        const Tensor& x) {
  const Tensor q = apply_linear(tape, x, layer.q);
  const Tensor k = apply_linear(tape, x, layer.k);
  const Tensor v = apply_linear(tape, x, layer.v);
  Tensor out = tape.like(q);
  const Tensor scores = tape.per_token(DType::kF32, x.rows, x.rows);
  const Tensor shares = tape.activation(x.rows, x.rows);
  nn::Columns head{0, q.cols / std::ssize(biases)};
  for (const Tensor& bias : biases) {
    tape.run(ops::Matmul{.a = head.of(q), .b = head.of(k), .out = scores});
    tape.run(ops::Softmax{scores, bias.slice_rows(0, x.rows).slice_cols(0, x.rows), shares});
    tape.run(ops::Matmul{.layout = ops::Layout::kNN, .a = shares, .b = head.of(v), .out = head.of(out)});
    head.first = head.end();
  }
  return out;
}

Tensor through_t5_layer(nn::Tape& tape, const T5Layer<Tensor>& layer, const std::vector<Tensor>& biases,
                        float epsilon, const Tensor& x) {
  const Tensor attended =
      biased_attention(tape, layer, biases, t5_norm(tape, x, layer.attention_norm, epsilon));
  const Tensor sum = apply_linear(tape, attended, layer.attention_out, {}, x);
  const Tensor normed = t5_norm(tape, sum, layer.mlp_norm, epsilon);
  const ops::SwiGlu gated{.gate = apply_linear(tape, normed, layer.gate),
                          .up = apply_linear(tape, normed, layer.up),
                          .out = tape.activation(x.rows, layer.up.rows),
                          .activation = ops::Activation::kGeluTanh};
  tape.run(gated);
  return apply_linear(tape, gated.out, layer.down, {}, sum);
}

class T5Encoder final : public TextEncoder {
 public:
  T5Encoder(const Path& folder, const T5Config& config) : TextEncoder(folder), config_(config) {
    tensors_ = read_checkpoint(folder);
    const auto weights = stored_weights(tensors_, folder);
    const int64_t width = config.width;
    const int64_t inner = config.heads * config.head_size;
    // The table has two names, and is saved under either or both.
    for (const char* name : {"shared.weight", "encoder.embed_tokens.weight"}) {
      if (!tensors_.contains(name)) continue;
      const HostTensor table = weights->take(name, {config.vocabulary, width});
      if (token_table_.data != nullptr && !are_equal(table, token_table_))
        fail("{}: shared.weight and {} should be the same, but differ", folder.string(), name);
      token_table_ = table;
    }
    if (token_table_.data == nullptr) fail("{}: the tensor shared.weight is missing", folder.string());
    for (int64_t i = 0; i < config.layers; ++i) {
      const auto take = [&](const char* name, const std::vector<int64_t>& shape) {
        return weights->take(fmt::format("encoder.block.{}.layer.{}.weight", i, name), shape);
      };
      if (i == 0)
        bias_table_ = take("0.SelfAttention.relative_attention_bias", {config.buckets, config.heads});
      stored_.push_back({take("0.layer_norm", {width}), take("0.SelfAttention.q", {inner, width}),
                         take("0.SelfAttention.k", {inner, width}), take("0.SelfAttention.v", {inner, width}),
                         take("0.SelfAttention.o", {width, inner}), take("1.layer_norm", {width}),
                         take("1.DenseReluDense.wi_0", {config.mlp_width, width}),
                         take("1.DenseReluDense.wi_1", {config.mlp_width, width}),
                         take("1.DenseReluDense.wo", {width, config.mlp_width})});
    }
    final_norm_ = weights->take("encoder.final_layer_norm.weight", {width});
    weights->finish();
    layers_ = config.layers + 1;
  }

 private:
  LayerLoader start(Backend& backend, int64_t longest) const override {
    const std::vector<Tensor> biases = load_position_biases(backend, config_, bias_table_, longest);
    return [this, &backend, biases, epsilon = config_.epsilon](int64_t index) -> Layer {
      const auto load = [&](const HostTensor& stored) {
        return stored.shape.size() == 2 ? backend.load_weight(stored) : load_vector(backend, stored);
      };
      if (index == config_.layers) {
        return [norm = load(final_norm_), epsilon](nn::Tape& tape, const Tensor& x) {
          return t5_norm(tape, x, norm, epsilon);
        };
      }
      const auto& [attention_norm, q, k, v, attention_out, mlp_norm, gate, up, down] = stored_[index];
      const T5Layer<Tensor> layer{load(attention_norm), load(q),    load(k),  load(v),   load(attention_out),
                                  load(mlp_norm),       load(gate), load(up), load(down)};
      return [layer, biases, epsilon](nn::Tape& tape, const Tensor& x) {
        return through_t5_layer(tape, layer, biases, epsilon, x);
      };
    };
  }

  T5Config config_;
  HostTensor bias_table_, final_norm_;
  std::vector<T5Layer<HostTensor>> stored_;
};

}  // namespace

std::unique_ptr<TextEncoder> open_t5_encoder(const Path& folder) {
  const Json json = read_json_object(folder / "config.json");
  return std::make_unique<T5Encoder>(folder, T5Config(JsonFields(json, (folder / "config.json").string())));
}

}  // namespace temper
