#include "backend/check/routes.h"

namespace temper::cases {
namespace {

// Logits are multiples of an eighth, so that many are equal.
struct RouteCase {
  int64_t tokens, experts, used;
  bool renormalize = true, scales = false, backward = false, by_expert = false;

  ops::Op make(CaseTensors& t) const {
    ops::Route forward{t.filled(kF32, tokens, experts,
                                [&](int64_t, int64_t) { return std::round(t.random().symmetric(24)) / 8; }),
                       scales ? t.input(kF32, 1, experts, 2) : Tensor(), t.output(kI32, tokens, used),
                       t.output(kF32, tokens, used), renormalize};
    if (!backward) return forward;
    t.compute(forward);
    return ops::RouteBackward{forward, t.input(kF32, tokens, used),
                              by_expert ? t.input(kF32, tokens, experts) : Tensor(),
                              t.output(tokens, experts)};
  }
};

void add_cases(CasesOf<ops::Route>& cases) {
  cases.add_both_passes("9x32_top8", RouteCase{9, 32, 8});
  cases.add_both_passes("3x301_top5_of_all",
                        RouteCase{.tokens = 3, .experts = 301, .used = 5, .renormalize = false});
  cases.add_both_passes("5x7_top7_scaled",
                        RouteCase{.tokens = 5, .experts = 7, .used = 7, .scales = true, .by_expert = true});
}

void add_like(Cases& cases, const ops::Route& op) {
  cases.make<RouteCase>(9, op.logits.cols, op.choices.cols, op.renormalize, op.scales);
}

void add_like(Cases& cases, const ops::RouteBackward& op) {
  const ops::Route& forward = op.forward;
  cases.make<RouteCase>(9, forward.logits.cols, forward.choices.cols, forward.renormalize, forward.scales,
                        true, op.grad_by_expert);
}

void add_errors(ErrorModel& m, const ops::Route& op) {
  m.add_relative("weights", 3 * sum_error(op.logits.cols), m.wanted.at("weights"));
}

// The shares add up to 1, so no term of the sums is larger than the largest gradient of a share.
void add_errors(ErrorModel& m, const ops::RouteBackward& op) {
  m.add("grad_logits", [&](int64_t row, int64_t /*col*/) {
    const double largest = largest_in_row(m.before.at("grad_weights"), row) +
                           (op.grad_by_expert ? largest_in_row(m.before.at("grad_by_expert"), row) : 0);
    return 6 * sum_error(op.grad_logits.cols) * largest *
           (op.forward.scales ? largest_in_row(m.before.at("scales"), 0) : 1);
  });
}

struct SortRoutesCase {
  int64_t tokens, experts, used;

  ops::Op make(CaseTensors& t) const {
    const CaseRoutes routes(t, tokens, experts, used);
    return ops::SortRoutes{routes.by_token(t, routes.choices), t.output(kI32, 1, experts + 1),
                           t.output(kI32, 1, tokens * used), t.output(kI32, tokens, used)};
  }
};

void add_cases(CasesOf<ops::SortRoutes>& cases) {
  cases.add("600x9_top3", SortRoutesCase{600, 9, 3});
  cases.add("1x20_top8", SortRoutesCase{1, 20, 8});
}

void add_like(Cases& cases, const ops::SortRoutes& /*op*/) { cases.make<SortRoutesCase>(300, 9, 3); }
void add_errors(ErrorModel& /*m*/, const ops::SortRoutes& /*op*/) {}

struct CombineCase {
  int64_t tokens, used, cols;
  bool rows = false, weights = false, shared = false, addend = false;

  ops::Op make(CaseTensors& t) const {
    const CaseRoutes routes(t, tokens, used + 3, used);
    return ops::CombineExperts{t.input(tokens * used, cols),
                               rows ? routes.by_token(t, routes.rows) : Tensor(),
                               weights ? t.input(kF32, tokens, used) : Tensor(),
                               shared ? t.input(tokens, cols) : Tensor(),
                               shared ? t.input(kF32, tokens, 1, 4) : Tensor(),
                               addend ? t.input(tokens, cols) : Tensor(),
                               t.output(tokens, cols)};
  }
};

void add_cases(CasesOf<ops::CombineExperts>& cases) {
  cases.add("33x172_top10_sorted", CombineCase{.tokens = 33, .used = 10, .cols = 172, .rows = true});
  cases.add("2x64_top3_weights_shared_addend",
            CombineCase{.tokens = 2, .used = 3, .cols = 64, .weights = true, .shared = true, .addend = true});
}

void add_like(Cases& cases, const ops::CombineExperts& op) {
  cases.make<CombineCase>(9, op.used(), 172, op.rows, op.weights, op.shared, op.addend);
}

// No term of a case is above 1.
void add_errors(ErrorModel& m, const ops::CombineExperts& op) {
  m.add("out",
        [&](int64_t, int64_t) { return sum_error(op.used() + 2) * static_cast<double>(op.used() + 2); });
}

struct SharedExpertCase {
  int64_t tokens, cols;

  ops::Op make(CaseTensors& t) const {
    return ops::SharedExpertBackward{t.input(tokens, cols), t.input(kF32, tokens, 1, 4),
                                     t.input(tokens, cols), t.output(tokens, cols), t.output(tokens, 1)};
  }
};

void add_cases(CasesOf<ops::SharedExpertBackward>& cases) { cases.add("9x580", SharedExpertCase{9, 580}); }

void add_like(Cases& cases, const ops::SharedExpertBackward& op) {
  cases.make<SharedExpertCase>(9, small_width(op.shared.cols));
}

void add_errors(ErrorModel& m, const ops::SharedExpertBackward& op) {
  m.add_relative("grad_shared", 2 * kFormulaError, m.wanted.at("grad_shared"));
  m.add("grad_logits", [&](int64_t row, int64_t /*col*/) {
    return sum_error(op.shared.cols) *
           dot(m.before.at("shared"), row, 0, m.before.at("grad_out"), row, 0, op.shared.cols).magnitude;
  });
}

}  // namespace

TEMPER_ROUTING_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
