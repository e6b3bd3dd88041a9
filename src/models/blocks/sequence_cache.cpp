#include "models/blocks/sequence_cache.h"

#include <algorithm>
#include <cstdlib>

#include "base/integers.h"

namespace temper {
namespace {

// The slack is the number of tokens between two moves of a sequence's keys.
constexpr int64_t kMostSlack = 256;
// Of several matrices. It is well within any device's largest buffer.
constexpr int64_t kMostStackBytes = 512 * kMiB;

int64_t window_of(const Block& block) { return dynamic_cast<const TokenBlock&>(block).needs().window; }

bool keeps_only_window(const Block& block, const WindowLayout& windows) {
  return windows && window_of(block) > 0;
}

}  // namespace

WindowLayout WindowLayout::choose(const std::vector<Layer>& layers, int64_t context, int64_t tokens,
                                  int64_t sequences, int64_t chunk) {
  WindowLayout layout{0, sequences, chunk};
  for (const auto& block : blocks_of(layers)) layout.window = std::max(layout.window, window_of(*block));
  // Whole rows need no moving, and serve every prefix.
  return layout.window < context && layout.rows() <= tokens - tokens / 4 ? layout : WindowLayout();
}

int64_t WindowLayout::own_rows() const { return kept() + std::min(kept(), kMostSlack); }

SequenceCache::SequenceCache(Backend& backend, const std::vector<Layer>& layers, int64_t tokens,
                             int64_t sequences, const WindowLayout& windows)
    : backend_(backend), windows_(windows) {
  std::multimap<int64_t, Tensor*> per_token, in_window, per_sequence;
  const auto add = [](auto& by_width, const std::vector<int64_t>& widths, std::vector<Tensor>& matrices) {
    matrices.resize(widths.size());
    for (size_t i = 0; i < widths.size(); ++i) by_width.emplace(widths[i], &matrices[i]);
  };
  for (const auto& block : blocks_of(layers)) {
    const StateSpec spec = block->state();
    BlockState& state = states_[block.get()];
    add(keeps_only_window(*block, windows) ? in_window : per_token, spec.per_token, state.per_token);
    add(per_sequence, spec.per_sequence, state.per_sequence);
  }
  per_token_ = allocate(backend.activation_type(), tokens, per_token);
  in_window_ = allocate(backend.activation_type(), windows.rows(), in_window);
  per_sequence_ = allocate(DType::kF32, sequences, per_sequence);
}

SequenceCache::Stacks SequenceCache::allocate(DType type, int64_t rows,
                                              const std::multimap<int64_t, Tensor*>& by_width) const {
  Stacks stacks;
  for (auto next = by_width.begin(); next != by_width.end();) {
    const int64_t width = next->first;
    const int64_t matrices = std::clamp<int64_t>(kMostStackBytes / (rows * width * size_of(type)), 1,
                                                 std::distance(next, by_width.upper_bound(width)));
    stacks.push_back({backend_.allocate(type, matrices * rows, width), matrices});
    for (int64_t i = 0; i < matrices; ++i, ++next)
      *next->second = stacks.back().all.slice_rows(i * rows, rows);
  }
  return stacks;
}

Tensor SequenceCache::Stack::rows(int64_t first, int64_t count) const {
  Tensor flat = all;
  flat.rows = matrices;
  flat.cols = flat.stride = all.rows / matrices * all.stride;
  return flat.slice_cols(first * all.stride, count * all.stride);
}

int64_t SequenceCache::bytes(const Backend& backend, const std::vector<Layer>& layers, int64_t tokens,
                             int64_t sequences, const WindowLayout& windows) {
  int64_t total = 0;
  for (const auto& block : blocks_of(layers)) {
    const StateSpec spec = block->state();
    const int64_t rows = keeps_only_window(*block, windows) ? windows.rows() : tokens;
    for (const int64_t width : spec.per_token) total += rows * width * size_of(backend.activation_type());
    for (const int64_t width : spec.per_sequence) total += sequences * width * size_of(DType::kF32);
  }
  return total;
}

bool SequenceCache::is_recurrent(const std::vector<Layer>& layers) {
  return std::ranges::any_of(blocks_of(layers),
                             [](const auto& block) { return !block->state().per_sequence.empty(); });
}

void SequenceCache::start_sequence(int64_t row) const {
  for (const Stack& stack : per_sequence_) backend_.run(ops::Clear{stack.rows(row, 1)});
}

void SequenceCache::copy_sequence(int64_t from, int64_t to) const {
  for (const Stack& stack : per_sequence_) backend_.run(ops::Copy{stack.rows(from, 1), stack.rows(to, 1)});
}

void SequenceCache::copy_tokens(Rows among, int64_t from, int64_t to, int64_t count, int64_t chunk) const {
  // So many rows at a time do not overlap their new place.
  const int64_t apart = std::min(std::abs(from - to), count);
  for (const Stack& stack : stacks(among)) {
    const int64_t step = std::max(apart, ceil_div(chunk, stack.matrices));
    const bool staged = apart < std::min(step, count);
    const Tensor staging =
        staged ? backend_.scratch(stack.all.type, stack.matrices, step * stack.all.stride) : Tensor();
    // The end that moves into free rows goes first.
    for (int64_t done = 0; done < count; done += step) {
      const int64_t rows = std::min(step, count - done);
      const int64_t offset = to < from ? done : count - done - rows;
      const Tensor target = stack.rows(to + offset, rows);
      const Tensor first_stop = staged ? staging.slice_cols(0, target.cols) : target;
      backend_.run(ops::Copy{stack.rows(from + offset, rows), first_stop});
      if (staged) backend_.run(ops::Copy{first_stop, target});
    }
  }
}

void SequenceCache::clear_tokens(Rows among, int64_t first, int64_t count) const {
  for (const Stack& stack : stacks(among)) backend_.run(ops::Clear{stack.rows(first, count)});
}

void SequenceCache::clear() const {
  for (const Stacks* kind : {&per_token_, &in_window_, &per_sequence_}) {
    for (const Stack& stack : *kind) backend_.run(ops::Clear{stack.all});
  }
}

}  // namespace temper
