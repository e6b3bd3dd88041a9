#include <numeric>

#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

std::vector<double> shares_of(const ops::Route& op, int64_t token) {
  std::vector<double> logits(op.logits.cols, -INFINITY);
  for (int64_t j = 0; j < (op.renormalize ? op.choices.cols : op.logits.cols); ++j) {
    const int64_t expert = op.renormalize ? element<int32_t>(op.choices, token, j) : j;
    logits[expert] = get(op.logits, token, expert);
  }
  const double normaliser = log_sum_exp(logits);
  for (double& each : logits) each = std::exp(each - normaliser);
  return logits;
}

}  // namespace

void run_op(const ops::Route& op) {
  for (int64_t token = 0; token < op.logits.rows; ++token) {
    std::vector<int32_t> order(op.logits.cols);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](int32_t expert) { return get(op.logits, token, expert); });
    std::copy_n(order.begin(), op.choices.cols, &element<int32_t>(op.choices, token, 0));
    const std::vector<double> shares = shares_of(op, token);
    for (int64_t j = 0; j < op.choices.cols; ++j)
      set(op.weights, token, j, shares[order[j]] * get_or(op.scales, 0, order[j], 1));
  }
}

void run_op(const ops::RouteBackward& op) {
  const ops::Route& forward = op.forward;
  assign(op.grad_logits, [&](int64_t token, int64_t expert) {
    const std::vector<double> shares = shares_of(forward, token);
    return sum(forward.choices.cols, [&](int64_t j) {
      const int64_t chosen = element<int32_t>(forward.choices, token, j);
      return (get(op.grad_weights, token, j) + get_or(op.grad_by_expert, token, chosen, 0)) *
             get_or(forward.scales, 0, chosen, 1) * shares[chosen] *
             ((chosen == expert ? 1 : 0) - shares[expert]);
    });
  });
}

void run_op(const ops::SortRoutes& op) {
  int32_t row = 0;
  for (int64_t expert = 0; expert < op.starts.cols; ++expert) {
    element<int32_t>(op.starts, 0, expert) = row;
    for (int32_t token = 0; token < op.choices.rows; ++token) {
      for (int64_t j = 0; j < op.choices.cols; ++j) {
        if (element<int32_t>(op.choices, token, j) != expert) continue;
        element<int32_t>(op.tokens, 0, row) = token;
        element<int32_t>(op.rows, token, j) = row++;
      }
    }
  }
}

void run_op(const ops::CombineExperts& op) {
  assign(op.out, [&](int64_t token, int64_t col) {
    return get_or(op.addend, token, col, 0) +
           get_or(op.shared, token, col, 0) * sigmoid(get_or(op.shared_logits, token, 0, 0)) +
           sum(op.used(), [&](int64_t j) {
             const int64_t row = op.rows ? element<int32_t>(op.rows, token, j) : token * op.used() + j;
             return get_or(op.weights, token, j, 1) * get(op.outputs, row, col);
           });
  });
}

void run_op(const ops::SharedExpertBackward& op) {
  assign(op.grad_shared, [&](int64_t token, int64_t col) {
    return sigmoid(get(op.logits, token, 0)) * get(op.grad_out, token, col);
  });
  assign(op.grad_logits, [&](int64_t token, int64_t /*col*/) {
    const double gate = sigmoid(get(op.logits, token, 0));
    return gate * (1 - gate) * sum(op.shared.cols, [&](int64_t col) {
             return get(op.shared, token, col) * get(op.grad_out, token, col);
           });
  });
}

}  // namespace temper::reference
