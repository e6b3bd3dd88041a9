#include "jobs/export/usage.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "base/log.h"
#include "jobs/export/joints.h"
#include "text/chat/spelled_tools.h"
#include "text/files/text_config.h"

namespace temper {
namespace {

// Ollama's least default context, beyond which it drops the start of a prompt.
constexpr int64_t kOllamaContext = 4096;

std::string template_of(const Usage& usage) {
  if (!usage.codec.has_chat_template()) return "{{ .Prompt }}";
  const ToolSupport& own = usage.codec.tool_support();
  const bool with_tools = usage.spells_tools || (own.definitions && own.calls);
  const Joints joints = learn_joints(usage.codec, with_tools);
  if (with_tools && !joints.tools) {
    inform(
        "The Modelfile's template cannot write tools as this model takes them. Ollama 0.24 then refuses "
        "them, and later ones use the GGUF file's template");
  }
  return go_template(joints);
}

// Where the system message cannot be quoted as it is, the template's own default stands in.
std::string system_line(const std::optional<std::string>& system) {
  if (!system || system->empty() || system->find("\"\"\"") != std::string::npos || system->ends_with('"'))
    return "";
  const auto is_printable = [](char c) { return c == '\n' || (c >= ' ' && c <= '~'); };
  return std::ranges::all_of(*system, is_printable) ? fmt::format("SYSTEM \"\"\"{}\"\"\"\n", *system) : "";
}

std::string parameter_lines(const Usage& usage) {
  const SamplingOptions& sampling = usage.sampling;
  std::string lines = fmt::format(
      "PARAMETER temperature {}\nPARAMETER top_k {}\nPARAMETER top_p {}\nPARAMETER min_p {}\n"
      "PARAMETER repeat_penalty {}\n",
      sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.repetition_penalty);
  if (usage.longest_row > kOllamaContext)
    lines += fmt::format("PARAMETER num_ctx {}\n", std::bit_ceil(static_cast<uint64_t>(usage.longest_row)));
  return lines;
}

}  // namespace

bool fits_in_modelfile(std::string_view value) {
  return std::ranges::none_of(value,
                              [](unsigned char byte) { return byte < ' ' || byte == '"' || byte == 127; });
}

std::string modelfile(const Usage& usage, const Path& model, const Path& adapter) {
  const TextCodec& codec = usage.codec;
  TEMPER_ASSERT(fits_in_modelfile(model.string()) && fits_in_modelfile(adapter.string()));
  std::string text = fmt::format("FROM \"{}\"\n", model);
  if (!adapter.empty()) text += fmt::format("ADAPTER \"{}\"\n", adapter);
  try {
    text += fmt::format("TEMPLATE \"\"\"{}\"\"\"\n", template_of(usage));
  } catch (const Error& error) {
    warn(
        "the Modelfile has no TEMPLATE, which you must add: the chat template cannot be put in Go's "
        "language, since {}",
        error.what());
  }
  text += system_line(codec.options().system) + parameter_lines(usage);
  for (const int32_t id : codec.config().stops) {
    const std::string stop = codec.decode(std::array{id});
    if (stop.empty()) continue;
    if (fits_in_modelfile(stop)) {
      text += fmt::format("PARAMETER stop \"{}\"\n", stop);
    } else {
      warn("a Modelfile cannot quote the stop token {:?}, so only the GGUF file has it", stop);
    }
  }
  return text;
}

}  // namespace temper
