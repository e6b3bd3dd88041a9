#include "backend/cpu/routing.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

using ForEachExpert = std::array<float, ops::kMaxExperts>;

// Orders all floats as numbers are ordered, with NaN at the ends.
int32_t key_of(float logit) {
  const int32_t size = std::bit_cast<int32_t>(logit) & INT32_MAX;
  return std::signbit(logit) ? -size : size;
}

// Each expert's share of a token's softmax.
void find_shares(const ops::Route& op, int64_t token, ForEachExpert& shares) {
  const float* const logits = floats(op.logits, token);
  const int32_t* const choices = integer_row(op.choices, token);
  const int64_t experts = op.logits.cols;
  const float highest = row_kernels().max(logits, experts);
  float total = 0;
  if (op.renormalize) {
    std::fill_n(shares.begin(), experts, 0.0F);
    for (int64_t j = 0; j < op.choices.cols; ++j)
      total += shares[choices[j]] = std::exp(logits[choices[j]] - highest);
  } else {
    total = row_kernels().exp(logits, highest, shares.data(), experts);
  }
  row_kernels().scale(shares.data(), 1 / total, experts);
}

float scale_of(const ops::Route& op, int64_t expert) { return op.scales ? *floats(op.scales, 0, expert) : 1; }

void check_rows(const char* what, const Tensor& indices, int64_t limit) {
  for (int64_t row = 0; row < indices.rows; ++row) checked_indices(what, indices.slice_rows(row, 1), limit);
}

float logistic(float x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

void sort_by_expert(const Tensor& choices, int64_t experts, int32_t* starts, int32_t* routes) {
  check_rows("choices", choices, experts);
  const auto for_each_route = [&](const auto& visit) {
    for (int64_t token = 0; token < choices.rows; ++token) {
      for (int64_t j = 0; j < choices.cols; ++j)
        visit(token * choices.cols + j, integer_row(choices, token)[j]);
    }
  };
  // starts[e + 1] counts expert e's routes, and then its rows as they are given out.
  std::fill_n(starts, experts + 1, 0);
  for_each_route([&](int64_t /*route*/, int32_t expert) { ++starts[expert + 1]; });
  std::exclusive_scan(starts + 1, starts + experts + 1, starts + 1, 0);
  for_each_route(
      [&](int64_t route, int32_t expert) { routes[starts[expert + 1]++] = static_cast<int32_t>(route); });
}

void run(const ops::Route& op, Context& context) {
  const int64_t used = op.choices.cols;
  for_each_row(context, op.logits, [&](int64_t token) {
    const float* const logits = floats(op.logits, token);
    std::array<int32_t, ops::kMaxExperts> order;
    std::iota(order.begin(), order.begin() + op.logits.cols, 0);
    std::partial_sort(order.begin(), order.begin() + used, order.begin() + op.logits.cols,
                      [&](int32_t a, int32_t b) {
                        return std::pair(key_of(logits[a]), b) > std::pair(key_of(logits[b]), a);
                      });
    std::copy_n(order.begin(), used, integer_row(op.choices, token));
    ForEachExpert shares;
    find_shares(op, token, shares);
    for (int64_t j = 0; j < used; ++j)
      *floats(op.weights, token, j) = shares[order[j]] * scale_of(op, order[j]);
  });
}

void run(const ops::RouteBackward& op, Context& context) {
  const ops::Route& forward = op.forward;
  const int64_t experts = forward.logits.cols;
  check_rows("route_backward: choices", forward.choices, experts);
  for_each_row(context, forward.logits, [&](int64_t token) {
    ForEachExpert shares;
    find_shares(forward, token, shares);
    float* const grad = floats(op.grad_logits, token);
    std::fill_n(grad, experts, 0.0F);
    for (int64_t j = 0; j < forward.choices.cols; ++j) {
      const int32_t expert = integer_row(forward.choices, token)[j];
      const float more = op.grad_by_expert ? *floats(op.grad_by_expert, token, expert) : 0;
      grad[expert] = (*floats(op.grad_weights, token, j) + more) * scale_of(forward, expert);
    }
    row_kernels().softmax_backward(shares.data(), row_kernels().dot(shares.data(), grad, experts), grad,
                                   experts);
  });
}

void run(const ops::SortRoutes& op, Context& /*context*/) {
  int32_t* const tokens = integer_row(op.tokens, 0);
  sort_by_expert(op.choices, op.starts.cols - 1, integer_row(op.starts, 0), tokens);
  const auto used = static_cast<int32_t>(op.choices.cols);
  for (int32_t row = 0; row < op.tokens.cols; ++row) {
    integer_row(op.rows, tokens[row] / used)[tokens[row] % used] = row;
    tokens[row] /= used;
  }
}

void run(const ops::CombineExperts& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  check_rows("combine_experts: rows", op.rows, op.outputs.rows);
  const int64_t width = op.out.cols;
  for_each_row(context, op.out, [&](int64_t token) {
    float* const out = floats(op.out, token);
    std::fill_n(out, width, 0.0F);
    for (int64_t j = 0; j < op.used(); ++j) {
      kernels.add_scaled(floats(op.outputs, op.rows ? integer_row(op.rows, token)[j] : token * op.used() + j),
                         op.weights ? *floats(op.weights, token, j) : 1, out, width);
    }
    if (op.shared)
      kernels.add_scaled(floats(op.shared, token), logistic(*floats(op.shared_logits, token)), out, width);
    if (op.addend) kernels.add(floats(op.addend, token), out, out, width);
  });
}

void run(const ops::SharedExpertBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int64_t width = op.shared.cols;
  for_each_row(context, op.shared, [&](int64_t token) {
    const float logit = *floats(op.logits, token);
    const float* const grad = floats(op.grad_out, token);
    *floats(op.grad_logits, token) =
        kernels.dot(grad, floats(op.shared, token), width) * logistic(logit) * logistic(-logit);
    std::copy_n(grad, width, floats(op.grad_shared, token));
    kernels.scale(floats(op.grad_shared, token), logistic(logit), width);
  });
}

}  // namespace temper::cpu
