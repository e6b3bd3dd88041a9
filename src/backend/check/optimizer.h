#pragma once

#include "backend/check/family.h"

namespace temper::cases {

struct AdamWCase {
  int64_t count;
  int64_t step = 7;
  float norm_squared = 9;
  float max_norm = 0, decay = 0;
  bool working = false;
  bool coded = false;  // the moments have 8 bits

  ops::Op make(CaseTensors& t) const {
    ops::AdamW op{.values = t.input(kF32, 1, count),
                  .working = working ? t.input(1, count) : Tensor(),
                  .norm_squared = t.filled(kF32, 1, 1, [&](int64_t, int64_t) { return norm_squared; }),
                  .max_norm = max_norm,
                  .learning_rate = 0.05F,
                  .beta1 = 0.8F,
                  .beta2 = 0.95F,
                  .epsilon = 1e-3F,
                  .weight_decay = decay,
                  .step = step};
    const float moment = step == 1 ? 0 : 0.1F;
    if (coded) return with_coded_moments(op, moment, t);
    op.grads = t.input(kF32, 1, count);
    op.first_moment = t.input(kF32, 1, count, moment);
    op.second_moment =
        t.filled(kF32, 1, count, [&](int64_t, int64_t) { return moment * t.random().uniform(); });
    return op;
  }

  // Of every four blocks, the second starts from zero with gradients that span all the codes' decades and
  // more, and the fourth is zero and stays so.
  ops::Op with_coded_moments(ops::AdamW op, float moment, CaseTensors& t) const {
    op.grads = t.filled(kF32, 1, count, [&](int64_t, int64_t i) {
      const int64_t kind = i / ops::kMomentBlock % 4;
      const float grad = t.random().symmetric(1);
      return kind == 3 ? 0 : kind == 1 ? std::ldexp(grad, -static_cast<int>(t.random().below(28))) : grad;
    });
    for (Tensor* codes : {&op.first_moment, &op.second_moment}) {
      std::vector<uint8_t> values(count);
      for (uint8_t& value : values) value = static_cast<uint8_t>(t.random().next());
      *codes = t.bytes(values);
    }
    op.moment_scales = t.filled(kF32, 2, ceil_div(count, ops::kMomentBlock), [&](int64_t, int64_t block) {
      return block % 2 == 1 ? 0 : moment * (1 + 4 * t.random().uniform());
    });
    return op;
  }
};

}  // namespace temper::cases
