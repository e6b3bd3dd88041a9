#include "jobs/export/usage.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "jobs/export/joints.h"
#include "text/chat/answer_syntax.h"
#include "text/chat/spelled_tools.h"
#include "text/files/text_config.h"

namespace temper {
namespace {

// Ollama's least default context, beyond which it drops the start of a prompt.
constexpr int64_t kOllamaContext = 4096;

// The names of code in Ollama that writes a family's prompts in place of a TEMPLATE, or reads its answers.
struct BuiltIns {
  std::string renderer, parser;
};

// Ollama asks for thinking unbidden wherever the parser knows of it, so a tune that does not think gets one
// that does not. Ollama's renderers may depart from a model's own template, so only Gemma 4 has one, which
// it would get in any case.
BuiltIns built_ins_for(const TextCodec& codec) {
  const AnswerSyntax& syntax = codec.answer_syntax(true);
  if (syntax.channels)
    return {.parser = contains(codec.chat_template_source(), "<|channel|>") ? "harmony" : ""};
  if (syntax.calls.empty()) return {};
  const CallSyntax& call = syntax.calls.front();
  const bool is_off = has_thinking_off(codec);
  const auto prompt_ends_with = [&](bool thinking, std::string_view tag) {
    return trim_blanks(codec.decode(sample_chat_prompt(codec, thinking).value_or(std::vector<int32_t>())))
        .ends_with(tag);
  };
  if (call.notation == CallSyntax::Notation::kQuoteTokens && contains(call.open, "<|tool_call>")) {
    return {prompt_ends_with(false, "<channel|>") ? "gemma4-large" : "gemma4-small",
            is_off ? "gemma4-no-thinking" : "gemma4"};
  }
  if (call.key_open == "<parameter=")
    return {.parser = prompt_ends_with(!is_off, kThink) ? "qwen3.5" : "qwen3-coder"};
  if (call.notation == CallSyntax::Notation::kPython && contains(call.open, "<|tool_call_start|>"))
    return {.parser = codec.thinking() == true ? "lfm2-thinking" : "lfm2"};
  return {};
}

std::string template_of(const TextCodec& codec, bool with_tools, bool has_parser) {
  Joints joints = learn_joints(codec, with_tools);
  // By itself, Ollama reads only calls that are JSON.
  if (joints.tools && joints.tools->keyed && !has_parser) joints = learn_joints(codec, false);
  if (with_tools && !joints.tools) {
    inform(
        "The Modelfile's template cannot write tools as this model takes them. Ollama 0.24 then refuses "
        "them, and later ones use the GGUF file's template");
  }
  return go_template(joints);
}

// Ollama drops the characters that Go does not count as printable.
bool can_quote_system(const std::string& system) {
  return !contains(system, R"(""")") && !system.ends_with('"') && utf8::is_valid(system) &&
         Pattern::regex(R"([^\p{L}\p{M}\p{N}\p{P}\p{S} \n])").find_all(system).empty();
}

// Where the system message cannot be quoted as it is, the template's own default stands in.
std::string system_line(const std::optional<std::string>& system) {
  return system && !system->empty() && can_quote_system(*system)
             ? fmt::format("SYSTEM \"\"\"{}\"\"\"\n", *system)
             : "";
}

void warn_of_what_a_renderer_lacks(const TextCodec& codec) {
  if (const auto& system = codec.options().system; system && !can_quote_system(*system))
    warn("a Modelfile cannot quote this system message, so Ollama's requests must bring it");
  Json kwargs = codec.template_kwargs();
  kwargs.erase(kEnableThinking);
  if (!kwargs.empty())
    warn("Ollama writes this model's prompts itself, and without its chat_template_kwargs");
}

std::string prompt_lines(const Usage& usage) {
  const TextCodec& codec = usage.codec;
  constexpr const char* kNoTemplate = "TEMPLATE \"\"\"{{ .Prompt }}\"\"\"\n";
  if (!codec.has_chat_template()) return kNoTemplate;
  const bool has_tools = codec.tool_support().definitions && codec.tool_support().calls;
  const auto [renderer, parser] = has_tools ? built_ins_for(codec) : BuiltIns();
  const std::string parser_line = parser.empty() ? "" : fmt::format("PARSER {}\n", parser);
  if (renderer.empty()) {
    return fmt::format("TEMPLATE \"\"\"{}\"\"\"\n{}",
                       template_of(codec, has_tools || usage.spells_tools, !parser.empty()), parser_line);
  }
  warn_of_what_a_renderer_lacks(codec);
  return fmt::format("{}RENDERER {}\n{}", kNoTemplate, renderer, parser_line);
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
    text += prompt_lines(usage);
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
