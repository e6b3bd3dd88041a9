// image_step TRANSFORMER [LORA INPUTS OUT DEVICE]: with the folder alone, it only loads the model. INPUTS
// (safetensors) has "latents" [rows, columns, channels], "tokens", "pooled" and "settings": the noise level,
// the guidance and the loss's weight. The noise is that of seed 5. OUT gets "velocity", "loss" and each
// gradient.

#include "backend/devices/devices.h"
#include "base/log.h"
#include "formats/checkpoint.h"
#include "train/objectives/flow_matching.h"
#include "train/trainer.h"

namespace temper {
namespace {

void write_step(Denoiser& model, const TensorMap& inputs, const Path& out) {
  const DenoiserConfig& config = model.config();
  const HostTensor& latents = inputs.at("latents");
  const Size grid{latents.shape[1] / kPatchSide, latents.shape[0] / kPatchSide};
  const std::vector<float> patches = to_patches(config, latents.to_floats(), grid);
  const std::vector<float> settings = inputs.at("settings").to_floats();
  const ImageExample example{HostTensor::from_floats(patches, {grid.area(), config.patch_width}),
                             grid,
                             {inputs.at("tokens"), inputs.at("pooled")},
                             {settings[0], settings[2]},
                             5,
                             settings[1]};
  const DenoiserInput clean{patches, grid, example.prompt, example.noise.level, example.guidance};
  const int64_t tokens = count_tokens(config, clean.layout());
  const FlowMatchingObjective objective(model, {.longest_row = tokens}, {clean.layout()});
  model.backend().prepare([&] { objective.dry_run(); });

  const Loss loss = run_batch(objective.batch_of({example}, Task::kTrain));
  TensorMap results = model.first_adapter().read(&nn::Parameter::grad).tensors;
  results["loss"] = HostTensor::from_floats({static_cast<float>(loss.mean())}, {1});
  nn::Tape tape = model.make_tape(false);
  std::vector<float> velocity = model.backend().read_floats(model.predict(tape, clean, {tokens}).value);
  for (float& value : velocity) value *= model.velocity_sign();
  results["velocity"] = HostTensor::from_floats(from_patches(config, velocity, grid), latents.shape);
  write_safetensors(out, results);
}

void probe_step(const std::vector<std::string>& arguments) {
  const Path folder = arguments[0];
  const bool only_load = arguments.size() == 1;
  const DenoiserConfig config = read_denoiser_config(folder / "config.json");
  const auto backend = open_device({.device = only_load ? "cpu" : arguments[4]});
  const Adapter adapter = only_load ? Adapter() : read_adapter(arguments[1]);
  Denoiser model(*backend, config, *stored_weights(read_diffusers_checkpoint(folder), folder),
                 {.lora_rank = adapter.rank});
  if (only_load) return;
  model.add_adapter(adapter, true);
  write_step(model, read_safetensors(arguments[2]), arguments[3]);
}

}  // namespace
}  // namespace temper

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 6)
    throw std::runtime_error("usage: image_step TRANSFORMER [LORA INPUTS OUT DEVICE]");
  temper::probe_step({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  temper::log_line(error.what());
  return 1;
}
