#include "models/block.h"

#include <algorithm>

namespace temper {

nn::Var Residual::sum(nn::Tape& tape) const {
  const nn::Var total = branch_norm.weight ? nn::rms_norm_plus(tape, branch, branch_norm, trunk)
                        : trunk.value      ? nn::add_in_place(tape, branch, trunk)
                                           : branch;
  return scale == 1 ? total : nn::scale_in_place(tape, total, scale);
}

LinearId Block::add_linear(std::vector<Module> projections) {
  linears_.push_back(std::move(projections));
  return LinearId{linears_.size() - 1};
}

NormId Block::add_norm(Module norm) {
  norms_.push_back(std::move(norm));
  return NormId{norms_.size() - 1};
}

Layer blocks_of(const std::vector<Layer>& layers) {
  Layer all;
  for (const Layer& layer : layers) all.insert(all.end(), layer.begin(), layer.end());
  return all;
}

std::vector<Module> projections_of(const Layer& layer) {
  std::vector<Module> all;
  for (const auto& block : layer) {
    for (const auto& group : block->linears()) all.insert(all.end(), group.begin(), group.end());
  }
  return all;
}

std::vector<Module> modules_of(const Layer& layer) {
  std::vector<Module> all;
  for (const auto& block : layer)
    std::ranges::copy_if(block->norms(), std::back_inserter(all),
                         [](const Module& norm) { return !norm.name.empty(); });
  std::ranges::copy(projections_of(layer), std::back_inserter(all));
  return all;
}

}  // namespace temper
