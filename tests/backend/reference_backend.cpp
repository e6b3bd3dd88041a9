#include "backend/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>

#include "base/quantize.h"

namespace temper {
namespace {

template <class T>
T& element(const Tensor& t, int64_t row, int64_t col) {
  return reinterpret_cast<T*>(static_cast<char*>(t.buffer.get()) + t.offset)[row * t.stride + col];
}

int64_t integer(const Tensor& t, int64_t i) { return element<int32_t>(t, 0, i); }

double rounded(DType type, double value) {
  return type == DType::kBF16 ? bf16_to_float(float_to_bf16(static_cast<float>(value))) : value;
}

// Sets each element in turn to value_at(row, col).
template <class ValueAt>
void assign(const Tensor& t, ValueAt value_at) {
  for (int64_t row = 0; row < t.rows; ++row) {
    for (int64_t col = 0; col < t.cols; ++col) set(t, row, col, value_at(row, col));
  }
}

template <class Term>
double sum(int64_t count, Term term) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += term(i);
  return total;
}

// A matrix of sums that is stored once they are complete.
struct Sums {
  explicit Sums(const Tensor& to) : to(to), values(to.rows * to.cols) {}
  double& operator()(int64_t row, int64_t col) { return values[row * to.cols + col]; }
  void store() {
    assign(to, [&](int64_t row, int64_t col) { return (*this)(row, col); });
  }

