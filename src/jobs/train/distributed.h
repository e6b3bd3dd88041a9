#pragma once

#include "backend/communicator.h"
#include "base/json_fwd.h"
#include "options/train_options.h"

// What the ranks of a run settle before its first step. Every rank calls these functions. With one rank
// they check and change nothing.
namespace temper {

// Makes a chat template that writes the date write rank 0's.
void share_template_time(Ranks& ranks);

// An Error unless this rank's run record has the data, model and options of rank 0's.
void refuse_disagreement(Ranks& ranks, const Json& record);
// An Error unless this rank's trained values are rank 0's, and lie in the same places.
void refuse_other_values(Ranks& ranks, const Trainables& trainables);

struct OwnDevice {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Communicator> communicator;  // null unless the ranks sum their gradients on their GPUs
};

// Opens this rank's device, and joins it to the others'. Where ranks share cores or a device's memory,
// `options` are cut to this rank's part.
OwnDevice open_own_device(TrainOptions& options, const DeviceOpener& open);

// An Error unless the host has the memory that the plans of its ranks take together.
void check_host_memory(Ranks& ranks, const Plan& plan);

}  // namespace temper
