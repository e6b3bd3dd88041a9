#pragma once

#include <map>
#include <vector>

#include "models/blocks/token_block.h"

namespace temper {

// A later request may leave a prompt this many tokens before its end, and still start from what was kept of
// it. Templates render the start of the last turn in another way once it has an answer.
constexpr int64_t kPromptTail = 8;

// The rows of layers with a sliding window, where these keep only their last keys. Each sequence has its own,
// with some slack to grow into. After them come staging rows for longer pieces of prompts, and one for
// padding.
struct WindowLayout {
  int64_t window = 0;  // the widest; 0 if windowed layers keep all tokens, as the others do
  int64_t sequences = 0;
  int64_t chunk = 0;  // the most tokens in a pass

  // With no window, unless that saves a good part of a cache of `tokens`.
  static WindowLayout choose(const std::vector<Layer>& layers, int64_t context, int64_t tokens,
                             int64_t sequences, int64_t chunk);

  explicit operator bool() const { return window > 0; }
  int64_t kept() const { return window - 1 + kPromptTail; }  // when older keys are dropped
  int64_t own_rows() const;
  int64_t first_row(int64_t sequence) const { return sequence * own_rows(); }
  int64_t first_staging_row() const { return first_row(sequences); }
  int64_t padding_row() const { return first_staging_row() + kept() + chunk; }
  int64_t rows() const { return padding_row() + 1; }
};

// What a model's blocks keep between passes in generation: the KV cache, and any recurrent state.
class SequenceCache {
 public:
  // Runs of rows are among those of all tokens, or among those of the WindowLayout.
  enum class Rows { kAll, kWindow };

  SequenceCache(Backend& backend, const std::vector<Layer>& layers, int64_t tokens, int64_t sequences,
                const WindowLayout& windows = {});

  // What the constructor would allocate.
  static int64_t bytes(const Backend& backend, const std::vector<Layer>& layers, int64_t tokens,
                       int64_t sequences, const WindowLayout& windows);
  static bool is_recurrent(const std::vector<Layer>& layers);

  const BlockStates& states() const { return states_; }
  const WindowLayout& windows() const { return windows_; }
  bool is_recurrent() const { return !per_sequence_.empty(); }

  // These two are for recurrent state. Call the first before a sequence's first token.
  void start_sequence(int64_t row) const;
  void copy_sequence(int64_t from, int64_t to) const;

  // The two runs of rows may overlap. They then may pass through the workspace, about `chunk` rows at a time.
  void copy_tokens(Rows among, int64_t from, int64_t to, int64_t count, int64_t chunk) const;
  void clear_tokens(Rows among, int64_t first, int64_t count) const;
  void clear() const;

 private:
  // Matrices of one shape, one under the other, so that one op moves the same rows of them all.
  struct Stack {
    Tensor all;
    int64_t matrices = 0;

    // Has a row for each matrix.
    Tensor rows(int64_t first, int64_t count) const;
  };
  using Stacks = std::vector<Stack>;

  Stacks allocate(DType type, int64_t rows, const std::multimap<int64_t, Tensor*>& by_width) const;
  const Stacks& stacks(Rows among) const { return among == Rows::kAll ? per_token_ : in_window_; }

  Backend& backend_;
  WindowLayout windows_;
  BlockStates states_;
  Stacks per_token_, in_window_, per_sequence_;  // of all blocks
};

}  // namespace temper
