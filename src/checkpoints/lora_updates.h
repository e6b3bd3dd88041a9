#pragma once

#include <map>
#include <memory>
#include <string>

#include "checkpoints/adapter.h"
#include "checkpoints/merged_tensor.h"
#include "checkpoints/weights.h"

// Sums of LoRAs that may differ in rank and scale, as users of image models combine them.
namespace temper {

struct LoraUpdate {
  LoraPair pair;
  float scale = 1;
};

// By module. A module's updates add up, and may have any ranks.
using LoraUpdates = std::multimap<std::string, LoraUpdate>;

void add_updates(LoraUpdates& all, const LoraUpdates& more, double strength);

// The same sum as an adapter with one rank, and an alpha equal to it.
Adapter adapter_of(const LoraUpdates& updates);

// A module's weight plus its updates, of which there must be some, and of its shape.
HostTensor with_updates(const HostTensor& weight, const LoraUpdates& updates, const std::string& module,
                        DType type);

// The base's weights plus the updates, in the base's types.
std::unique_ptr<Weights> merged_weights(std::unique_ptr<Weights> base, const LoraUpdates& updates);

// As Kohya spells a module's path.
std::string underscored(std::string path);

}  // namespace temper
