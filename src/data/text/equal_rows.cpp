#include "data/text/equal_rows.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

namespace temper {
namespace {

// In little data, a prompt with up to this many answers is still a question.
constexpr size_t kFewAnswers = 5;

// Hashes of a row's tokens and targets.
struct RowHashes {
  uint64_t whole = 0;
  std::vector<uint64_t> prompts;  // of what comes before each answer
};

uint64_t extend_hash(uint64_t hash, uint64_t value) {
  hash = (hash + value + 1) * 0x9E3779B97F4A7C15;  // 2^64 / the golden ratio
  return hash ^ (hash >> 32U);
}

RowHashes hashes_of(const Rows& row) {
  RowHashes hashes;
  for (const Example* example : row) {
    uint64_t tokens = 0;
    const int64_t length = length_of(*example);
    for (int64_t i = 0; i < length; ++i) {
      if (i > 1 && example->trained[i] && !example->trained[i - 1]) hashes.prompts.push_back(tokens);
      tokens = extend_hash(tokens, example->ids[i]);
    }
    hashes.whole = extend_hash(hashes.whole, tokens);
  }
  return hashes;
}

// Union-find. A set is known by its lowest member.
class DisjointSets {
 public:
  explicit DisjointSets(size_t count) : parents_(count) { std::iota(parents_.begin(), parents_.end(), 0); }

  size_t find(size_t member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }

  void join(size_t a, size_t b) {
    const auto [low, high] = std::minmax({find(a), find(b)});
    parents_[high] = low;
  }

 private:
  std::vector<size_t> parents_;
};

}  // namespace

std::vector<Rows> single_rows(const Rows& examples) {
  std::vector<Rows> rows;
  for (const Example* example : examples) {
    if (rows.empty() || !example->continues_chat) rows.emplace_back();
    rows.back().push_back(example);
  }
  return rows;
}

std::vector<Rows> related_rows(const Rows& examples) {
  std::vector<Rows> rows = single_rows(examples);
  DisjointSets sets(rows.size());
  std::unordered_map<uint64_t, size_t> first_with;
  std::vector<std::pair<size_t, std::vector<uint64_t>>> distinct;  // a row, and its prompts
  std::unordered_map<uint64_t, std::vector<size_t>> answering;     // by a prompt that is some row's last
  for (size_t row = 0; row < rows.size(); ++row) {
    RowHashes hashes = hashes_of(rows[row]);
    const auto [first, is_new] = first_with.emplace(hashes.whole, row);
    sets.join(first->second, row);
    if (!is_new || hashes.prompts.empty()) continue;
    answering.try_emplace(hashes.prompts.back());
    distinct.emplace_back(row, std::move(hashes.prompts));
  }
  for (const auto& [row, prompts] : distinct) {
    for (const uint64_t prompt : prompts) {
      if (const auto found = answering.find(prompt); found != answering.end()) found->second.push_back(row);
    }
  }
  const size_t most_answers = std::min(std::max(kFewAnswers, first_with.size() / 10), first_with.size() / 2);
  for (const auto& [prompt, answers] : answering) {
    if (answers.size() > most_answers) continue;
    for (const size_t row : answers) sets.join(answers.front(), row);
  }

  for (size_t row = 0; row < rows.size(); ++row) {
    if (const size_t first = sets.find(row); first != row) {
      rows[first].insert(rows[first].end(), rows[row].begin(), rows[row].end());
      rows[row].clear();
    }
  }
  std::erase(rows, Rows());
  return rows;
}

int64_t count_rows(const Rows& examples) {
  return std::ranges::count_if(examples, [](const Example* example) { return !example->continues_chat; });
}

int64_t count_distinct_rows(const Rows& examples) {
  std::unordered_set<uint64_t> seen;
  for (const Rows& row : single_rows(examples)) seen.insert(hashes_of(row).whole);
  return std::ssize(seen);
}

Overlap overlap_of(const Rows& held_out, const Rows& trained) {
  std::unordered_set<uint64_t> wholes, prompts;
  for (const Rows& row : single_rows(trained)) {
    const RowHashes hashes = hashes_of(row);
    wholes.insert(hashes.whole);
    prompts.insert(hashes.prompts.begin(), hashes.prompts.end());
  }
  Overlap overlap;
  for (const Rows& row : single_rows(held_out)) {
    const RowHashes hashes = hashes_of(row);
    if (wholes.contains(hashes.whole)) {
      ++overlap.equal;
    } else if (!hashes.prompts.empty() && prompts.contains(hashes.prompts.back())) {
      ++overlap.same_prompt;
    }
  }
  return overlap;
}

}  // namespace temper
