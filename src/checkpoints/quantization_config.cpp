#include "checkpoints/quantization_config.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"

namespace temper {

// The bnb_4bit_* keys are not read, since each matrix has a quant_state of its own.
void check_quantization_config(const JsonFields& config) {
  const std::optional<JsonFields> fields = config.object("quantization_config");
  if (!fields) return;
  const bool eight_bits = fields->flag("load_in_8bit", false);
  const bool four_bits = fields->flag("load_in_4bit", false);
  // The oldest checkpoints have only these flags.
  const std::string method = fields->text("quant_method", eight_bits || four_bits ? "bitsandbytes" : "");
  if (method.empty()) config.reject("quantization_config", "an object with a \"quant_method\"");
  if (method != "bitsandbytes" && method != "mxfp4") {
    fail(
        "{}: weights quantised with {} are not supported (only bitsandbytes' and MXFP4 are): use the "
        "original "
        "model, with --quantize if need be",
        config.source(), to_text(method));
  }
  if (eight_bits) {
    inform(
        "{}: activations are not quantised, as they are in bitsandbytes, so llm_int8_threshold has no effect",
        config.source());
  }
}

}  // namespace temper
