#include "train/gradient_sum.h"

#include <utility>

#include "base/scope_exit.h"
#include "base/stopwatch.h"

namespace temper {

GradientSum::GradientSum(const Trainables& trainables, Ranks& ranks, Communicator* communicator)
    : trainables_(trainables), ranks_(ranks), communicator_(communicator) {
  const auto add = [&](size_t group, int64_t begin, int64_t end, int64_t layer) {
    if (end > begin)
      buckets_.push_back({trainables.groups[group].all().grad.slice_cols(begin, end - begin), layer});
  };
  const std::vector<int64_t>& ends = trainables.layer_ends;
  for (int64_t layer = std::ssize(ends); layer-- > 0;)
    add(0, layer > 0 ? ends[layer - 1] : 0, ends[layer], layer);
  for (size_t i = 0; i < trainables.groups.size(); ++i)
    add(i, i == 0 && !ends.empty() ? ends.back() : 0, trainables.groups[i].all().grad.cols, -1);
}

double GradientSum::after(const Passes& passes) {
  Stopwatch waited;
  const Passes timed = [&](const std::function<void()>& before_last) {
    passes(before_last);
    waited = {};
  };
  if (communicator_ == nullptr) {
    timed([] {});
    if (!ranks_.are_several()) return 0;
    through_host();
  } else if (const auto problem = ranks_.watch({.work = [&] { beside(timed); },
                                                .problem = [this] { return communicator_->problem(); },
                                                .release = [this] { communicator_->abort(); }})) {
    throw RankFailed(*problem);
  }
  return waited.seconds();
}

// This serves every backend, and needs no MPI that knows GPUs.
void GradientSum::through_host() {
  trainables_.for_each_piece(&nn::Parameter::grad, [&](const Tensor& piece) {
    exchanged_.resize(piece.cols);
    trainables_.backend.read(piece, DType::kF32, exchanged_.data());
    ranks_.sum(exchanged_);
    trainables_.backend.write(piece, exchanged_);
  });
}

// Where no layer reports, as on an idle rank or in a replayed graph, the same sums start later.
void GradientSum::beside(const Passes& passes) {
  auto next = buckets_.begin();
  int64_t finished = INT64_MAX;
  const auto start_down_to = [&](int64_t layer) {
    if (!communicator_->can_start()) return;
    const bool in_one_backward_pass = layer < std::exchange(finished, layer);
    TEMPER_ASSERT(in_one_backward_pass);
    for (; next != buckets_.end() && next->layer >= layer; ++next) communicator_->start_sum(next->gradients);
  };
  const ScopeExit done([this] { trainables_.after_layer = nullptr; });
  passes([&] { trainables_.after_layer = start_down_to; });
  start_down_to(-1);
  communicator_->wait();
}

}  // namespace temper
