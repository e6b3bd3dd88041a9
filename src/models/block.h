#pragma once

#include <memory>
#include <vector>

#include "checkpoints/module.h"
#include "nn/functional.h"

namespace temper {

// A residual stream, whose value is scale * (branch_norm(branch) + trunk). That is left to the norm that
// reads the stream next, which does it for free.
struct Residual {
  nn::Var branch;
  nn::Var trunk;                // empty if `branch` is the whole value
  float scale = 1;              // always 1 without a trunk
  ops::BranchNorm branch_norm;  // only with a trunk

  nn::Var sum(nn::Tape& tape) const;
  nn::Normed rms_norm(nn::Tape& tape, const Tensor& weight, float epsilon, bool for_product = false) const {
    return nn::add_rms_norm(tape, branch, trunk, weight, epsilon, {scale, for_product, branch_norm});
  }
};

// All that flows from one block to the next: the residual streams, and whatever else later layers read.
using Streams = std::vector<Residual>;

// What the blocks of one forward pass share, such as positions. Each kind of model derives its own.
struct Pass {
  virtual ~Pass() = default;

  template <class Kind>
  const Kind& as() const {
    return dynamic_cast<const Kind&>(*this);
  }
};

// What a block keeps between the tokens of a sequence, in generation.
struct StateSpec {
  std::vector<int64_t> per_token;     // widths of matrices with a row for each token, such as keys and values
  std::vector<int64_t> per_sequence;  // widths of f32 matrices with a row for each sequence: recurrent state
};

// A block's handles on its own weights.
enum class LinearId : size_t {};
enum class NormId : size_t {};

// A Block's weights on a device. A module that the block lacks is empty.
struct BlockWeights {
  struct Norm {
    Tensor weight, bias;  // f32 [1, width]
    float scalar = 1;     // on the host, the value of a weight that has only one
  };

  std::vector<nn::Linear> linears;
  std::vector<Norm> norms;

  const nn::Linear& operator[](LinearId id) const { return linears[static_cast<size_t>(id)]; }
  const Norm& operator[](NormId id) const { return norms[static_cast<size_t>(id)]; }
};

// One step of a layer, such as attention or an MLP. It holds no weights and knows no device: its constructor
// declares its modules, and a LayerStack loads them.
class Block {
 public:
  virtual ~Block() = default;

  // Advances the streams. The tape derives the backward pass.
  virtual void forward(nn::Tape& tape, const BlockWeights& weights, const Pass& pass, Streams& streams,
                       nn::Result result) const = 0;
  virtual StateSpec state() const { return {}; }

  // The only list of the block's weights: loading, adapters and exports all follow it.
  const std::vector<std::vector<Module>>& linears() const { return linears_; }
  const std::vector<Module>& norms() const { return norms_; }

 protected:
  // Projections of one input, which become one linear layer; or one module of experts.
  LinearId add_linear(std::vector<Module> projections);
  NormId add_norm(Module norm);

 private:
  std::vector<std::vector<Module>> linears_;
  std::vector<Module> norms_;
};

constexpr int64_t kMaxLayers = 1024;  // of any model

// Blocks that are streamed and recomputed together.
using Layer = std::vector<std::shared_ptr<const Block>>;

// The blocks of all these layers, in order.
Layer blocks_of(const std::vector<Layer>& layers);

std::vector<Module> projections_of(const Layer& layer);
// The layer's norms, then its projections.
std::vector<Module> modules_of(const Layer& layer);

}  // namespace temper
