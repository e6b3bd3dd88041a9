#include "infer/text/cached_passes.h"

#include <algorithm>
#include <array>
#include <set>

namespace temper {
namespace {

// A GPU's products change their kernels above this many rows.
constexpr int64_t kFewMatmulRows = 64;

// Each batch size has its own kernels and its own CUDA graph, so sizes are few: 1, 2, 4, 8, 16, 24, 32, 48,
// 64, 96...
std::vector<int64_t> batch_sizes(const EngineLimits& limits, int64_t projected_rows) {
  std::set<int64_t> sizes{limits.streams, std::min(limits.chunk, projected_rows)};
  if (projected_rows < limits.streams) sizes.insert(projected_rows);
  for (int64_t size = 1; size < limits.streams; size *= 2) {
    sizes.insert(size);
    if (size >= 16) sizes.insert(std::min(size + size / 2, limits.streams));
  }
  return {sizes.begin(), sizes.end()};
}

// All but the first sequence have one token.
TokenBatch stand_in_batch(int64_t tokens, int64_t sequences, int64_t outputs, int64_t context) {
  TokenBatch batch;
  for (int64_t left = sequences; batch.size() < tokens; --left) {
    const int64_t count = std::min(context, tokens - batch.size() - std::max<int64_t>(left - 1, 0));
    batch.add_cached(std::vector<int32_t>(count), 0, context - count, context);
  }
  batch.outputs.resize(outputs);
  return batch;
}

WindowLayout windows_for(const std::vector<Layer>& layers, const EngineLimits& limits) {
  return WindowLayout::choose(layers, limits.context, limits.cache_tokens, limits.slots(), limits.chunk);
}

}  // namespace

CachedPasses::CachedPasses(Decoder& model, const EngineLimits& limits)
    : model_(model),
      backend_(model.backend()),
      limits_(limits),
      sizes_(batch_sizes(limits, backend_.max_projected_rows())),
      cache_(model.make_cache(limits.cache_tokens + 1, limits.slots() + 1,
                              windows_for(layers_of(model.config()), limits))),
      logits_(backend_.allocate(DType::kF32, limits.streams, model.config().vocabulary)) {
  model.allow_positions(limits.context);
}

int64_t CachedPasses::bytes(const Backend& backend, const DecoderConfig& config, const EngineLimits& limits) {
  const std::vector<Layer> layers = layers_of(config);
  return SequenceCache::bytes(backend, layers, limits.cache_tokens + 1, limits.slots() + 1,
                              windows_for(layers, limits)) +
         limits.streams * config.vocabulary * size_of(DType::kF32);
}

int64_t CachedPasses::padded(int64_t rows) const {
  return *std::lower_bound(sizes_.begin(), sizes_.end(), rows);
}

// The added tokens go to the spare rows, which no real one sees. Where there are prompts, the outputs stay
// fewer than the tokens: each has two tokens at least, and padding less than doubles them.
void CachedPasses::pad(TokenBatch& batch, bool few) const {
  if (!batch.outputs.empty()) batch.outputs.resize(padded(std::ssize(batch.outputs)), batch.outputs.back());
  const int64_t tokens = few ? padded(batch.size()) : 0;
  while (batch.size() < tokens) batch.add_cached(std::array{0}, limits_.cache_tokens, 0, 1, limits_.slots());
}

Tensor CachedPasses::run(TokenBatch batch, std::optional<size_t> adapter) {
  const int64_t outputs = std::ssize(batch.outputs);
  const bool one_each = std::ssize(batch.starts) == batch.size();
  const bool few = one_each || batch.size() <= backend_.max_projected_rows();
  const int64_t capacity = few ? padded(batch.size()) : std::max(limits_.chunk, limits_.streams);
  // Padding saves a GPU from compiling more kernels, but would only cost the CPU time.
  if (!backend_.info().is_cpu) pad(batch, few);
  if (const WindowLayout& windows = cache_.windows())
    batch.window_rows.resize(batch.size(), static_cast<int32_t>(windows.padding_row()));

  if (limits_.adapters > 0) model_.use_adapter(adapter);
  const DeviceBatch uploaded = model_.upload(batch, capacity);
  const auto pass = [&] {
    model_.next_logits(uploaded, capacity, cache_, logits_for(std::ssize(batch.outputs)));
  };
  if (limits_.replay && one_each && !backend_.in_dry_run()) {
    backend_.replay(fmt::format("{} answers, {} outputs, adapter {}", batch.size(), batch.outputs.size(),
                                adapter ? *adapter + 1 : 0),
                    pass);
  } else {
    pass();
  }
  return logits_for(outputs);
}

void CachedPasses::dry_run_passes(std::optional<size_t> adapter) {
  for (const int64_t size : sizes_) {
    if (size <= limits_.streams) run(stand_in_batch(size, size, size, limits_.context), adapter);
  }
  const int64_t projected = std::min(limits_.chunk, backend_.max_projected_rows());
  std::set<int64_t> prompts{projected, projected + 1, limits_.chunk};
  if (projected < kFewMatmulRows) prompts.insert(kFewMatmulRows);
  for (const int64_t tokens : prompts) {
    if (tokens < 2 || tokens > limits_.chunk) continue;
    for (const int64_t sequences : std::set{int64_t{1}, std::min(tokens / 2, limits_.streams)})
      run(stand_in_batch(tokens, sequences, sequences, limits_.context), adapter);
  }
}

Tensor CachedPasses::dry_run() {
  dry_run_passes(std::nullopt);
  for (size_t adapter = 0; adapter < limits_.adapters; ++adapter) dry_run_passes(adapter);
  for (const auto among : {SequenceCache::Rows::kAll, SequenceCache::Rows::kWindow})
    cache_.copy_tokens(among, 0, 1, 2, limits_.chunk);
  cache_.copy_sequence(0, 1);
  cache_.clear();
  return logits_;
}

}  // namespace temper
