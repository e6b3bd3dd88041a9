#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/launchers/launcher.h"
#include "base/integers.h"
#include "infer/text/cached_passes.h"
#include "support/support.h"

// The work that attention's launches declare, by which Metal spreads them over command buffers.
namespace temper {
namespace {

const gpu::Chip kM1{"apple", gpu::Family::kApple, 32, 32 * kKiB, 8, true};

// For each layer, of which the second has a window of 8. The sequence lies at the end of the cache.
std::vector<int64_t> work_of_a_pass(int64_t cache_tokens, int64_t cached, int64_t tokens) {
  const auto cpu = open_cpu(1);
  const DecoderConfig config{.vocabulary = 64,
                             .width = 32,
                             .mlp_width = 32,
                             .layers = 2,
                             .heads = 2,
                             .kv_heads = 1,
                             .head_size = 16,
                             .context = 64,
                             .norm_epsilon = 1e-5F,
                             .window = 8,
                             .windowed = {false, true}};
  Decoder model(*cpu, config, *random_weights(1));
  CachedPasses passes(model, {.context = 64, .cache_tokens = cache_tokens, .chunk = 32});
  cpu->prepare([&] { passes.dry_run(); });

  std::vector<int64_t> work;
  cpu->observe([&](const ops::Op& op, const std::function<void()>& /*run*/) {
    if (!std::holds_alternative<ops::Attention>(op) && !std::holds_alternative<ops::CachedAttention>(op))
      return;
    std::vector<int64_t> each;
    gpu::Queue queue{kM1,
                     [&](const gpu::Dispatch& dispatch, auto...) { each.push_back(dispatch.operations); }};
    gpu::launch(queue, op);
    work.push_back(each.front());
  });
  TokenBatch batch;
  batch.add_cached(std::vector<int32_t>(tokens), cache_tokens - 64, cached, 64);
  passes.run(batch, std::nullopt);
  return work;
}

TEST(AttentionWork, FollowsTheLongestKeyRangeAndNotTheCache) {
  for (const int64_t tokens : {1, 20}) {
    const std::vector<int64_t> work = work_of_a_pass(64, 32 - tokens, tokens);
    ASSERT_EQ(work.size(), 2U);
    EXPECT_EQ(work[0], 4 * work[1]);
    EXPECT_EQ(work_of_a_pass(65536, 32 - tokens, tokens), work);
    EXPECT_THAT(work_of_a_pass(65536, 64 - tokens, tokens), ElementsAre(2 * work[0], work[1]));
  }
}

// In products of every query with its keys. At head size 512, Apple's kernels find the scores again for each
// part of the head.
TEST(AttentionWork, CountsWhatTheBackwardKernelsRepeat) {
  const auto products = [](int64_t head_size) {
    std::vector<gpu::Dispatch> dispatches;
    gpu::Queue queue{kM1, [&](const gpu::Dispatch& dispatch, auto...) {
                       if (dispatch.grid.x > 0) dispatches.push_back(dispatch);
                     }};
    const Tensor heads = queue.scratch(DType::kBF16, 4096, 4 * head_size);
    const ops::Attention forward{
        .q = heads, .k = heads, .v = heads, .head_size = head_size, .most_keys = 512};
    gpu::launch(queue, forward);
    gpu::launch(queue, ops::AttentionBackward{forward});
    std::vector<int64_t> counts;
    for (const gpu::Dispatch& each : dispatches)
      counts.push_back(each.operations / (heads.rows * forward.most_keys * heads.cols));
    return counts;
  };
  EXPECT_THAT(products(256), ElementsAre(2, 3, 4));
  EXPECT_THAT(products(512), ElementsAre(3, 5, 10));
}

}  // namespace
}  // namespace temper
