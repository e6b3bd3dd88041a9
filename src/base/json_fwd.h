#pragma once

#include <nlohmann/json_fwd.hpp>

namespace temper {

// Keeps keys in the order written, which chat templates can see. Finding a key takes linear time.
using Json = nlohmann::ordered_json;
// For objects with many keys, such as a vocabulary.
using SortedJson = nlohmann::json;

}  // namespace temper
