// encode_prompts PIPELINE PROMPTS LENGTH OUT DEVICE: PROMPTS is a JSON file {"prompts": [...]}. OUT
// (safetensors) gets "N.tokens" and perhaps "N.pooled" for each, and standard output count_prompt_tokens and
// the peak of memory.

#include "backend/devices/devices.h"
#include "base/json.h"
#include "base/log.h"
#include "formats/safetensors.h"
#include "models/image/pipeline.h"

namespace temper {
namespace {

void write_encoded(char** arguments) {
  const Pipeline pipeline = find_pipeline(arguments[0], ModelFiles::kAll);
  const auto prompts = read_json_object(arguments[1]).at("prompts").get<std::vector<std::string>>();
  const int64_t length = std::stoll(arguments[2]);
  const auto backend = open_device({.device = arguments[4]});
  TensorMap results;
  encode_prompts(*backend, pipeline, prompts, length, [&](size_t i, const EncodedPrompt& encoded) {
    results[fmt::format("{}.tokens", i)] = encoded.tokens;
    if (encoded.pooled.data != nullptr) results[fmt::format("{}.pooled", i)] = encoded.pooled;
  });
  write_safetensors(arguments[3], results);
  const Json report{{"counts", count_prompt_tokens(pipeline, prompts, length)},
                    {"peak_bytes", backend->peak_bytes()}};
  fmt::print("{}\n", to_text(report));
}

}  // namespace
}  // namespace temper

int main(int argc, char** argv) try {
  if (argc != 6) throw std::runtime_error("usage: encode_prompts PIPELINE PROMPTS LENGTH OUT DEVICE");
  temper::write_encoded(argv + 1);
  return 0;
} catch (const std::exception& error) {
  temper::log_line(error.what());
  return 1;
}
