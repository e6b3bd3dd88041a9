#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

using Doubles = std::vector<double>;

double logistic(double x) { return gate_factor(ops::Activation::kSilu, x); }

double conv_weight(const ops::CausalConv& op, int64_t channel, int64_t back) {
  return get(op.weight, 0, (channel + 1) * op.taps() - 1 - back);
}

// Before the activation or the last gate. Without a state, all tokens go through one row of zeros.
Sums conv_sums(const ops::CausalConv& op) {
  const Tensor state = op.state ? op.state : temporary(DType::kF32, 1, (op.taps() - 1) * op.x.cols);
  Sums sums(op.x);
  for (int64_t token = 0; token < op.x.rows; ++token) {
    const int64_t row = op.state ? integer(op.rows, token) : 0;
    for (int64_t c = 0; c < op.x.cols; ++c) {
      Doubles inputs{get(op.x, token, c) * get_or(op.in_gate, token, c, 1)};
      for (int64_t d = 0; d < op.taps() - 1; ++d) {
        inputs.push_back(integer(op.positions, token) == 0 ? 0 : get(state, row, d * op.x.cols + c));
        set(state, row, d * op.x.cols + c, inputs[d]);
      }
      sums(token, c) = get_or(op.bias, 0, c, 0) +
                       sum(op.taps(), [&](int64_t d) { return conv_weight(op, c, d) * inputs[d]; });
    }
  }
  return sums;
}

// One token of one value head.
struct DeltaStep {
  DeltaStep(const ops::DeltaRule& op, int64_t token, int64_t head) : size(op.heads.key_size) {
    const ops::DeltaHeads& heads = op.heads;
    const bool tiled = heads.order == ops::HeadOrder::kTiled;
    cols[0] = (tiled ? head % heads.key_heads : head / heads.group()) * size;
    cols[1] = cols[0] + heads.key_width();
    v_col = 2 * heads.key_width() + head * heads.value_size;
    for (const int side : {0, 1}) {
      const Tensor stored = op.qkv.slice_cols(cols[side], size);
      lengths[side] = rms(stored, token, ops::kL2NormEpsilon / size) * std::sqrt(size);
      for (int64_t i = 0; i < size; ++i) units[side].push_back(get(stored, token, i) / lengths[side]);
    }
    for (int64_t j = 0; j < heads.value_size; ++j) v.push_back(get(op.qkv, token, v_col + j));
    beta = logistic(get(op.gates.b, token, head));
    const double x = get(op.gates.a, token, head) + get(op.gates.dt_bias, 0, head);
    const double rate = std::exp(get(op.gates.a_log, 0, head));
    decay = op.positions && integer(op.positions, token) == 0 ? 0 : std::exp(-rate * std::log1p(std::exp(x)));
    decay_slope = -decay * rate * logistic(x);
  }

  double q(int64_t i) const { return units[0][i] / std::sqrt(size); }
  double k(int64_t i) const { return units[1][i]; }
  double error(const Doubles& before, int64_t j) const {
    return v[j] - decay * sum(size, [&](int64_t i) { return before[j * size + i] * k(i); });
  }

  Doubles after(Doubles state) const {
    for (int64_t j = 0; j < std::ssize(v); ++j) {
      const double update = beta * error(state, j);
      for (int64_t i = 0; i < size; ++i) state[j * size + i] = decay * state[j * size + i] + update * k(i);
    }
    return state;
  }

  int64_t size, cols[2], v_col;  // of q and k
  Doubles units[2], v;
  double lengths[2], beta, decay, decay_slope;
};

// With `rows`, each token has its own row of `state`, and otherwise all have the first.
void run_delta_rule(const ops::DeltaRule& op, const Tensor& state, const Tensor& rows) {
  const int64_t values = op.heads.value_size, size = values * op.heads.key_size;
  for (int64_t head = 0; head < op.heads.value_heads; ++head) {
    for (int64_t token = 0; token < op.qkv.rows; ++token) {
      const Tensor own = state.slice_rows(rows ? integer(rows, token) : 0, 1).slice_cols(head * size, size);
      const DeltaStep step(op, token, head);
      const Doubles after = step.after(step.decay > 0 ? factor(own, false) : Doubles(size));
      assign(own, [&](int64_t, int64_t i) { return after[i]; });
      for (int64_t j = 0; j < values; ++j) {
        set(op.out, token, head * values + j,
            sum(step.size, [&](int64_t i) { return after[j * step.size + i] * step.q(i); }));
      }
    }
  }
}

Tensor normed_heads(const ops::GatedNorm& op) {
  Tensor normed = temporary(DType::kF32, op.x.rows, op.x.cols);
  run_op(ops::HeadNorm{op.x, op.weight, normed, op.epsilon});
  return normed;
}

}  // namespace

void run_op(const ops::CausalConv& op) {
  Sums sums = conv_sums(op);
  assign(op.out,
         [&](int64_t r, int64_t c) { return sums(r, c) * get_or(op.out_gate, r, c, logistic(sums(r, c))); });
}