  Tensor to;
  std::vector<double> values;
};

// The matrix itself, or if it is quantised its values, rounded to `type`.
Tensor dense(const Tensor& t, DType type) {
  if (!is_quantized(t.type)) return t;
  const auto values = std::make_shared<std::vector<float>>(t.rows * t.cols);
  dequantize(t.type, &element<char>(t, 0, 0), t.rows, t.cols, 0, t.rows, values->data());
  for (float& value : *values) value = static_cast<float>(rounded(type, value));
  return {{values, values->data()}, 0, DType::kF32, t.rows, t.cols, t.cols};
}

void run_op(const ops::Copy& op) {
  const Tensor from = dense(op.from, op.to.type);
  assign(op.to,
         [&](int64_t r, int64_t c) { return get(from, r, c) + (op.accumulate ? get(op.to, r, c) : 0); });
}

void run_op(const ops::Clear& op) {
  assign(op.out, [](int64_t, int64_t) { return 0; });
}

void run_op(const ops::GatherRows& op) {
  assign(op.out, [&](int64_t r, int64_t c) { return get(op.table, integer(op.index, r), c); });
}

void run_op(const ops::GatherRowsBackward& op) {
  assign(op.grad_table, [&](int64_t r, int64_t c) {
    return get(op.grad_table, r, c) + sum(op.index.cols, [&](int64_t i) {
             return integer(op.index, i) == r ? get(op.grad_out, i, c) : 0;
           });
  });
}

// The elements as [outer, k], whichever way they are stored.
std::vector<double> factor(const Tensor& t, bool k_first) {
  std::vector<double> values(t.rows * t.cols);
  for (int64_t r = 0; r < t.rows; ++r) {
    for (int64_t c = 0; c < t.cols; ++c) values[k_first ? c * t.rows + r : r * t.cols + c] = get(t, r, c);
  }
  return values;
}

void run_op(const ops::Matmul& op) {
  const bool a_k_first = op.layout == ops::Layout::kTN, b_k_first = op.layout != ops::Layout::kNT;
  const std::vector<double> a = factor(op.a, a_k_first), extra_a = factor(op.extra_a, a_k_first);
  const std::vector<double> b = factor(dense(op.b, op.a.type), b_k_first);
  const std::vector<double> extra_b = factor(op.extra_b, b_k_first);
  const int64_t depth = op.depth(), extra = op.extra_depth();
  assign(op.out, [&](int64_t m, int64_t n) {
    const double product =
        sum(depth, [&](int64_t k) { return a[m * depth + k] * b[n * depth + k]; }) +
        sum(extra, [&](int64_t k) { return extra_a[m * extra + k] * extra_b[n * extra + k]; });
    return op.scale * product + (op.accumulate ? get(op.out, m, n) : 0) +
           (op.addend ? get(op.addend, m, n) : 0);
  });
}

double rms(const Tensor& x, int64_t row, double epsilon) {
  return std::sqrt(sum(x.cols, [&](int64_t c) { return get(x, row, c) * get(x, row, c); }) / x.cols +
                   epsilon);
}

void run_op(const ops::RmsNorm& op) {
  if (op.residual)
    assign(op.sum, [&](int64_t r, int64_t c) { return get(op.x, r, c) + get(op.residual, r, c); });
  const Tensor& s = op.residual ? op.sum : op.x;
  for (int64_t r = 0; r < s.rows; ++r) {
    const double root = rms(s, r, op.epsilon);
    for (int64_t c = 0; c < s.cols; ++c) set(op.out, r, c, get(s, r, c) / root * get(op.weight, 0, c));
  }
}

void run_op(const ops::RmsNormBackward& op) {
  const int64_t width = op.sum.cols;
  for (int64_t r = 0; r < op.sum.rows; ++r) {
    const double root = rms(op.sum, r, op.epsilon);
    const auto grad_normed = [&](int64_t c) { return get(op.grad_out, r, c) * get(op.weight, 0, c); };
    const double grad_root =
        sum(width, [&](int64_t c) { return -grad_normed(c) * get(op.sum, r, c) / (root * root); });
    for (int64_t c = 0; c < width; ++c) {
      const double others = op.grad_sum ? get(op.grad_sum, r, c) : 0;
      set(op.grad_x, r, c, grad_normed(c) / root + grad_root * get(op.sum, r, c) / (width * root) + others);
    }
  }
}

void run_op(const ops::Rope& op) {
  const int64_t pairs = op.table.cols / 2;
  const bool halves = op.pairing == ops::Pairing::kHalves;
  for (int64_t r = 0; r < op.x.rows; ++r) {
    for (int64_t head = 0; head < op.x.cols; head += op.head_size) {
      for (int64_t i = 0; i < pairs; ++i) {
        const double cos = get(op.table, integer(op.positions, r), i);
        const double sin = get(op.table, integer(op.positions, r), pairs + i) * (op.inverse ? -1 : 1);
        const int64_t first = head + (halves ? i : 2 * i), second = first + (halves ? pairs : 1);
        const double u = get(op.x, r, first), v = get(op.x, r, second);
        set(op.x, r, first, u * cos - v * sin);
        set(op.x, r, second, v * cos + u * sin);
      }
    }
  }
}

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
        query.scores.push_back(op.scale * sum(op.head_size, [&](int64_t i) {
                                 return get(op.q, row, query.col + i) * get(op.k, key, query.kv_col + i);
                               }));
      }
      visit(query);
    }
  }
}

double log_sum_exp(const std::vector<double>& x) {
  const double largest = *std::max_element(x.begin(), x.end());
  return largest + std::log(sum(std::ssize(x), [&](int64_t i) { return std::exp(x[i] - largest); }));
}

void run_op(const ops::Attention& op) {
  Sums out(op.out);
  for_each_query(op, [&](const Query& query) {
    const double normaliser = log_sum_exp(query.scores);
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
      const double grad_score = f.scale * rounded(f.q.type, p * (grad_p - mean));
      for (int64_t i = 0; i < f.head_size; ++i) {
        grad_q(query.row, query.col + i) += grad_score * get(f.k, key, query.kv_col + i);
        grad_k(key, query.kv_col + i) += grad_score * get(f.q, query.row, query.col + i);
        grad_v(key, query.kv_col + i) += p * grad_out(i);
      }
    }
  });
  for (Sums* grad : {&grad_q, &grad_k, &grad_v}) grad->store();
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double swiglu(const Tensor& gate, const Tensor& up, int64_t r, int64_t c) {
  return rounded(gate.type, get(gate, r, c) * sigmoid(get(gate, r, c)) * get(up, r, c));
}

