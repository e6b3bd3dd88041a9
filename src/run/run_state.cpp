#include "run/run_state.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/digest.h"
#include "base/error.h"

namespace temper {
namespace {

constexpr const char* kStateKey = "state.json";
constexpr const char* kMetricsKey = "metrics.jsonl";
constexpr const char* kDigestKey = "digest";

constexpr std::array<std::pair<std::string_view, TensorMap RunState::*>, 3> kGroups{
    {{"trained/", &RunState::trained}, {"best/", &RunState::best}, {"optimizer/", &RunState::optimizer}}};

HostTensor text_tensor(const std::string& text) { return {DType::kU8, {std::ssize(text)}, text.data()}; }

std::string digest_of_contents(const TensorMap& tensors) {
  std::string summary;
  for (const auto& [name, tensor] : tensors) {
    if (name != kDigestKey)
      summary += fmt::format("{} {} {}\n", name, fmt::join(tensor.shape, "x"), digest(tensor.view()));
  }
  return digest(summary);
}

Json progress_to_json(const Progress& progress) {
  return {{"step", progress.step},
          {"skipped_steps", progress.skipped_steps},
          {"skips_in_a_row", progress.skips_in_a_row},
          {"loss", or_null(progress.loss)},
          {"valid_loss_before", or_null(progress.valid_loss_before)},
          {"valid_losses", to_json(progress.valid_losses)}};
}

Progress progress_from_json(const Json& json) {
  const auto number = [&](const char* key) {
    return json.at(key).is_null() ? std::nullopt : std::optional(json.at(key).get<double>());
  };
  Progress progress{json.at("step"), json.at("skipped_steps"), json.at("skips_in_a_row"), number("loss"),
                    number("valid_loss_before")};
  for (const Json& each : json.at("valid_losses")) {
    HeldOutLoss held_out{each.at("step"), each.at("loss")};
    for (const auto& [name, mean] : each.items()) {
      if (name != "step" && name != "loss" && mean.is_number()) held_out.metrics.emplace_back(name, mean);
    }
    progress.valid_losses.push_back(std::move(held_out));
  }
  return progress;
}

}  // namespace

std::optional<HeldOutLoss> Progress::best() const {
  if (valid_losses.empty()) return std::nullopt;
  return std::ranges::min(valid_losses, {}, &HeldOutLoss::loss);
}

Json to_json(const std::vector<HeldOutLoss>& losses) {
  Json list = Json::array();
  for (const auto& [step, loss, metrics] : losses) {
    list.push_back({{"step", step}, {"loss", loss}});
    for (const auto& [name, mean] : metrics) list.back()[name] = mean;
  }
  return list;
}

void write_run_state(const Path& file, const RunState& state) {
  const std::string json = to_text({{"checkpoint_version", kCheckpointVersion},
                                    {"record", state.record},
                                    {"execution", state.execution},
                                    {"progress", progress_to_json(state.progress)}});
  TensorMap tensors{{kStateKey, text_tensor(json)}};
  for (const auto& [prefix, group] : kGroups) {
    for (const auto& [name, tensor] : state.*group) tensors[std::string(prefix) + name] = tensor;
  }
  const std::string check = digest_of_contents(tensors);
  tensors[kDigestKey] = text_tensor(check);
  write_safetensors(file, tensors);
}

RunState run_state_of(const TensorMap& tensors, const Path& file) try {
  const auto text = [&](const char* key) {
    if (!tensors.contains(key)) fail("{}: not a run's checkpoint: it has no \"{}\"", file, key);
    return tensors.at(key).view();
  };
  const Json json = parse_json(text(kStateKey), file.string());
  if (const int64_t version = json.at("checkpoint_version"); version > kCheckpointVersion) {
    fail("{}: a newer Temper wrote this checkpoint (version {}; this one reads up to {})", file, version,
         kCheckpointVersion);
  }
  if (text(kDigestKey) != digest_of_contents(tensors))
    fail("{}: the checkpoint is damaged: its contents do not match their digest", file);

  RunState state{json.at("record"), json.at("execution"), progress_from_json(json.at("progress"))};
  if (tensors.contains(kMetricsKey)) state.metrics = text(kMetricsKey);
  for (const auto& [name, tensor] : tensors) {
    for (const auto& [prefix, group] : kGroups) {
      if (name.starts_with(prefix)) (state.*group)[name.substr(prefix.size())] = tensor;
    }
  }
  return state;
} catch (const Json::exception& error) {
  fail("{}: the checkpoint is damaged: {}", file, error.what());
}

}  // namespace temper
