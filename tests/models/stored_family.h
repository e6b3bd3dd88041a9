#pragma once

#include <algorithm>

#include "models/language/files/model_source.h"
#include "support/support.h"

// The tiny models in tests/fixtures/families.
namespace temper {

// With its adapter.
inline ModelSpec stored_family(std::string_view name) {
  const Path folder = fixture("families") / name;
  const ModelSource source = find_model(folder / "model", folder / "adapter", ModelFiles::kAll);
  return open_model(source, source.config());
}

// For random weights: experts are most of the model, and all rows can be quantised.
inline DecoderConfig sparse_config() {
  DecoderConfig config = stored_family("granitemoe").config;
  config.vocabulary = 422;
  config.width = 64;
  config.heads = 4;
  config.layers = 4;
  config.experts = {.count = 8, .used = 2, .width = 64};
  return config;
}

inline std::string family_test_name(const ::testing::TestParamInfo<const char*>& each) {
  std::string name = each.param;
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace temper
