#include "backend/gpu/cuda/cudnn_attention.h"

#include <utility>

namespace temper::gpu::cuda::cudnn {
namespace {

class Builder {
 public:
  Builder(const Api& api, const AttentionShape& shape) : graph_(api), shape_(shape) {
    if (shape.full) return;
    queries_ = graph_.tensor({.type = kInt32, .sizes = {shape.segments, 1, 1, 1}, .slot = kQueryCounts});
    keys_ = graph_.tensor({.type = kInt32, .sizes = {shape.segments, 1, 1, 1}, .slot = kKeyCounts});
  }

  Graph forward() {
    const Value scores = causal(scaled_scores(graph_.tensor(of_queries(kQ)), transposed(kK), scalar(kScale)));
    const Value largest = graph_.reduce(kMaximum, scores, per_row());
    const Value weights = each(kExp, {each(kSubtract, {scores, largest})});
    const Value total = graph_.reduce(kSum, weights, per_row());
    graph_.pointwise(kAdd, {largest, each(kLog, {total})}, of_rows(kStatistics));
    const Value probabilities = graph_.pointwise(kDivide, {weights, total}, per_pair(kBfloat16));
    graph_.matmul(probabilities, graph_.tensor(of_keys(kV)), over_keys(), of_queries(kOut));
    return std::move(graph_);
  }

  Graph backward() {
    const Value q = graph_.tensor(of_queries(kQ));
    const Value k = transposed(kK);
    const Value grad_out = graph_.tensor(of_queries(kGradOut));
    const Value scale = scalar(kScale);

    const Value products = each(kMultiply, {grad_out, graph_.tensor(of_queries(kOut))});
    // kOne stands where cuDNN expects dropout's scale.
    const Value row_sums = graph_.pointwise(
        kMultiply, {graph_.reduce(kSum, products, per_row()), scalar(kOne)}, of_rows(kRowSums));
    const Value scores = scaled_scores(q, k, scale);
    const Value probabilities =
        each(kExp, {causal(each(kSubtract, {scores, graph_.tensor(of_rows(kStatistics))}))});
    sum_over_queries(probabilities, grad_out, kGradVByHead, kGradV);

    const Value grad_probabilities = graph_.matmul(grad_out, transposed(kV), over_head(), per_pair(kFloat));
    const Value centred = each(kSubtract, {grad_probabilities, row_sums});
    const Value grad_scores = each(kMultiply, {each(kMultiply, {centred, probabilities}), scale});
    sum_over_queries(grad_scores, q, kGradKByHead, kGradK);

    const Value sums = graph_.matmul(grad_scores, graph_.transpose(k, kBfloat16), over_keys(),
                                     of_tokens(kGradQSums, kGradQ, kFloat, shape_.heads, shape_.head_size));
    graph_.pointwise(kIdentity, {sums}, of_queries(kGradQ));
    return std::move(graph_);
  }

 private:
  // A tensor with the token stride of slot `like`, times `spread`.
  Value of_tokens(Slot slot, Slot like, int type, int64_t heads, int64_t width, int64_t spread = 1) {
    const int64_t stride = shape_.strides[like] * spread;
    Value value{type, {shape_.segments, heads, shape_.longest, width}};
    value.slot = slot;
    if (!shape_.full || slot == like) value.strides = {shape_.longest * stride, width, stride, 1};
    if (shape_.full && slot == kStatistics) value.strides = {shape_.longest, stride, 1, 1};
    if (!shape_.full) value.offsets = offsets_of(like);
    return value;
  }

  const Descriptor& offsets_of(Slot slot) {
    Descriptor& offsets = offsets_[slot];
    if (offsets.get() == nullptr) {
      offsets =
          graph_.tensor({.type = kInt64, .sizes = {shape_.segments + 1, 1, 1, 1}, .slot = kOffsets + slot})
              .descriptor;
    }
    return offsets;
  }

