#pragma once

#include "backend/check/family.h"

namespace temper::cases {

// Routes as a router might choose them: the first experts are the most popular, and the second has none.
struct CaseRoutes {
  CaseRoutes(CaseTensors& t, int64_t token_count, int64_t experts, int64_t used) : used(used) {
    for (int64_t token = 0; token < token_count; ++token) {
      const auto first = std::ssize(choices);
      while (std::ssize(choices) < first + used) {
        const auto expert = static_cast<int32_t>(t.random().below(1 + t.random().below(experts)));
        if ((expert != 1 || used == experts) &&
            std::count(choices.begin() + first, choices.end(), expert) == 0)
          choices.push_back(expert);
      }
    }
    rows.resize(choices.size());
    for (int32_t expert = 0; expert <= experts; ++expert) {
      starts.push_back(static_cast<int32_t>(tokens.size()));
      for (size_t route = 0; route < choices.size(); ++route) {
        if (choices[route] != expert) continue;
        rows[route] = static_cast<int32_t>(tokens.size());
        tokens.push_back(static_cast<int32_t>(route / used));
      }
    }
  }

  Tensor by_token(CaseTensors& t, const std::vector<int32_t>& values) const {
    return t.integer_rows(values, used);
  }

  int64_t used;
  std::vector<int32_t> choices, starts, tokens, rows;
};

}  // namespace temper::cases
