#include "nn/fp8.h"

#include "nn/lora.h"

namespace temper::nn {
namespace {

// `take` is Backend::allocate or Backend::scratch.
ops::Fp8Rows room_for_weight(Backend& backend, decltype(&Backend::scratch) take, const Linear& layer,
                             bool backward) {
  const int64_t rows = backward ? layer.in() : layer.out(), cols = backward ? layer.out() : layer.in();
  return {(backend.*take)(DType::kI32, rows, cols / ops::kCodesInWord),
          (backend.*take)(DType::kF32, 1, rows)};
}

void round_weight(Backend& backend, const Linear& layer, bool backward, const ops::Fp8Rows& to) {
  const Tensor joined = layer.augmented ? layer.augmented : joined_copy(backend, layer, 0);
  backend.run(ops::RoundToFp8{joined.slice_rows(0, layer.out()).slice_cols(0, layer.in()), to, backward});
}

}  // namespace

bool takes_fp8(const Tape& tape, const Tensor& x) {
  return x.rows >= tape.layout().fp8_from_rows && x.cols % ops::kFp8Alignment == 0;
}

bool suits_fp8(const Linear& layer) {
  return !layer.keeps_precision && layer.experts == 0 && layer.is_contiguous() &&
         layer.in() % ops::kFp8Alignment == 0 && layer.out() % ops::kFp8Alignment == 0;
}

ops::Fp8Rows fp8_like(Tape& tape, const Tensor& x) {
  return {tape.rows(DType::kI32, x.rows, x.cols / ops::kCodesInWord), tape.per_token(DType::kF32, 1, x.rows)};
}

void multiply_in_fp8(Tape& tape, const Linear& layer, bool backward, const Tensor& x, ops::Fp8Rows rounded,
                     const Tensor& out, bool accumulate) {
  ops::Fp8Rows weight = layer.fp8.at(backward ? 1 : 0);
  if (!weight) {
    weight = room_for_weight(tape.backend(), &Backend::scratch, layer, backward);
    round_weight(tape.backend(), layer, backward, weight);
  }
  if (!rounded) {
    rounded = fp8_like(tape, x);
    tape.run(ops::RoundToFp8{x, rounded});
  }
  tape.run(ops::Fp8Matmul{rounded, weight, out, accumulate});
}

void keep_fp8_weights(Backend& backend, const std::vector<Linear*>& layers, int64_t copies) {
  for (Linear* layer : layers) {
    for (int64_t pass = 0; pass < copies && suits_fp8(*layer); ++pass)
      layer->fp8.at(pass) = room_for_weight(backend, &Backend::allocate, *layer, pass > 0);
  }
  const auto round_all = [&] {
    for (const Linear* layer : layers) {
      for (size_t pass = 0; pass < layer->fp8.size(); ++pass) {
        if (layer->fp8[pass]) round_weight(backend, *layer, pass > 0, layer->fp8[pass]);
      }
    }
  };
  backend.prepare(round_all);
  round_all();
}

}  // namespace temper::nn
