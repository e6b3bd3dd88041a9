#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace temper {

// Sequences packed end to end, with no padding. Each token sees only itself and the earlier ones of its
// sequence. In a prefix tree, a sequence has only the tokens that follow what it shares with the one before.
struct TokenBatch {
  std::vector<int32_t> ids;
  std::vector<int32_t> positions;
  std::vector<int32_t> key_begin;  // as in ops::Attention
  std::vector<int32_t> key_end;
  std::vector<int32_t> starts;   // of the sequences
  std::vector<int32_t> outputs;  // the tokens whose predictions are wanted; for a loss, in rising order
  std::vector<int32_t> labels;   // for a loss: what should follow each of those
  // In a prefix tree: all tokens of each sequence in turn, as indices into `ids`. Key ranges count these.
  std::vector<int32_t> paths;
  // In a prefix tree, where rows may share targets: each row's targets in turn, as indices into `outputs`.
  std::vector<int32_t> targets;

  std::vector<int32_t> dropout_keys;  // for each token, if the adapter is trained with dropout
  // In generation: each token's rows of a SequenceCache, for what is kept per token and per sequence.
  std::vector<int32_t> token_rows, sequence_rows;
  std::vector<int32_t> window_rows;  // in place of token_rows for windowed layers, if there is a WindowLayout
  std::vector<int32_t> lengths;      // of the whole sequences, of which the batch may hold parts

  int64_t size() const { return std::ssize(ids); }

  bool is_tree() const { return !paths.empty(); }

  // Of each place in `paths`. Any after the last sequence are padding, and each is a sequence of its own.
  std::vector<int32_t> path_positions() const {
    std::vector<int32_t> places(paths.size());
    for (int32_t i = 0; i < key_end.back(); ++i) places[i] = positions[paths[i]];
    return places;
  }

  // `length` counts the whole sequence, if `tokens` lack its end.
  void add_sequence(std::span<const int32_t> tokens, int64_t length = 0) {
    add(tokens, size(), 0, std::max<int64_t>(length, std::ssize(tokens)));
  }

  // The same for a prefix tree, where the first `shared` of the tokens are those of the last sequence.
  void add_branch(std::span<const int32_t> tokens, int64_t shared, int64_t length = 0) {
    const int64_t first_key = std::ssize(paths);
    for (int64_t i = 0; i < shared; ++i) paths.push_back(paths[key_begin.back() + i]);
    for (int64_t i = shared; i < std::ssize(tokens); ++i)
      paths.push_back(static_cast<int32_t>(size() + i - shared));
    add(tokens.subspan(shared), first_key, shared, std::max<int64_t>(length, std::ssize(tokens)));
  }

  // Tokens that follow `cached` others of a sequence, whose rows in a SequenceCache start at `first_row`.
  // `length` counts all its tokens that are known so far. A batch has only such sequences, or none.
  void add_cached(std::span<const int32_t> tokens, int64_t first_row, int64_t cached, int64_t length,
                  int64_t sequence_row = 0) {
    add(tokens, first_row, cached, length);
    for (size_t i = token_rows.size(); i < key_end.size(); ++i) token_rows.push_back(key_end[i] - 1);
    sequence_rows.resize(ids.size(), static_cast<int32_t>(sequence_row));
  }

  // For the sequence that was added last. Its earlier tokens' keys lie just before `first_row`.
  void add_window_rows(int64_t first_row) {
    while (window_rows.size() < ids.size()) window_rows.push_back(static_cast<int32_t>(first_row++));
  }

 private:
  void add(std::span<const int32_t> tokens, int64_t first_key, int64_t position, int64_t length) {
    starts.push_back(static_cast<int32_t>(size()));
    lengths.push_back(static_cast<int32_t>(length));
    for (const int32_t id : tokens) {
      ids.push_back(id);
      positions.push_back(static_cast<int32_t>(position++));
      key_begin.push_back(static_cast<int32_t>(first_key));
      key_end.push_back(static_cast<int32_t>(first_key + position));
    }
  }
};

}  // namespace temper
