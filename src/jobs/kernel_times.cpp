#include "jobs/kernel_times.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/integers.h"
#include "checkpoints/weights.h"
#include "quant/quantize.h"

namespace temper {
namespace {

constexpr int64_t kFullWidth = 4096;
constexpr int64_t kLeastWidth = 256;  // a block of Q4_K
constexpr int64_t kTrialHeadSize = 128;
constexpr int64_t kHeadsPerKvHead = 4;
constexpr int64_t kMostStreamedBytes = 256 * kMiB;  // the last cache of an MI300X
constexpr int64_t kMostTurns = 16;
constexpr int64_t kLaunchesTimed = 64;
constexpr double kTrialSeconds = 0.05;

// The largest operands, SwiGLU's three in the CPU's f32, take this many bytes for each width squared.
constexpr int64_t kBytesPerSquare = 21;

// Makes the ops of one layer, each on operands of its own.
class TrialOps {
 public:
  TrialOps(Backend& backend, const TrialSizes& sizes)
      : backend_(backend),
        width_(sizes.width),
        tokens_(sizes.tokens),
        mlp_width_(width_ * 7 / 2),
        kv_width_(std::max(width_ / kHeadsPerKvHead, kTrialHeadSize)) {}

  ops::Matmul product(ops::Layout layout, DType type) {
    const bool across = layout == ops::Layout::kTN;
    return {.layout = layout,
            .a = noise(tokens_, width_),
            .b = across ? noise(tokens_, width_) : weight(type, width_),
            .out = zeros(across ? width_ : tokens_, width_)};
  }

  ops::Copy decoded_weight() { return {weight(DType::kNF4, width_), zeros(width_, width_)}; }

  ops::Attention attention() {
    std::vector<int32_t> ends(tokens_);
    std::iota(ends.begin(), ends.end(), 1);
    return {.q = noise(tokens_, width_),
            .k = noise(tokens_, kv_width_),
            .v = noise(tokens_, kv_width_),
            .key_begin = backend_.allocate(DType::kI32, 1, tokens_),
            .key_end = integers(ends),
            .out = zeros(tokens_, width_),
            .log_sum_exp = backend_.allocate(DType::kF32, width_ / kTrialHeadSize, tokens_),
            .head_size = kTrialHeadSize,
            .scale = scale_,
            .segments = integers({0, ends.back()}),
            .longest = tokens_,
            .most_keys = tokens_};
  }

  ops::AttentionBackward attention_backward() {
    const ops::Attention forward = attention();
    backend_.prepare([&] { backend_.run(forward); });
    backend_.run(forward);
    return {forward, noise(tokens_, width_), zeros(tokens_, width_), zeros(tokens_, kv_width_),
            zeros(tokens_, kv_width_)};
  }

  ops::Project projection(DType type, int64_t rows) {
    return {.x = noise(rows, width_), .weights = {weight(type, mlp_width_)}, .out = zeros(rows, mlp_width_)};
  }

  ops::CachedAttention cached_attention() {
    const int64_t keys = 2 * tokens_;
    return {.q = noise(1, width_),
            .keys = noise(keys, kv_width_),
            .values = noise(keys, kv_width_),
            .key_begin = integers({0}),
            .key_end = integers({static_cast<int32_t>(keys)}),
            .out = zeros(1, width_),
            .head_size = kTrialHeadSize,
            .scale = scale_,
            .most_keys = keys};
  }

  ops::RmsNorm norm() {
    const Tensor scales = backend_.allocate(DType::kF32, 1, width_);
    backend_.write(scales, std::vector<float>(width_, 1));
    return {.x = noise(tokens_, width_), .weight = scales, .out = zeros(tokens_, width_), .epsilon = 1e-5F};
  }

  ops::SwiGlu swiglu() {
    return {noise(tokens_, mlp_width_), noise(tokens_, mlp_width_), zeros(tokens_, mlp_width_)};
  }

  ops::Copy smallest() { return {noise(1, kRowAlignment), zeros(1, kRowAlignment)}; }

 private:
  Tensor zeros(int64_t rows, int64_t cols) {
    return backend_.allocate(backend_.activation_type(), rows, cols);
  }

  Tensor noise(int64_t rows, int64_t cols) {
    Tensor matrix = zeros(rows, cols);
    backend_.write_weight(matrix, values_->take("bf16", {rows, cols}));
    return matrix;
  }

  Tensor weight(DType type, int64_t rows) {
    const HostTensor matrix = values_->take(std::string(name_of(type)), {rows, width_});
    return backend_.load_weight(matrix.type == type ? matrix : quantize(matrix, type));
  }

