#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ranks/ranks.h"

namespace temper {

// Means under names of an objective's choosing, such as "reward" or "accuracy".
class Metrics {
 public:
  using Means = std::vector<std::pair<std::string, double>>;

  // Ranks must declare the same names in the same order, since one may have no items.
  void declare(const std::string& name);
  void add(std::string_view name, double sum, double count = 1);
  void sum_over(Ranks& ranks);
  Means means() const;  // of those that have been added to

  int64_t computed_tokens = 0;  // a sum: those that went through the model, where the objective counts them

 private:
  struct Entry {
    std::string name;
    double sum = 0;
    double count = 0;
  };

  std::vector<Entry> entries_;
};

// What some batches come to.
struct Loss {
  double sum = 0;
  int64_t targets = 0;
  Metrics metrics;

  double mean() const { return sum / static_cast<double>(targets); }
};

// "0.6931  accuracy 0.5000"
std::string describe(const Loss& loss);

}  // namespace temper