// An absent rider has no elements to assign.
void run_rider(const ops::LoraOutputGradient& rider, const Tensor& dy) {
  assign(rider.u, [&](int64_t r, int64_t j) {
    return rider.scale * sum(dy.cols, [&](int64_t c) { return get(dy, r, c) * get(rider.b, c, j); });
  });
  assign(rider.grad_b, [&](int64_t c, int64_t j) {
    return get(rider.grad_b, c, j) +
           sum(dy.rows, [&](int64_t r) { return get(dy, r, c) * get(rider.t, r, j); });
  });
}

void run_op(const ops::LoraBackward& op) { run_rider(op.lora, op.grad_out); }

void run_op(const ops::SwiGlu& op) {
  assign(op.out, [&](int64_t r, int64_t c) { return swiglu(op.gate, op.up, r, c); });
  const ops::LoraInput& rider = op.of_out;
  assign(rider.t, [&](int64_t r, int64_t j) {
    return rider.scale * sum(op.out.cols, [&](int64_t c) { return get(op.out, r, c) * get(rider.a, j, c); });
  });
}

void run_op(const ops::SwiGluBackward& op) {
  Sums out(op.gate);
  assign(op.grad_gate, [&](int64_t r, int64_t c) {
    const double gate = get(op.gate, r, c), up = get(op.up, r, c), grad = get(op.grad_out, r, c);
    out(r, c) = swiglu(op.gate, op.up, r, c);
    set(op.grad_up, r, c, grad * gate * sigmoid(gate));
    return grad * up * sigmoid(gate) * (1 + gate * sigmoid(-gate));
  });
  const ops::LoraInputGradient& rider = op.of_out;
  assign(rider.grad_a, [&](int64_t j, int64_t c) {
    return get(rider.grad_a, j, c) +
           sum(rider.u.rows, [&](int64_t r) { return get(rider.u, r, j) * out(r, c); });
  });
  run_rider(op.of_grad_gate, op.grad_gate);
  run_rider(op.of_grad_up, op.grad_up);
}

void run_op(const ops::CrossEntropy& op) {
  for (int64_t r = 0; r < op.logits.rows; ++r) {
    const std::vector<double> logits = factor(op.logits.slice_rows(r, 1), false);
    const double normaliser = log_sum_exp(logits);
    const int64_t label = integer(op.labels, r);
    set(op.losses, 0, r, normaliser - logits[label]);
    for (int64_t c = 0; op.gradient_scales && c < op.logits.cols; ++c) {
      set(op.logits, r, c,
          get(op.gradient_scales, 0, r) * (std::exp(logits[c] - normaliser) - (c == label ? 1 : 0)));
    }
  }
}

void run_op(const ops::SumOfSquares& op) {
  set(op.out, 0, 0, sum(op.x.cols, [&](int64_t i) { return get(op.x, 0, i) * get(op.x, 0, i); }));
}

// As bitsandbytes finds it: the nearest, and then a step away from zero if that has lost the sign.
int64_t moment_code_of(double x, const std::array<float, 256>& values) {
  int64_t code = 0;
  for (int64_t i = 1; i < 256; ++i) code = std::abs(values[i] - x) < std::abs(values[code] - x) ? i : code;
  if ((values[code] < 0) != (x < 0)) code += x > 0 ? 1 : -1;
  return code;
}

// AdamW's first or second moment, whichever way it is stored.
struct Moment {
  Moment(const ops::AdamW& op, int which)
      : stored(which == 0 ? op.first_moment : op.second_moment),
        scales(op.moment_scales ? op.moment_scales.slice_rows(which, 1) : Tensor()),
        code(dynamic_code_values(which == 0)),
        values(factor(stored, false)) {
    for (int64_t i = 0; scales && i < stored.cols; ++i)
      values[i] = code.at(static_cast<size_t>(values[i])) * get(scales, 0, i / ops::kMomentBlock);
  }

