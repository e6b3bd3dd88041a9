#pragma once

#include <map>
#include <span>

#include "models/image/patches.h"
#include "models/layer_weights.h"

// What the blocks of image transformers are made of.
namespace temper {

// One noisy image. In a dry run, only the shapes are read.
struct DenoiserInput {
  std::span<const float> patches;
  Size grid;
  EncodedPrompt prompt;
  double level = 0;     // of the noise, from 0 to 1
  double guidance = 0;  // for a model that is told it

  TokenLayout layout() const { return {grid, prompt.tokens.shape[0]}; }
};

// One image's tokens: the image's own and then the text's, since attention knows them only by their rotation.
class ImagePass : public Pass {
 public:
  // Tokens that all attend to each other.
  struct Span {
    int64_t first = 0;
    Tensor key_end;
    Tensor segments;
    int64_t longest = 0;
  };

  // With `most_tokens`, a bound on any pass's tokens, attention may use a vendor's library.
  ImagePass(Backend& backend, const DenoiserConfig& config, const TokenLayout& layout, int64_t most_tokens);

  // Rotates the queries and keys of the span's tokens, and attends.
  nn::Var attend(nn::Tape& tape, const nn::Var& qkv, const Span& span) const;
  // A stream of the image's rows and then the text's, each filled up with its padding row.
  nn::Var join(nn::Tape& tape, const std::array<nn::Var, 2>& parts,
               const std::array<Tensor, 2>& pads = {}) const;

  const DenoiserConfig& config;
  int64_t patches;
  int64_t image_tokens;  // with their padding
  Span all, image, text;
  nn::Var condition;              // what each layer's modulation is made from
  std::vector<Tensor> constants;  // from DenoiserEnds::load_constants

 private:
  Tensor table_, positions_, zeros_;
};

// What one name in a LoRA file stands for: modules whose B matrices lie one under the other.
struct LoraTarget {
  std::vector<Module> modules;
  bool swaps_halves = false;  // of B's rows
  bool is_alias = true;       // not diffusers' name
};

using LoraTargets = std::map<std::string, LoraTarget>;  // by underscored() names

class DenoiserBlock : public Block {
 public:
  void forward(nn::Tape& tape, const BlockWeights& weights, const Pass& pass, Streams& streams,
               nn::Result result) const final;
  // The names that other programs' LoRA files have for this block's projections.
  const LoraTargets& aliases() const { return aliases_; }

 protected:
  // A joined projection for queries, keys and values, with a norm on each head's queries and keys.
  struct Qkv {
    LinearId linear{};
    NormId q_norm{}, k_norm{};
    float epsilon = 0;

    nn::Var operator()(nn::Tape& tape, const BlockWeights& weights, const nn::Var& x) const;
  };

  virtual nn::Var apply(nn::Tape& tape, const BlockWeights& weights, const ImagePass& pass,
                        nn::Var x) const = 0;

  LinearId add_aliased(std::vector<Module> projections, std::initializer_list<std::string> aliases);
  void add_alias(const std::string& name, LoraTarget target) {
    aliases_[underscored(name)] = std::move(target);
  }

 private:
  LoraTargets aliases_;
};

// The steps before the layers and, as apply(), after them.
class DenoiserEnds : public DenoiserBlock {
 public:
  // Tensors that belong to no module.
  virtual std::vector<Tensor> load_constants(const WeightLoader& /*load*/) const { return {}; }
  // Sets the pass's condition, and returns the first stream.
  virtual nn::Var embed(nn::Tape& tape, const BlockWeights& weights, const DenoiserInput& input,
                        ImagePass& pass) const = 0;

 protected:
  // Two projections with SiLU between them.
  using Embedder = std::array<LinearId, 2>;

  static nn::Var upload(nn::Tape& tape, const HostTensor& matrix);
  static nn::Var through(nn::Tape& tape, const BlockWeights& weights, const Embedder& embedder,
                         const HostTensor& row);
  static HostTensor sinusoids(double time);  // [1, kSinusoids]
};

// A LayerNorm without weights.
inline ops::Modulate plain_layer_norm() { return {.norm = ops::Norm::kLayer, .epsilon = 1e-6F}; }

}  // namespace temper
