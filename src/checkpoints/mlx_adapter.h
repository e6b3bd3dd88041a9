#pragma once

#include "base/json_fields.h"
#include "checkpoints/adapter.h"
#include "checkpoints/mlx_names.h"

// mlx-lm's adapters. Their adapter_config.json has one rank and one scale, and says where the LoRAs are: in
// the last `num_layers` layers, at the paths `keys` or else everywhere. Each has these tensors:
//
//            a projection's   the experts'
//   lora_a   [in, rank]       [experts, rank, in]
//   lora_b   [rank, out]      [experts, out, rank]
namespace temper {

constexpr const char* kMlxAdapterWeightsFile = "adapters.safetensors";

// Whether an adapter_config.json is mlx-lm's, and not PEFT's.
bool is_mlx_adapter(const JsonFields& config);

// The model that an adapter is for.
struct MlxBase {
  std::vector<Module> modules;
  int64_t layers = 0;
  MlxNames names;
};

// As PEFT would have the same update. Paths are taken with or without kMlxWrapperPath. DoRA, full
// fine-tuning, and a tensor that fits nowhere are Errors.
Adapter read_mlx_adapter(const Path& folder, const MlxBase& base);

// Of an adapter without whole modules, whose tensors fit the model. `type` is a floating-point one.
void write_mlx_adapter(const Path& folder, const Adapter& adapter, const MlxBase& base, DType type);

}  // namespace temper
