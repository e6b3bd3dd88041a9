#include "run/run_record.h"

#include <cmath>

#include "base/error.h"
#include "base/json_fields.h"
#include "run/run_files.h"
#include "text/chat/template_kwargs.h"
#include "text/chat/thinking.h"

namespace temper {
namespace {

std::optional<int64_t> recorded_count(const JsonFields& fields, const char* key, int64_t least = 0) {
  return fields.whole(key, least, int64_t{1} << 53);
}

std::optional<double> recorded_loss(const JsonFields& fields, const char* key) {
  return fields.number(key, -HUGE_VAL, HUGE_VAL);
}

RunRecord::Base read_base(const JsonFields& base) {
  return {.model = base.text("model", ""),
          .revision = base.text("revision", ""),
          .quantize = base.text("quantize", "none"),
          .helper = base.text("helper", ""),
          .config = base.object("config") ? base.at("config") : Json(),
          .config_fingerprint = base.text("config_fingerprint", ""),
          .weights_fingerprint = base.text("weights_fingerprint", ""),
          .adapter_fingerprint = base.text("adapter_fingerprint", ""),
          .helper_fingerprint = base.text("helper_fingerprint", "")};
}

RunRecord::Data read_data(const JsonFields& data) {
  return {.file = data.text("file", ""),
          .valid_file = data.text("valid_file", ""),
          .fingerprint = data.text("fingerprint", ""),
          .valid_fingerprint = data.text("valid_fingerprint", ""),
          .rows_held_out = recorded_count(data, "rows_held_out"),
          .distinct_rows_held_out = recorded_count(data, "distinct_rows_held_out"),
          .piece_length = recorded_count(data, "piece_length", 1),
          .equal_rows_together = data.flag("equal_rows_together"),
          .image_rules = data.count("image_rules", 1)};
}

std::string recorded_kwargs(const JsonFields& data, const char* key) {
  if (!data.object(key) || data.at(key).empty()) return "";
  return to_text(naming(fmt::format("{}: {}", data.source(), key),
                        [&] { return checked_template_kwargs(data.at(key)); }));
}

// Here null says that there is none, and a missing key that nothing is known.
RunRecord::Text read_text(const Json& document, const JsonFields& fields, const JsonFields& data) {
  return {.chat_template =
              document.contains("template") ? std::optional(fields.text("template", "")) : std::nullopt,
          .template_time = recorded_count(fields, "template_time"),
          .own_template = fields.flag("own_template", false),
          .own_tokenizer = fields.flag("own_tokenizer", false),
          .system = fields.optional_text("system"),
          .given_system = fields.optional_text("given_system"),
          .has_no_system = document.contains("system") && fields.find("system") == nullptr,
          .system_is_developers = fields.text("system_role", "") == "developer",
          .thinking = fields.flag("thinking"),
          .rows_think = data.flag("thinking"),
          .thinking_by_row = data.flag("thinking_by_row", data.find("fingerprint") == nullptr),
          .kwargs = recorded_kwargs(data, "chat_template_kwargs"),
          .given_kwargs = recorded_kwargs(data, "given_chat_template_kwargs"),
          .special_tokens = fields.texts("special_tokens"),
          .spelled_tools = fields.flag("spelled_tools", true),
          .longest_row = recorded_count(fields, "longest_row")};
}

TrainResult read_result(const JsonFields& result) {
  return {.steps = recorded_count(result, "steps").value_or(0),
          .skipped_steps = recorded_count(result, "skipped_steps").value_or(0),
          .interrupted = result.flag("interrupted", false),
          .peak_bytes = recorded_count(result, "peak_bytes").value_or(0),
          .loss = recorded_loss(result, "loss"),
          .valid_loss_before = recorded_loss(result, "valid_loss_before"),
          .valid_loss_after = recorded_loss(result, "valid_loss_after"),
          .best_step = recorded_count(result, "best_step"),
          .best_valid_loss = recorded_loss(result, "best_valid_loss")};
}

}  // namespace

Json to_json(const TrainResult& result) {
  return {{"steps", result.steps},
          {"skipped_steps", result.skipped_steps},
          {"interrupted", result.interrupted},
          {"loss", or_null(result.loss)},
          {"valid_loss_before", or_null(result.valid_loss_before)},
          {"valid_loss_after", or_null(result.valid_loss_after)},
          {"best_step", or_null(result.best_step)},
          {"best_valid_loss", or_null(result.best_valid_loss)},
          {"peak_bytes", result.peak_bytes}};
}

RunRecord::RunRecord(Json stored, Path run_folder)
    : folder(std::move(run_folder)), document(std::move(stored)) {
  const Json nothing = Json::object();
  const JsonFields fields(document, file());
  const auto part = [&](const char* key) { return fields.object(key).value_or(JsonFields(nothing, file())); };
  temper_version = fields.text("temper_version", "");
  if (fields.text("kind", "") == name_of(ModelKind::kImage)) kind = ModelKind::kImage;
  const JsonFields chosen = part("options");
  options = {recorded_count(chosen, "steps"), chosen.text("valid", ""), chosen.text("adapter", ""),
             chosen.text("trigger", "")};
  adam = chosen.list("adam");
  if (adam.empty()) adam = {0.9, 0.999, 1e-8};  // a version 1 checkpoint does not record them
  base = read_base(part("base"));
  data = read_data(part("data"));
  text = read_text(document, fields, part("data"));
  device = fields.text("device", part("plan").text("device", ""));
  if (const auto outcome = fields.object("result")) {
    result = read_result(*outcome);
    finished = outcome->flag("interrupted") == false;
    if (const Json& losses = outcome->list("valid_losses"); !losses.empty())
      last_valid_loss = recorded_loss(JsonFields(losses.back(), file()), "loss");
  }
}

std::string RunRecord::file() const { return (folder / kRunRecordFile).string(); }

const Json* RunRecord::find(const Option& option) const {
  const Json::json_pointer key(option.key);
  return document.contains(key) ? &document.at(key) : nullptr;
}

bool RunRecord::holds_out_enough() const {
  return data.distinct_rows_held_out.value_or(data.rows_held_out.value_or(0)) >= kFewestHeldOutRows;
}

void RunRecord::take_text(const std::optional<std::string>& system, TextOptions& given) const {
  if (!given.system && given.inherit_system) given.system = system;
  const Json kwargs = template_kwargs_over("", given.chat_template_kwargs);
  if (!given.thinking && text.thinking &&
      (kwargs.empty() || !ThinkingSwitch(text.chat_template.value_or("")).setting_in(kwargs)))
    given.thinking = text.thinking;
  given.thinking_by_row = text.thinking_by_row;
  given.rows_think = text.rows_think;
  if (given.inherit_kwargs && !text.kwargs.empty())
    given.chat_template_kwargs = to_text(template_kwargs_over(text.kwargs, given.chat_template_kwargs));
  if (given.special_tokens.empty())
    given.special_tokens.insert(text.special_tokens.begin(), text.special_tokens.end());
  if (!given.chat_template && text.own_template)
    given.chat_template = {text.chat_template.value_or(""), file() + " (template)"};
}

void RunRecord::take_text_of_training(TextOptions& given) const {
  if (!text.given_kwargs.empty())
    given.chat_template_kwargs = to_text(template_kwargs_over(text.given_kwargs, given.chat_template_kwargs));
  if (!given.thinking) given.thinking = text.thinking;
  given.inherit_kwargs = false;
  take_text(text.given_system, given);
}

std::shared_ptr<const RunRecord> read_run_record(const Path& folder) {
  if (!is_run(folder)) return nullptr;
  const std::string file = (folder / kRunRecordFile).string();
  Json stored = read_json_object(file);
  if (JsonFields(stored, file).count("format_version") > kRunFormatVersion)
    fail("{}: a newer Temper wrote this run", file);
  return std::make_shared<const RunRecord>(std::move(stored), folder);
}

void write_run_record(const Path& folder, const Json& record) {
  write_file(folder / kRunRecordFile, to_text(record, 2) + "\n");
}

}  // namespace temper
