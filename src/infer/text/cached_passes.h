#pragma once

#include <optional>
#include <vector>

#include "infer/text/engine.h"
#include "models/language/decoder.h"

namespace temper {

// The engine's passes through the model, and their cache.
class CachedPasses {
 public:
  CachedPasses(Decoder& model, const EngineLimits& limits);

  // What the constructor would allocate for the cache and the logits.
  static int64_t bytes(const Backend& backend, const DecoderConfig& config, const EngineLimits& limits);

  // The batch has a token for each of at most `streams` sequences, or at most `chunk` tokens. Gives f32
  // [outputs, vocabulary], which lasts until the next pass, or nothing if there are no outputs.
  Tensor run(TokenBatch batch, std::optional<size_t> adapter);

  const SequenceCache& cache() const { return cache_; }

  // For Backend::prepare: every op that run() and the cache can need. Returns the largest view of logits.
  Tensor dry_run();

 private:
  Tensor logits_for(int64_t outputs) const { return outputs > 0 ? logits_.slice_rows(0, outputs) : Tensor(); }
  int64_t padded(int64_t rows) const;
  void pad(TokenBatch& batch, bool few) const;
  void dry_run_passes(std::optional<size_t> adapter);

  Decoder& model_;
  Backend& backend_;
  EngineLimits limits_;
  std::vector<int64_t> sizes_;  // to which batches of few rows are padded, rising
  SequenceCache cache_;         // with a last token and a last sequence for padding
  Tensor logits_;
};

}  // namespace temper