void run_op(const ops::CausalConvBackward& op) {
  const ops::CausalConv& forward = op.forward;
  Sums sums = conv_sums(forward), inputs(forward.x);
  for (int64_t r = 0; r < forward.x.rows; ++r) {
    for (int64_t c = 0; c < forward.x.cols; ++c) {
      const double of_sum =
          get(op.grad_out, r, c) * get_or(forward.out_gate, r, c, slope(ops::Activation::kSilu, sums(r, c)));
      for (int64_t d = 0; d < forward.taps() && d <= integer(forward.positions, r); ++d)
        inputs(r - d, c) += of_sum * conv_weight(forward, c, d);
    }
  }
  assign(op.grad_x, [&](int64_t r, int64_t c) { return inputs(r, c) * get_or(forward.in_gate, r, c, 1); });
  if (!forward.in_gate) return;
  assign(op.grad_in_gate, [&](int64_t r, int64_t c) { return inputs(r, c) * get(forward.x, r, c); });
  assign(op.grad_out_gate, [&](int64_t r, int64_t c) { return get(op.grad_out, r, c) * sums(r, c); });
}

void run_op(const ops::DeltaRule& op) {
  run_delta_rule(op, op.state ? op.state : temporary(DType::kF32, 1, op.heads.state_width()), {});
}

// Back through every token's state.
void run_op(const ops::DeltaRuleBackward& op) {
  const ops::DeltaHeads& heads = op.forward.heads;
  const int64_t size = heads.key_size, values = heads.value_size;
  Sums grad_qkv(op.grad_qkv);
  for (int64_t head = 0; head < heads.value_heads; ++head) {
    std::vector<Doubles> states{Doubles(values * size)};
    for (int64_t token = 0; token < op.grad_out.rows; ++token)
      states.push_back(DeltaStep(op.forward, token, head).after(states.back()));
    Doubles grad(values * size);
    for (int64_t token = op.grad_out.rows - 1; token >= 0; --token) {
      const DeltaStep step(op.forward, token, head);
      const Doubles &before = states[token], &after = states[token + 1];
      Doubles of_units[2]{Doubles(size), Doubles(size)};
      double of_beta = 0, of_decay = 0;
      for (int64_t j = 0; j < values; ++j) {
        double* const row = &grad[j * size];
        const double of_out = get(op.grad_out, token, head * values + j), error = step.error(before, j);
        for (int64_t i = 0; i < size; ++i) row[i] += of_out * step.q(i);
        const double of_update = sum(size, [&](int64_t i) { return row[i] * step.k(i); });
        const double of_v = grad_qkv(token, step.v_col + j) = step.beta * of_update;
        of_beta += of_update * error;
        for (int64_t i = 0; i < size; ++i) {
          of_units[0][i] += of_out * after[j * size + i] / std::sqrt(size);
          of_units[1][i] += step.beta * error * row[i] - of_v * step.decay * before[j * size + i];
          row[i] -= of_v * step.k(i);
          of_decay += row[i] * before[j * size + i];
          row[i] *= step.decay;
        }
      }
      set(op.grad_b, token, head, of_beta * step.beta * (1 - step.beta));
      set(op.grad_a, token, head, of_decay * step.decay_slope);
      for (const int side : {0, 1}) {
        const double along = sum(size, [&](int64_t i) { return of_units[side][i] * step.units[side][i]; });
        for (int64_t i = 0; i < size; ++i)
          grad_qkv(token, step.cols[side] + i) +=
              (of_units[side][i] - along * step.units[side][i]) / step.lengths[side];
      }
    }
  }
  grad_qkv.store();
}

void run_op(const ops::GatedNorm& op) {
  run_op(ops::SwiGlu{.gate = op.gate, .up = normed_heads(op), .out = op.out});
}

void run_op(const ops::GatedNormBackward& op) {
  const ops::GatedNorm& forward = op.forward;
  const Tensor of_normed = temporary(DType::kF32, forward.x.rows, forward.x.cols);
  run_op(ops::SwiGluBackward{forward.gate, normed_heads(forward), op.grad_out, op.grad_gate, of_normed});
  run_op(ops::HeadNormBackward{forward.x, forward.weight, of_normed, op.grad_x, forward.epsilon});
}

void run_op(const ops::DeltaNetStep& op) {
  ops::CausalConv conv = op.conv;
  conv.out = temporary(DType::kF32, conv.x.rows, conv.x.cols);
  run_op(conv);
  const Tensor results = temporary(DType::kF32, op.out.rows, op.out.cols);
  run_delta_rule({conv.out, op.gates, conv.positions, {}, results, op.heads}, op.state, conv.rows);
  run_op(ops::GatedNorm{results, op.z, op.norm_weight, op.out, op.epsilon});
}

}  // namespace temper::reference