  Tensor integers(const std::vector<int32_t>& values) {
    Tensor row = backend_.allocate(DType::kI32, 1, std::ssize(values));
    backend_.write(row, values);
    return row;
  }

  Backend& backend_;
  int64_t width_, tokens_, mlp_width_, kv_width_;
  float scale_ = 1 / std::sqrt(static_cast<float>(kTrialHeadSize));
  std::unique_ptr<Weights> values_ = random_weights(1, {{"q4_k", DType::kQ4K}});
};

using MakeOp = std::function<ops::Op(TrialOps&)>;

// As many ops as `bytes` hold, and at least one.
std::vector<ops::Op> ops_within(int64_t bytes, TrialOps& layer, const MakeOp& make) {
  std::vector<ops::Op> made{make(layer)};
  double each = 0;
  for (const ops::Operand& operand : ops::operands_of(made.front())) each += ops::bytes_of(*operand.tensor);
  const int64_t count = std::min<int64_t>(bytes / static_cast<int64_t>(each), kMostTurns);
  while (std::ssize(made) < count) made.push_back(make(layer));
  return made;
}

}  // namespace

TrialSizes trial_sizes(const Limits& limits, int64_t available_bytes) {
  const int64_t room = available_bytes / 2;
  // A product of width / 2 tokens has width^3 operations.
  const auto is_too_large = [&](int64_t width) {
    return std::pow(width, 3) > kTrialSeconds * limits.operations_per_second ||
           kBytesPerSquare * width * width > room;
  };
  int64_t width = kFullWidth;
  while (width > kLeastWidth && is_too_large(width)) width /= 2;
  const auto in_time = static_cast<int64_t>(kTrialSeconds / 4 * limits.bytes_per_second);
  return {width, width / 2, std::min<int64_t>({kMostStreamedBytes, in_time, room})};
}

std::vector<KernelTrial> kernel_trials(Backend& backend, const TrialSizes& sizes) {
  std::vector<KernelTrial> trials;
  const auto add = [&](std::string name, int64_t bytes, const MakeOp& make) {
    trials.push_back({std::move(name), [&backend, sizes, bytes, make] {
                        TrialOps layer(backend, sizes);
                        return time_ops(backend, ops_within(bytes, layer, make), kTrialSeconds);
                      }});
  };
  for (const DType type : {DType::kBF16, DType::kNF4}) {
    for (const ops::Layout layout : {ops::Layout::kNT, ops::Layout::kNN, ops::Layout::kTN}) {
      if (layout == ops::Layout::kTN && is_quantized(type)) continue;  // it multiplies no weight
      const DType stored =
          is_quantized(type) || layout != ops::Layout::kTN ? type : backend.activation_type();
      add(fmt::format("matmul {} {}", name_of(layout), name_of(stored)), 0,
          [=](TrialOps& layer) { return layer.product(layout, type); });
    }
  }
  add("attention", 0, &TrialOps::attention);
  add("attention_backward", 0, &TrialOps::attention_backward);

  const int64_t streamed = sizes.streamed_bytes;
  add("copy nf4", streamed, &TrialOps::decoded_weight);
  add("rms_norm", streamed, &TrialOps::norm);
  add("swiglu", streamed, &TrialOps::swiglu);
  for (const DType type : {DType::kBF16, DType::kQ4K}) {
    for (const int64_t rows : {1, 4}) {
      add(fmt::format("project {} {} {}", name_of(type), rows, rows == 1 ? "row" : "rows"), streamed,
          [=](TrialOps& layer) { return layer.projection(type, rows); });
    }
  }
  add("cached_attention", streamed, &TrialOps::cached_attention);

  for (const bool replayed : {false, true}) {
    if (replayed && !backend.can_replay()) break;
    trials.push_back({replayed ? "launch, replayed" : "launch", [&backend, sizes, replayed] {
                        const std::vector<ops::Op> tiny(kLaunchesTimed, TrialOps(backend, sizes).smallest());
                        return time_ops(backend, tiny, kTrialSeconds, replayed);
                      }});
  }
  return trials;
}

std::vector<KernelTime> beside_limits(const std::vector<OpTime>& times, Limits limits) {
  for (const OpTime& each : times) {
    if (each.name.starts_with(ops::Matmul::kInfo.name))
      limits.operations_per_second = std::max(limits.operations_per_second, each.operations / each.seconds);
  }
  std::vector<KernelTime> kernels;
  for (const OpTime& each : times) {
    const auto calls = static_cast<double>(each.calls);
    kernels.push_back({each.name, each.seconds / calls, limit_seconds(each, limits) / calls,
                       each.operations / calls, each.bytes / calls});
  }
  return kernels;
}

}  // namespace temper
