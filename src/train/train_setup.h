#pragma once

#include "base/json_fwd.h"
#include "models/model_source.h"
#include "train/schedule.h"
#include "train/train_data.h"

namespace temper {

// What a training command comes to on any device: the model, the rows, and each option's value. The members
// are in the order of their cost, so that most mistakes show early. No weights are loaded.
struct TrainSetup {
  explicit TrainSetup(const TrainOptions& given);

  Plan make_plan(Backend& backend) const;
  void announce() const;
  // run.json, without its plan and result.
  Json record() const;

  const TrainOptions& options;
  ModelSource source;
  Blueprint blueprint;  // with the adapter to start from
  TextCodec codec;
  int64_t max_length;
  TrainData data;
  RowCounts counts;  // of the rows to train on
  int64_t batch_size;
  RowOrder order;
  Schedule schedule;
  int64_t most_tokens;  // in a step, or in a held-out row
  int64_t eval_every;   // 0 for only at the end
  std::optional<DType> quantize;
};

}  // namespace temper
