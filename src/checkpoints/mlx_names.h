#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoints/module.h"

namespace temper {

// mlx-lm's class for a model that also sees holds the decoder under this path.
constexpr std::string_view kMlxWrapperPath = "language_model.";

// One of mlx-lm's modules. It has two for the experts' gate_up_proj, and one for any other.
struct MlxModule {
  std::string path;
  Module module;              // ours, or a half of it
  std::vector<int64_t> rows;  // of a half: its rows in ours
};

// What mlx-lm calls a model's modules.
struct MlxNames {
  std::string_view experts;  // the path of the experts' projections within their block
  bool is_wrapped = false;

  std::vector<MlxModule> parts_of(const Module& module) const {
    std::vector<MlxModule> parts;
    for (const Module& part : module.is_gate_up() ? module.halves() : std::vector{module}) {
      std::string path = part.stored_name.empty() ? part.name : part.stored_name;
      if (const std::string list = part.parent(); part.experts > 0)
        path = list.substr(0, list.rfind('.') + 1).append(experts) + part.name.substr(list.size());
      parts.push_back(
          {std::string(is_wrapped ? kMlxWrapperPath : "") + path, part,
           module.is_gate_up() ? module.rows_of_half(std::ssize(parts)) : std::vector<int64_t>()});
    }
    return parts;
  }
};

}  // namespace temper
