#include "jobs/train/resuming.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/json.h"
#include "base/log.h"
#include "base/version.h"
#include "system/machine.h"

namespace temper {
namespace {

// Calls visit(name, field) for each field of a plan. The names are part of the checkpoint's format. The
// bindings stop compiling when Plan gains a field, which then needs a name here.
template <class Visit>
void for_each_plan_field(Plan& plan, Visit visit) {
  auto& [layers, placement, eight_bit_moments, tokens, rows, longest_row, shortest_row, loss_rows,
         recomputed_layers, offload_inputs, replay, token_step, target_step, memory] = plan;
  auto& [quantize, lora_rank, embedding_on_host, streamed_layers, decode_ahead] =
      placement;  // `quantize` is an option, and `layers` the model's
  visit("lora_rank", lora_rank);
  visit("embedding_on_host", embedding_on_host);
  visit("streamed_layers", streamed_layers);
  visit("decode_ahead", decode_ahead);
  visit("eight_bit_moments", eight_bit_moments);
  visit("micro_batch_tokens", tokens);
  visit("micro_batch_rows", rows);
  visit("longest_row", longest_row);
  visit("shortest_row", shortest_row);
  visit("loss_rows", loss_rows);
  visit("recomputed_layers", recomputed_layers);
  visit("park_inputs", offload_inputs);
  visit("replay", replay);
  visit("token_step", token_step);
  visit("target_step", target_step);
  visit("weight_bytes", memory.weights);
  visit("adapter_bytes", memory.adapter);
  visit("optimizer_bytes", memory.optimizer);
  visit("position_bytes", memory.positions);
  visit("workspace_bytes", memory.workspace);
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

// Empty if there is none.
std::string obstacle_to(const Plan& plan, const Backend& backend, const PlanOptions& wanted,
                        int64_t most_tokens) {
  if (wanted.micro_batch_tokens &&
      std::min(*wanted.micro_batch_tokens, most_tokens) != plan.micro_batch_tokens)
    return fmt::format("--micro-batch-tokens was {}", plan.micro_batch_tokens);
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

std::vector<std::string> compare_records(const Json& stored, const Json& now, bool of_ranks) {
  // A record that lacks one of these options was made without it.
  Json before = {{"options",
                  {{"rslora", false},
                   {"dropout", 0.0},
                   {"target_modules", Json::array()},
                   {"train_embeddings", false},
                   {"adam", {0.9, 0.999, 1e-8}}}},
                 {"kind", "text"}};
  before.update(stored, true);
  std::vector<std::string> changes;
  const auto differs = [&](const std::string& path) {
    const Json::json_pointer at(path);
    return before.contains(at) && now.contains(at) && before.at(at) != now.at(at);
  };
  const auto compare_values = [&](std::string_view name, const std::string& path) {
    if (!differs(path)) return;
    const Json::json_pointer at(path);
    changes.push_back(of_ranks ? fmt::format("{} is {} here and {} on rank 0", name, to_text(now.at(at)),
                                             to_text(before.at(at)))
                               : was_and_is(name, before.at(at), now.at(at)));
  };
  if (differs("/kind"))
    changes.emplace_back(of_ranks ? "rank 0 has another kind of model"
                                  : "it was a run of another kind of model");
  for (const auto& [path, thing] :
       {std::pair<const char*, std::string_view>{"/base/helper_fingerprint", "the helper adapter"},
        {"/data/fingerprint", "the data to train on"},
        {"/data/valid_fingerprint", "the held-out data"},
        {"/template", "the model's chat template"},
        {"/base/config_fingerprint", "the model's configuration"},
        {"/base/weights_fingerprint", "the model's weights"},
        {"/base/adapter_fingerprint", "the adapter to start from"}}) {
    if (!differs(path)) continue;
    const bool plural = thing.ends_with("weights");
    changes.push_back(of_ranks ? fmt::format("{} {} not rank 0's", thing, plural ? "are" : "is")
                               : fmt::format("{} {} changed", thing, plural ? "have" : "has"));
  }
  if (of_ranks) compare_values("Temper's version", "/temper_version");
  compare_values("--quantize", "/base/quantize");
  for (const auto& [key, value] : now.at("options").items()) {
    // These two are paths.
    if (key == "valid" || key == "adapter") continue;
    std::string flag = key == "shuffle" || key == "adam" ? key : "--" + key;
    std::replace(flag.begin(), flag.end(), '_', '-');
    compare_values(flag, "/options/" + key);
  }
  return changes;
}

bool is_older_than(const Path& data, std::filesystem::file_time_type time) {
  const bool is_folder = std::filesystem::is_directory(data);
  return (is_folder || std::filesystem::is_regular_file(data)) &&
         std::filesystem::last_write_time(data) < time &&
         (!is_folder || std::ranges::all_of(
                            entries_of(data), [&](const Path& entry) { return is_older_than(entry, time); }));
}

}  // namespace

void accept_new_reading(RunState& saved, const Json& now, const Path& checkpoint) {
  if (!saved.record.contains("data") || now.at("kind") != "text") return;
  Json& data = saved.record["data"];
  const auto differs = [&](const char* key) { return data.value(key, Json()) != now.at("data").at(key); };
  if (data.contains("equal_rows_together") || (!differs("fingerprint") && !differs("valid_fingerprint")))
    return;
  if (std::ranges::any_of(std::array{"file", "valid_file", "columns", "text_rows", "skip_bad_rows"}, differs))
    return;
  const auto written = std::filesystem::last_write_time(checkpoint);
  for (const char* key : {"file", "valid_file"}) {
    if (data[key].is_string() && !is_older_than(data[key].get<std::string>(), written)) return;
  }
  // Another template, date or choice of held-out rows is the user's change, and not this release's.
  const auto same = [&](const char* path) {
    const Json::json_pointer at(path);
    return saved.record.value(at, Json()) == now.value(at, Json());
  };
  if (!same("/template") || !same("/template_time") || !same("/options/valid")) return;

  warn(
      "this release reads some of the run's rows otherwise than the one that started it, and trains the rest "
      "of its steps on them as `temper preview` shows them");
  if (differs("valid_fingerprint")) {
    saved.progress.valid_loss_before.reset();
    saved.progress.valid_losses.clear();
    saved.best.clear();
  }
  data.erase("fingerprint");
  data.erase("valid_fingerprint");
  saved.execution = nullptr;
}

std::vector<std::string> changes_between(const Json& stored, const Json& now) {
  return compare_records(stored, now, false);
}

std::vector<std::string> differences_from_rank_0(const Json& theirs, const Json& own) {
  return compare_records(theirs, own, true);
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
  const Json& fields = execution.at("plan");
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
