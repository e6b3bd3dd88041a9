#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

// One query in one head.
struct Query {
  int64_t row, head;
  int64_t col, kv_col;  // where the head starts
  int64_t first_key;
  std::vector<double> scores;
};

template <class Visit>
void for_each_query(const ops::Attention& op, Visit visit) {
  for (int64_t row = 0; row < op.q.rows; ++row) {
    for (int64_t head = 0; head < op.heads(); ++head) {
      Query query{row, head, head * op.head_size, head * op.kv_heads() / op.heads() * op.head_size,
                  integer(op.key_begin, row)};
      for (int64_t key = query.first_key; key < integer(op.key_end, row); ++key) {
        query.scores.push_back(capped(op.scale * sum(op.head_size,
                                                     [&](int64_t i) {
                                                       return get(op.q, row, query.col + i) *
                                                              get(op.k, key, query.kv_col + i);
                                                     }),
                                      op.soft_cap));
      }
      visit(query);
    }
  }
}

// The sinks are optional.
void attend(const ops::Attention& op, const Tensor& sinks) {
  Sums out(op.out);
  for_each_query(op, [&](const Query& query) {
    const double normaliser =
        log_sum_exp({log_sum_exp(query.scores), get_or(sinks, 0, query.head, -INFINITY)});
    set(op.log_sum_exp, query.head, query.row, normaliser);
    for (int64_t j = 0; j < std::ssize(query.scores); ++j) {
      const double p = rounded(op.q.type, std::exp(query.scores[j] - normaliser));
      for (int64_t i = 0; i < op.head_size; ++i) {
        out(query.row, query.col + i) += p * get(op.v, query.first_key + j, query.kv_col + i);
      }
    }
  });
  out.store();
}

}  // namespace

void run_op(const ops::Attention& op) { attend(op, {}); }

void run_op(const ops::AddSinks& op) {
  assign(op.out, [&](int64_t row, int64_t col) {
    const int64_t head = col / op.head_size();
    return get(op.out, row, col) * sigmoid(get(op.log_sum_exp, head, row) - get(op.sinks, 0, head));
  });
  assign(op.log_sum_exp, [&](int64_t head, int64_t row) {
    return log_sum_exp({get(op.log_sum_exp, head, row), get(op.sinks, 0, head)});
  });
}

void run_op(const ops::AttentionBackward& op) {
  const ops::Attention& f = op.forward;
  Sums grad_q(op.grad_q), grad_k(op.grad_k), grad_v(op.grad_v);
  for_each_query(f, [&](const Query& query) {
    const auto grad_out = [&](int64_t i) { return get(op.grad_out, query.row, query.col + i); };
    const double mean =
        sum(f.head_size, [&](int64_t i) { return grad_out(i) * get(f.out, query.row, query.col + i); });
    for (int64_t j = 0; j < std::ssize(query.scores); ++j) {
      const int64_t key = query.first_key + j;
      const double p =
          rounded(f.q.type, std::exp(query.scores[j] - get(f.log_sum_exp, query.head, query.row)));
      const double grad_p =
          sum(f.head_size, [&](int64_t i) { return grad_out(i) * get(f.v, key, query.kv_col + i); });
      const double grad_score =
          f.scale * rounded(f.q.type, p * (grad_p - mean) * cap_slope(query.scores[j], f.soft_cap));
      for (int64_t i = 0; i < f.head_size; ++i) {
        grad_q(query.row, query.col + i) += grad_score * get(f.k, key, query.kv_col + i);
        grad_k(key, query.kv_col + i) += grad_score * get(f.q, query.row, query.col + i);
        grad_v(key, query.kv_col + i) += p * grad_out(i);
      }
    }
  });
  for (Sums* grad : {&grad_q, &grad_k, &grad_v}) grad->store();
}

// The reference's Attention takes ranges in any order.
void run_op(const ops::CachedAttention& op) {
  attend(ops::Attention{.q = op.q,
                        .k = op.keys,
                        .v = op.values,
                        .key_begin = op.key_begin,
                        .key_end = op.key_end,
                        .out = op.out,
                        .log_sum_exp = temporary(DType::kF32, op.heads(), op.q.rows),
                        .head_size = op.head_size,
                        .scale = op.scale,
                        .soft_cap = op.soft_cap},
         op.sinks);
}

}  // namespace temper::reference
