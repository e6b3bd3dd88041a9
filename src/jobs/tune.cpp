#include "jobs/tune.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quote.h"
#include "plan/plan.h"
#include "quant/type_choices.h"
#include "run/run_files.h"
#include "run/run_record.h"
#include "text/files/text_config.h"

namespace temper {
namespace {

// Most programs know only a system message, and a template may write a developer's otherwise.
constexpr const char* kSystemAsDeveloper =
    "{%- if messages[0]['role'] == 'system' %}\n"
    "{%- set messages = [{'role': 'developer', 'content': messages[0]['content']}] + messages[1:] %}\n"
    "{%- endif %}\n";

}  // namespace

bool has_own_tokenizer(const TextCodec& codec) {
  return codec.config().tokenizer_source == codec.options().adapter;
}

Json text_record(const TextCodec& codec, const Dataset& rows) {
  const TextOptions& options = codec.options();
  const bool shares = rows.shared_system && options.inherit_system;
  return {{"template", codec.has_chat_template() ? Json(codec.chat_template_source()) : Json()},
          {"own_template", options.chat_template && codec.has_chat_template()},
          {"own_tokenizer", has_own_tokenizer(codec)},
          {"system", or_null(shares ? rows.shared_system : options.system)},
          {"system_role", shares && rows.system_is_developers ? "developer" : "system"},
          {"given_system", or_null(options.system)},
          {"thinking", or_null(options.thinking)},
          {"special_tokens", options.special_tokens},
          {"spelled_tools", codec.has_spelled_tools()}};
}

TextCodec open_codec(const ModelSource& source, const TextOptions& given, TokenizerCache* cache) {
  if (!source.adapter) return TextCodec(source.folder, given, cache);
  TextOptions options = given;
  options.adapter = *source.adapter;
  if (!source.record) return TextCodec(source.folder, options, cache);

  const RunRecord::Text& trained = source.record->text;
  if (trained.own_tokenizer) options.adapter /= kRunTokenizerFolder;
  source.record->take_text(trained.system, options);
  if (options.system && !given.system)
    inform("Chats without a system message get the run's: {}", quote(*options.system));
  TokenizerCache own_cache;  // the codec may be made again, with another template
  if (cache == nullptr) cache = &own_cache;
  TextCodec codec(source.folder, options, cache);
  const std::string template_name = source.record->file() + " (template)";
  if (given.inherit_system && !given.chat_template && !codec.config().tool_template &&
      trained.system_is_developers) {
    options.chat_template = {kSystemAsDeveloper + trained.chat_template.value_or(""), template_name};
    return TextCodec(source.folder, options, cache);
  }
  if (options.chat_template || !trained.chat_template ||
      trained.chat_template == codec.chat_template_source())
    return codec;
  inform("{} is used with the chat template of its training, which {} does not have",
         source.adapter->string(), source.name);
  options.chat_template = {*trained.chat_template, template_name};
  return TextCodec(source.folder, options, cache);
}

std::optional<DType> resolve_quantization(const std::string& flag, const ModelSource& source,
                                          const ModelSpec& model) {
  if (const auto stored = stored_quantization(model)) {
    inform("The weights are stored as {}, and are used as they are{}", quantization_name(stored),
           flag.empty() || flag == quantization_name(stored)
               ? ""
               : fmt::format(" in spite of --quantize {}", flag));
    return std::nullopt;
  }
  return quantization_of(flag, source.record.get());
}

PlanOptions plan_options(const ModelOptions& options, const ModelSource& source, const ModelSpec& model) {
  PlanOptions plan = options.plan;
  plan.quantize = resolve_quantization(options.quantize, source, model);
  return plan;
}

std::optional<DType> quantization_of(const std::string& flag, const RunRecord* run) {
  if (!flag.empty() || run == nullptr || run->base.quantize == "none") return quantize_choice(flag);
  const std::string& name = run->base.quantize;
  if (!quantize_choice(name))
    fail("{}: base.quantize should be {}, but is {}", run->file(), either(quantize_names()), quote(name));
  inform("The base is quantised to {}, as in training; --quantize none leaves it whole", name);
  return quantize_choice(name);
}

}  // namespace temper