  void store() const {
    if (!scales) return assign(stored, [&](int64_t, int64_t i) { return values[i]; });
    std::vector<double> largest(scales.cols);
    for (int64_t i = 0; i < stored.cols; ++i)
      largest[i / ops::kMomentBlock] = std::max(largest[i / ops::kMomentBlock], std::abs(values[i]));
    assign(scales, [&](int64_t, int64_t block) { return largest[block]; });
    assign(stored, [&](int64_t, int64_t i) {
      return moment_code_of(values[i] == 0 ? 0 : values[i] / largest[i / ops::kMomentBlock], code);
    });
  }

  Tensor stored, scales;
  std::array<float, 256> code;
  std::vector<double> values;
};

void run_op(const ops::AdamW& op) {
  const double norm = std::sqrt(get(op.norm_squared, 0, 0));
  if (!std::isfinite(norm)) return run_op(ops::Clear{op.grads});
  Moment firsts(op, 0), seconds(op, 1);
  const double clip = op.max_norm > 0 ? std::min(1.0, op.max_norm / (norm + 1e-6)) : 1;
  const double beta1 = op.beta1, beta2 = op.beta2, rate = op.learning_rate;
  for (int64_t i = 0; i < op.values.cols; ++i) {
    const double grad = clip * get(op.grads, 0, i);
    const double first = beta1 * firsts.values[i] + (1 - beta1) * grad;
    const double second = beta2 * seconds.values[i] + (1 - beta2) * grad * grad;
    const double direction = first / (1 - std::pow(beta1, op.step)) /
                             (std::sqrt(second / (1 - std::pow(beta2, op.step))) + op.epsilon);
    firsts.values[i] = first;
    seconds.values[i] = second;
    set(op.values, 0, i, get(op.values, 0, i) * (1 - rate * op.weight_decay) - rate * direction);
    if (op.working) set(op.working, 0, i, get(op.values, 0, i));
  }
  firsts.store();
  seconds.store();
  run_op(ops::Clear{op.grads});
}

}  // namespace

double get(const Tensor& tensor, int64_t row, int64_t col) {
  if (tensor.type == DType::kBF16) return bf16_to_float(element<uint16_t>(tensor, row, col));
  if (tensor.type == DType::kI32) return element<int32_t>(tensor, row, col);
  if (tensor.type == DType::kU8) return element<uint8_t>(tensor, row, col);
  return element<float>(tensor, row, col);
}

void set(const Tensor& tensor, int64_t row, int64_t col, double value) {
  if (tensor.type == DType::kBF16) {
    element<uint16_t>(tensor, row, col) = float_to_bf16(static_cast<float>(value));
  } else if (tensor.type == DType::kI32) {
    element<int32_t>(tensor, row, col) = static_cast<int32_t>(value);
  } else if (tensor.type == DType::kU8) {
    element<uint8_t>(tensor, row, col) = static_cast<uint8_t>(value);
  } else {
    element<float>(tensor, row, col) = static_cast<float>(value);
  }
}

std::shared_ptr<void> ReferenceBackend::allocate_buffer(int64_t bytes) {
  constexpr std::align_val_t kAlignment{64};
  return {std::memset(operator new(bytes, kAlignment), 0, bytes),
          [](void* memory) { operator delete(memory, kAlignment); }};
}

void ReferenceBackend::write_bytes(void* buffer, int64_t offset, const void* from, int64_t bytes) {
  std::memcpy(static_cast<char*>(buffer) + offset, from, bytes);
}

void ReferenceBackend::read_bytes(void* buffer, int64_t offset, void* to, int64_t bytes) {
  std::memcpy(to, static_cast<const char*>(buffer) + offset, bytes);
}

void ReferenceBackend::execute(const ops::Op& op) {
  if (rehearsing()) return;
  ops::Op changed = op, original = op;
  if (before_op) before_op(changed);
  std::visit([](const auto& each) { run_op(each); }, changed);
  if (after_op) after_op(original);
}

}  // namespace temper
