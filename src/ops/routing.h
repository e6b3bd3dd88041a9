#pragma once

#include "ops/op.h"

#define TEMPER_ROUTING_OPS(X) \
  X(Route) X(RouteBackward) X(SortRoutes) X(CombineExperts) X(SharedExpertBackward)

// A mixture sends each of n tokens to k of its experts. Such a pair of a token and an expert is a route.
namespace temper::ops {

constexpr int64_t kMaxExperts = 1024;

inline void check_expert_count(const Signature& s, int64_t experts) {
  if (experts < 1 || experts > kMaxExperts)
    s.refuse("wanted 1 to {} experts, got {}", {kMaxExperts, experts});
}

// Chooses each token's k highest logits, from the highest down; of equal ones, the first. A choice's weight
// is its share of a softmax, times its expert's scale. Logits that are not finite still give valid choices.
struct Route {
  static constexpr OpInfo kInfo{"route", kLight};
  Tensor logits;            // f32 [n, experts]
  Tensor scales;            // optional, f32 [1, experts]
  Tensor choices;           // i32 [n, k]
  Tensor weights;           // f32 [n, k]
  bool renormalize = true;  // the softmax is over the chosen logits, rather than over all

  void describe(Signature& s) {
    describe_choices(s, kWrite);
    s.out("weights", weights, kF32, choices);
  }
  void describe_choices(Signature& s, Access access) {
    s.in("logits", logits, kF32);
    check_expert_count(s, logits.cols);
    if (scales) s.in("scales", scales, kF32, {1, logits.cols});
    s.add(access, "choices", choices, kI32, {logits.rows, choices.cols});
    if (choices.cols > logits.cols) s.refuse("cannot choose {} of {} experts", {choices.cols, logits.cols});
  }
};

struct RouteBackward {
  static constexpr OpInfo kInfo{"route_backward", kLight};
  Route forward;          // with its choices
  Tensor grad_weights;    // f32 [n, k]
  Tensor grad_by_expert;  // optional, f32 [n, experts]: what each choice's gradient gains
  Tensor grad_logits;     // act [n, experts]

  void describe(Signature& s) {
    forward.describe_choices(s, kRead);
    s.in("grad_weights", grad_weights, kF32, forward.choices);
    if (grad_by_expert) s.in("grad_by_expert", grad_by_expert, kF32, forward.logits);
    s.out("grad_logits", grad_logits, s.act, forward.logits);
  }
};

// Gives each route a row, in the order of the experts and then of the tokens. Expert e has the rows from
// starts[e] to starts[e + 1] - 1. These counts never leave the device.
struct SortRoutes {
  static constexpr OpInfo kInfo{"sort_routes", kLight};
  Tensor choices;  // i32 [n, k], each below the number of experts
  Tensor starts;   // i32 [1, experts + 1]
  Tensor tokens;   // i32 [1, n * k]: each row's token
  Tensor rows;     // i32 [n, k]: each choice's row

  void describe(Signature& s) {
    s.in("choices", choices, kI32);
    s.out("starts", starts, kI32, {1, starts.cols});
    check_expert_count(s, starts.cols - 1);
    s.out("tokens", tokens, kI32, {1, choices.rows * choices.cols});
    s.out("rows", rows, kI32, choices);
  }
};

// out[i] = addend[i] + sigmoid(shared_logits[i]) shared[i] + the sum of weights[i, j] outputs[rows[i, j]].
struct CombineExperts {
  static constexpr OpInfo kInfo{"combine_experts", kLight};
  Tensor outputs;        // act [n * k, width]
  Tensor rows;           // i32 [n, k]; if it is not given, i * k + j
  Tensor weights;        // f32 [n, k]; if they are not given, 1
  Tensor shared;         // optional, like out: the result of an expert that every token takes
  Tensor shared_logits;  // f32 [n, 1], given with `shared`
  Tensor addend;         // optional, like out
  Tensor out;            // act [n, width]

  int64_t used() const { return outputs.rows / out.rows; }
  void describe(Signature& s) {
    s.out("out", out, s.act);
    s.in("outputs", outputs, s.act, {out.rows * used(), out.cols});
    if (rows) s.in("rows", rows, kI32, {out.rows, used()});
    if (weights) s.in("weights", weights, kF32, {out.rows, used()});
    if (shared || shared_logits) {
      s.in("shared", shared, s.act, out);
      s.in("shared_logits", shared_logits, kF32, {out.rows, 1});
    }
    if (addend) s.in("addend", addend, s.act, out);
  }
};

// For the shared expert's term of CombineExperts.
struct SharedExpertBackward {
  static constexpr OpInfo kInfo{"shared_expert_backward", kLight};
  Tensor shared;       // act [n, width]
  Tensor logits;       // f32 [n, 1]
  Tensor grad_out;     // like shared
  Tensor grad_shared;  // like shared
  Tensor grad_logits;  // act [n, 1]

  void describe(Signature& s) {
    s.in("shared", shared, s.act);
    s.in("logits", logits, kF32, {shared.rows, 1});
    s.in("grad_out", grad_out, s.act, shared);
    s.out("grad_shared", grad_shared, s.act, shared);
    s.out("grad_logits", grad_logits, s.act, logits);
  }
};

}  // namespace temper::ops
