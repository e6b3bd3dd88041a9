#include "models/block.h"

#include "nn/functions.h"

namespace temper {

nn::Var Residual::sum(nn::Tape& tape) const {
  return trunk.value ? nn::add_in_place(tape, branch, trunk) : branch;
}

LinearId BlockModules::add_linear(std::vector<Module> projections) {
  linears_.push_back(std::move(projections));
  return LinearId{linears_.size() - 1};
}

NormId BlockModules::add_norm(Module norm) {
  norms_.push_back(std::move(norm));
  return NormId{norms_.size() - 1};
}

std::vector<Module> modules_of(const Layer& layer) {
  std::vector<Module> all;
  for (const auto& block : layer) all.insert(all.end(), block->norms().begin(), block->norms().end());
  for (const auto& block : layer) {
    for (const auto& group : block->linears()) all.insert(all.end(), group.begin(), group.end());
  }
  std::erase_if(all, [](const Module& module) { return module.name.empty(); });
  return all;
}

}  // namespace temper
