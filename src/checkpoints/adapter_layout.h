#pragma once

#include "checkpoints/adapter.h"

// A model holds some LoRA matrices otherwise than PEFT's files do:
//
//   - Each expert's rows of B lie together, [experts * out, rank]. PEFT has [out, rank * experts], in which
//     expert e has the columns j * experts + e. In both, it has the rows e * rank + j of A.
//   - Experts' matrices are under their parameter's name. PEFT has them under that of the experts' module,
//     with those of gate_up_proj one wrapper further in if down_proj is adapted too.
//   - Rows and columns are in the model's order: see Module::row_sources().
namespace temper {

// What adapter_key() takes for the keys of a module in PEFT's layout.
std::string path_in_peft(const Adapter& adapter, const Module& module);

// A tensor that is missing or misshapen is an Error. Without `values`, tensors that change have only shapes.
Adapter in_model_layout(Adapter adapter, const std::vector<Module>& modules, bool values = true);
Adapter in_peft_layout(Adapter adapter, const std::vector<Module>& modules);

// Transformers 4 had three modules for each expert. Their LoRAs become those of the two parameters, as PEFT
// converts them.
void stack_expert_loras(Adapter& adapter);

}  // namespace temper
