#include "jobs/train/resuming.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/json.h"
#include "base/log.h"
#include "base/version.h"
#include "options/recorded_options.h"
#include "system/machine.h"

namespace temper {
namespace {

// Calls visit(name, field) for each field of a plan. The names are part of the checkpoint's format. The
// bindings stop compiling when Plan gains a field, which then needs a name here.
template <class Visit>
void for_each_plan_field(Plan& plan, Visit visit) {
  auto& [layers, placement, eight_bit_moments, tokens, rows, path_tokens, longest_row, shortest_row,
         loss_rows, recomputed_layers, offload_inputs, replay, token_step, target_step, memory] = plan;
  // `quantize` and `fp8` are options, `layers` the model's, and `host_expert_layers` for generation alone.
  auto& [quantize, lora_rank, embedding_on_host, streamed_layers, decode_ahead, host_expert_layers, fp8,
         fp8_copies] = placement;
  visit("lora_rank", lora_rank);
  visit("embedding_on_host", embedding_on_host);
  visit("streamed_layers", streamed_layers);
  visit("decode_ahead", decode_ahead);
  visit("fp8_copies", fp8_copies);
  visit("eight_bit_moments", eight_bit_moments);
  visit("micro_batch_tokens", tokens);
  visit("micro_batch_rows", rows);
  visit("path_tokens", path_tokens);
  visit("longest_row", longest_row);
  visit("shortest_row", shortest_row);
  visit("loss_rows", loss_rows);
  visit("recomputed_layers", recomputed_layers);
  visit("park_inputs", offload_inputs);
  visit("replay", replay);
  visit("token_step", token_step);
  visit("target_step", target_step);
  visit("weight_bytes", memory[MemoryUse::kWeights]);
  visit("adapter_bytes", memory[MemoryUse::kAdapter]);
  visit("optimizer_bytes", memory[MemoryUse::kOptimizer]);
  visit("position_bytes", memory[MemoryUse::kRope]);
  visit("workspace_bytes", memory[MemoryUse::kWorkspace]);
  visit("host_bytes", memory.host);
}

Json machine_of(const Backend& backend, const DeviceOptions& device) {
  return {{"device", backend.info().name},
          {"activations", name_of(backend.activation_type())},
          {"kernels", backend.details()},
          {"portable", device.portable && !backend.info().is_cpu},
          {"temper_version", version()}};
}

std::string was_and_is(std::string_view name, const Json& before, const Json& now) {
  return fmt::format("{} was {} and is now {}", name, to_text(before), to_text(now));
}

// Why `plan` cannot be followed, or an empty string.
std::string obstacle_to(const Plan& plan, const Backend& backend, const PlanOptions& wanted,
                        int64_t most_tokens) {
  if (wanted.micro_batch_tokens &&
      std::min(*wanted.micro_batch_tokens, most_tokens) != plan.micro_batch_tokens)
    return fmt::format("--micro-batch-tokens was {}", plan.micro_batch_tokens);
  if (!wanted.share_prefixes && plan.path_tokens > 0)
    return "it shares prefixes, against --no-share-prefixes";
  if (wanted.recompute && plan.recomputed_layers != (*wanted.recompute ? plan.layers : 0))
    return fmt::format("it recomputes {} layers, against --recompute", plan.recomputed_layers);
  const int64_t room = std::min(backend.free_bytes(), wanted.memory_limit.value_or(INT64_MAX));
  if (plan.memory.on_device() > room) {
    return fmt::format("it needs {}, and there is room for {}", format_bytes(plan.memory.on_device()),
                       format_bytes(room));
  }
  if (plan.memory.host > cpu::usable_memory().available)
    return fmt::format("it needs {} of the host's memory, which is not free", format_bytes(plan.memory.host));
  return "";
}

bool have_same(const Option& option, const RunRecord& a, const RunRecord& b) {
  return option.arguments_for(recorded_value(a, option)) == option.arguments_for(recorded_value(b, option));
}

bool is_older_than(const Path& data, fs::file_time_type time) {
  const bool is_folder = fs::is_directory(data);
  return (is_folder || fs::is_regular_file(data)) && fs::last_write_time(data) < time &&
         (!is_folder || std::ranges::all_of(
                            entries_of(data), [&](const Path& entry) { return is_older_than(entry, time); }));
}

}  // namespace

std::vector<std::string> changes_between(const RunRecord& before, const RunRecord& now, bool of_ranks) {
  std::vector<std::string> changes;
  if (before.kind != now.kind)
    changes.emplace_back(of_ranks ? "rank 0 has another kind of model"
                                  : "it was a run of another kind of model");
  const auto note_thing = [&](bool differs, const char* thing, bool plural = false) {
    if (!differs) return;
    changes.push_back(of_ranks ? fmt::format("{} {} not rank 0's", thing, plural ? "are" : "is")
                               : fmt::format("{} {} changed", thing, plural ? "have" : "has"));
  };
  const RunRecord::Base &a = before.base, &b = now.base;
  note_thing(a.helper_fingerprint != b.helper_fingerprint, "the helper adapter");
  note_thing(before.data.fingerprint != now.data.fingerprint, "the data to train on");
  note_thing(before.data.valid_fingerprint != now.data.valid_fingerprint, "the held-out data");
  note_thing(before.text.chat_template != now.text.chat_template, "the model's chat template");
  note_thing(a.config_fingerprint != b.config_fingerprint, "the model's configuration");
  // The weights have a fingerprint only once they are loaded.
  note_thing(!b.weights_fingerprint.empty() && a.weights_fingerprint != b.weights_fingerprint,
             "the model's weights", true);
  note_thing(a.adapter_fingerprint != b.adapter_fingerprint, "the adapter to start from");

  const auto note_value = [&](std::string_view name, const Json& was, const Json& is) {
    changes.push_back(of_ranks
                          ? fmt::format("{} is {} here and {} on rank 0", name, to_text(is), to_text(was))
                          : was_and_is(name, was, is));
  };
  if (of_ranks && before.temper_version != now.temper_version)
    note_value("Temper's version", before.temper_version, now.temper_version);
  for (const Option& option : train_option_defaults()) {
    if (option.recorded == Recorded::kNo || option.recorded == Recorded::kNoted ||
        have_same(option, before, now))
      continue;
    note_value(option.field.is_negation ? Json::json_pointer(option.key).back() : option.flag(),
               recorded_value(before, option), recorded_value(now, option));
  }
  if (before.adam != now.adam) note_value("adam", before.adam, now.adam);
  return changes;
}

void accept_new_reading(RunState& saved, RunRecord& stored, const RunRecord& now, const Path& checkpoint) {
  RunRecord::Data& data = stored.data;
  if (now.kind != ModelKind::kText || data.equal_rows_together.has_value() ||
      (data.fingerprint == now.data.fingerprint && data.valid_fingerprint == now.data.valid_fingerprint))
    return;
  // Other files, another way to read them, or another template or date is the user's change, and not this
  // release's.
  if (data.file != now.data.file || data.valid_file != now.data.valid_file ||
      stored.text.chat_template != now.text.chat_template ||
      stored.text.template_time != now.text.template_time)
    return;
  for (const char* name : {"columns", "text-rows", "skip-bad-rows", "valid"}) {
    if (!have_same(*train_option_defaults().find(name), stored, now)) return;
  }
  const auto written = fs::last_write_time(checkpoint);
  for (const std::string& file : {data.file, data.valid_file}) {
    if (!file.empty() && !is_older_than(file, written)) return;
  }

  warn(
      "this release reads some of the run's rows otherwise than the one that started it, and trains the rest "
      "of its steps on them as `temper preview` shows them");
  if (data.valid_fingerprint != now.data.valid_fingerprint) {
    saved.progress.valid_loss_before.reset();
    saved.progress.valid_losses.clear();
    saved.best.clear();
  }
  data = now.data;
  saved.execution = nullptr;
}

Json execution_of(const Plan& plan, const Backend& backend, const TrainOptions& options) {
  Json fields;
  Plan copy = plan;
  for_each_plan_field(copy, [&](const char* name, auto field) { fields[name] = field; });
  Json execution = {{"machine", machine_of(backend, options.device)}, {"plan", fields}};
  if (options.ranks->are_several()) execution["ranks"] = options.ranks->size();
  return execution;
}

std::optional<Plan> reusable_plan(const Json& execution, const Backend& backend, const TrainOptions& wanted,
                                  int64_t layers, int64_t most_tokens) {
  std::vector<std::string> obstacles;
  const Json machine = machine_of(backend, wanted.device);
  for (const auto& [key, value] : machine.items()) {
    const Json before = execution.at("machine").value(key, Json());
    if (before != value) obstacles.push_back(was_and_is(key, before, value));
  }
  if (const Json ranks = execution.value("ranks", Json(1)); ranks != wanted.ranks->size())
    obstacles.push_back(was_and_is("the number of ranks", ranks, wanted.ranks->size()));
  Plan plan{.layers = layers};
  if (wanted.plan.fp8()) plan.placement.fp8 = Placement::Fp8::kTraining;
  Json fields{{"path_tokens", 0}, {"fp8_copies", 0}};  // which a checkpoint may leave out
  fields.update(execution.at("plan"));
  for_each_plan_field(plan, [&](const char* name, auto& field) {
    if (fields.contains(name)) {
      fields.at(name).get_to(field);
    } else {
      obstacles.push_back(fmt::format("it does not say what {} is", name));
    }
  });
  if (obstacles.empty()) {
    obstacles.push_back(obstacle_to(plan, backend, wanted.plan, most_tokens));
    if (obstacles.front().empty()) return plan;
  }
  warn(
      "the checkpoint's plan cannot be reused ({}), so the result may differ from an unbroken run's by "
      "rounding",
      fmt::join(obstacles, "; "));
  return std::nullopt;
}

}  // namespace temper
