#pragma once

#include <vector>

#include "models/language/decoder.h"

namespace temper {

// [outputs, vocabulary], by training's pass, which knows no cache.
inline std::vector<float> read_logits(const Decoder& model, const TokenBatch& batch) {
  Backend& backend = model.backend();
  const DecoderConfig& config = model.config();
  std::vector<float> values;
  const auto compute = [&] {
    nn::Tape tape = model.make_tape(batch.size(), false);
    const Tensor hidden = model.hidden_states(tape, model.upload(batch, batch.size())).value;
    const Tensor logits = backend.scratch(DType::kF32, hidden.rows, config.vocabulary);
    tape.run(ops::Matmul{.a = hidden, .b = model.head().working, .out = logits});
    if (config.logit_cap > 0) tape.run(ops::ScaleBiasCap{.x = logits, .soft_cap = config.logit_cap});
    values = backend.read_floats(logits);
  };
  backend.prepare(compute);
  compute();
  return values;
}

}  // namespace temper
