#pragma once

#include "nn/tape.h"

namespace temper {

// scale * table[ids] as an activation, for a table that stays on the host.
Tensor look_up_on_host(nn::Tape& tape, const HostTensor& table, const std::vector<int32_t>& ids,
                       float scale = 1);

}  // namespace temper
