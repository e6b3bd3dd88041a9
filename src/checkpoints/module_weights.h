#pragma once

#include "checkpoints/weights.h"

// A model's modules in Weights, where experts have many forms.
namespace temper {

// The module itself or, if experts' gates lie apart from what they multiply, its halves.
std::vector<Module> stored_parts(const Weights& weights, const Module& module);

// A module's weight or bias as one tensor, however it is stored.
HostTensor take_weight(Weights& weights, const Module& module);
HostTensor take_bias(Weights& weights, const Module& module);

// An Error unless what is left in `weights` is just these modules' tensors, in their shapes.
void check_modules(Weights& weights, const std::vector<Module>& modules);

HostTensor reshaped(HostTensor tensor, std::vector<int64_t> shape);

// A stack of float matrices, each transposed.
HostTensor transposed_matrices(const HostTensor& stack);

// Gives the tensors of a checkpoint in Hugging Face's or MLX's layout under the modules' names and in their
// shapes and order.
std::unique_ptr<Weights> checkpoint_weights(TensorMap tensors, const std::vector<Module>& modules,
                                            const Path& source);

// Whether those weights give any experts as copies.
bool has_copied_experts(const TensorMap& tensors, const std::vector<Module>& modules);

// The names of the weights that ExpertStorage::kOneByOne has for a module, in the order of its rows.
std::vector<std::string> expert_weight_names(const Module& module);

// For a module of halves(): each expert's rows of the gate, and then of what that multiplies.
HostTensor joined_halves(const Module& module, const HostTensor& gate, const HostTensor& up);

}  // namespace temper
