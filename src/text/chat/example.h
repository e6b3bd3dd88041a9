#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace temper {

// One sequence to train on.
struct Example {
  std::vector<int32_t> ids;
  // trained[i]: token i is a target, predicted from those before it. Token 0 never is.
  std::vector<bool> trained;
  int64_t line = 0;                   // in the dataset's file, from 1
  bool continues_chat = false;        // from the same conversation as the example before it
  bool empty_prompt = false;          // a trained answer follows a user's message that is blank
  bool spells_special_token = false;  // users' text has a special token's spelling, which stayed text
  bool has_reasoning = false;         // an answer of its conversation that is trained has some
  std::optional<bool> thinking;       // whether its prompts ask for thinking, if anything chose
};

}  // namespace temper
