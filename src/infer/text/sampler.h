#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "backend/backend.h"
#include "infer/text/engine.h"

namespace temper {

// Chooses tokens on the device. Each running request has one of the `streams`.
class Sampler {
 public:
  struct Draw {
    size_t stream = 0;
    float uniform = 0;
  };

  Sampler(Backend& backend, int64_t vocabulary, const EngineLimits& limits);

  // `tokens` are the prompt's, and then the answer's so far. The options must last until the next start.
  void start(size_t stream, const SamplingOptions& options, std::span<const int32_t> tokens, int64_t prompt);
  // Counts another token of the answer, for the penalties.
  void note(size_t stream, int32_t token);

  // A choice takes two calls, so that nothing is written between a pass and its sampling.
  void set_draws(std::span<const Draw> draws);
  // Picks a token from each draw's row of logits, which it may change. A row that is not finite gives -1.
  std::vector<int32_t> choose(const Tensor& logits);

  void dry_run(const Tensor& logits);

 private:
  // The operands of ops::LogitPenalty have an entry for each token that is penalised or biased. A new token
  // changes one entry, and only what differs is written.
  struct Stream {
    struct Entry {
      int64_t column = 0;
      int64_t answered = 0;  // occurrences in the answer
      float divisor = 1;
      float shift = 0;
    };

    const SamplingOptions* options = nullptr;
    std::unordered_map<int32_t, Entry> entries;

    Entry& entry(int32_t token);
    void count(int32_t token, bool in_answer);
  };

  ops::LogitPenalty penalties(size_t stream, int64_t first, int64_t count) const;

  Backend& backend_;
  int64_t vocabulary_;
  std::vector<Stream> streams_;
  Tensor ids_, divisors_, shifts_;  // [streams, entries]
  Tensor settings_, tokens_;
  std::vector<float> written_settings_;
  std::vector<Draw> draws_;
};

}  // namespace temper