  Value of_queries(Slot slot) { return of_tokens(slot, slot, kBfloat16, shape_.heads, shape_.head_size); }
  Value of_keys(Slot slot) { return of_tokens(slot, slot, kBfloat16, shape_.kv_heads, shape_.head_size); }
  Value of_rows(Slot slot) { return of_tokens(slot, kStatistics, kFloat, shape_.heads, 1); }
  Value per_row() const { return {kFloat, {shape_.segments, shape_.heads, shape_.longest, 1}}; }
  Value per_pair(int type) const {
    return {type, {shape_.segments, shape_.heads, shape_.longest, shape_.longest}};
  }
  Value scalar(Slot slot) { return graph_.tensor({.sizes = {1, 1, 1, 1}, .slot = slot, .on_host = true}); }

  Value transposed(Slot slot) {
    Value value = of_keys(slot);
    std::swap(value.sizes[2], value.sizes[3]);
    std::swap(value.strides[2], value.strides[3]);
    return graph_.tensor(value);
  }

  // A product's extents, named by the axis that it sums over.
  Graph::Extents over_head() const { return {.m = queries_.descriptor, .n = keys_.descriptor}; }
  Graph::Extents over_keys() const { return {.m = queries_.descriptor, .k = keys_.descriptor}; }
  Graph::Extents over_queries() const { return {.m = keys_.descriptor, .k = queries_.descriptor}; }

  Value each(int mode, const std::vector<Value>& inputs, int type = kFloat) {
    return graph_.pointwise(mode, inputs, {type, inputs.front().sizes}, type);
  }

  Value positions(const Value& like, int64_t axis, int precision) {
    return graph_.pointwise(kIndex, {like}, {kInt32, like.sizes}, precision, axis);
  }

  Value scaled_scores(const Value& q, const Value& k, const Value& scale) {
    Value scores = each(kMultiply, {graph_.matmul(q, k, over_head(), per_pair(kFloat)), scale});
    if (shape_.full) return scores;
    const Value row = positions(scores, 2, kInt32);
    const Value column = positions(scores, 3, kInt32);
    const Value inside = each(
        kAnd, {each(kBelow, {row, queries_}, kBoolean), each(kBelow, {column, keys_}, kBoolean)}, kBoolean);
    return each(kSelect, {scores, scalar(kBeyondSegment), inside});
  }

  Value causal(const Value& scores) {
    if (!shape_.causal) return scores;
    const Value seen = each(kAtLeast, {positions(scores, 2, kFloat), positions(scores, 3, kFloat)}, kBoolean);
    Value past = each(kSelect, {scores, scalar(kInFuture), seen});
    if (!shape_.windowed) return past;
    const Value row = positions(past, 2, kFloat);
    const Value reach = each(kAdd, {positions(past, 3, kFloat), scalar(kWindow)});
    return each(kSelect, {past, scalar(kBeforeWindow), each(kAbove, {reach, row}, kBoolean)});
  }

  // result = weights^T values, summed over the heads that share a KV head.
  void sum_over_queries(const Value& weights, const Value& values, Slot by_head, Slot result) {
    const int64_t group = shape_.heads / shape_.kv_heads;
    Value product =
        of_tokens(group > 1 ? by_head : result, result, kBfloat16, shape_.heads, shape_.head_size, group);
    if (shape_.full && group > 1) product.slot = Value::kVirtual;
    product = graph_.matmul(graph_.transpose(weights, kBfloat16), values, over_queries(), product);
    if (group > 1) graph_.reduce(kSum, product, of_keys(result));
  }

  Graph graph_;
  AttentionShape shape_;
  Value queries_, keys_;
  std::array<Descriptor, kTokenSlots> offsets_;
};

}  // namespace

Graph attention_graph(const Api& api, const AttentionShape& shape) {
  Builder builder(api, shape);
  return shape.backward ? builder.backward() : builder.forward();
}

}  // namespace temper::gpu::cuda::cudnn
