#include <algorithm>

#include "base/interrupt.h"
#include "cli/answers.h"
#include "cli/commands.h"

namespace temper::cli {
namespace {

int run_generate(const GenerateOptions& options, bool json) {
  const ModelSource source = find_model(options.model.model, options.model.adapter, ModelFiles::kAll);
  const DecoderConfig config = source.config();
  const TextCodec codec = open_codec(source, options.model.text);
  GenerateOptions resolved = options;
  resolved.sampling = stated_sampling(source).over(options.sampling);
  const std::vector<int32_t> prompt = encode_prompt(resolved, codec);
  check_prompt_fits(prompt, config.context);

  const ModelSpec model = open_model(source, config);
  const auto backend = open_device(options.model.device);
  const int64_t context =
      std::min<int64_t>(config.context, std::ssize(prompt) + most_new_tokens(resolved, codec));
  const Generator generator(*backend, model, &codec,
                            {.context = context,
                             .plan = plan_options(options.model, source, model),
                             .context_option = "a prompt and an -n that add up to"});
  return answer(*generator.engine, codec, prompt, resolved, 0, json).ending == Ending::kCancelled
             ? kInterruptedStatus
             : 0;
}

}  // namespace

Command generate_command() { return {"generate", "Answer one prompt", run_generate}; }

}  // namespace temper::cli
