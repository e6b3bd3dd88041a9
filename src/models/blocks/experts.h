#pragma once

#include <optional>

#include "models/blocks/gated_mlp.h"

namespace temper {

struct ExpertsOptions {
  Module norm;
  Module router;
  Module scales;  // optional, as in ops::Route
  Module gate_up, down;
  int64_t used = 0;  // by each token
  bool renormalize = true;
  ops::Activation activation = ops::Activation::kSilu;
  float epsilon = 0;
};

// A mixture of experts in the place of a layer's MLP.
std::shared_ptr<const Block> experts_block(const ExpertsOptions& options);

// The same, plus an MLP that every token takes, times the sigmoid of `gate`. Only its projections count.
std::shared_ptr<const Block> shared_expert_block(const ExpertsOptions& options, const GatedMlpOptions& shared,
                                                 const Module& gate);

// Gemma 4's, in which a mixture runs beside the MLP. Each has a norm after it, and so has their sum, which is
// the MLP's `output_norm`.
struct ParallelNorms {
  Module of_mlp, of_experts;
  Module before_router;
};
std::shared_ptr<const Block> parallel_experts_block(const ExpertsOptions& options, const GatedMlpOptions& mlp,
                                                    const ParallelNorms& norms);

}  // namespace temper
