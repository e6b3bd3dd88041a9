// probe MODEL ADAPTER DATA OUT DEVICE: writes what the `temper` command does not show, for comparison with
// PyTorch. With all of DATA's rows as one step, OUT (safetensors) gets "logits" for each target, "loss", and
// each adapter gradient under the adapter's own key.

#include "base/log.h"
#include "data/text/dataset.h"
#include "models/language/files/model_source.h"
#include "models/logits.h"
#include "options/train_options.h"
#include "train/objectives/sft.h"
#include "train/trainer.h"

namespace temper {
namespace {

HostTensor logits_of(const Decoder& model, const Rows& rows) {
  const TokenBatch batch = pack(rows);
  return HostTensor::from_floats(read_logits(model, batch),
                                 {std::ssize(batch.outputs), model.config().vocabulary});
}

void probe(char** arguments) {
  const ModelSource source = find_model(arguments[0], arguments[1], ModelFiles::kAll);
  const Dataset data = load_dataset(arguments[2], TextCodec(source.folder), {});
  const Rows rows = rows_of(data.examples);
  const auto backend = open_device({.device = arguments[4]});
  const ModelSpec spec = open_model(source, source.config());
  const Plan plan = plan_sft(*backend, spec, workload_of(rows, Task::kTrain), {});
  const auto model = load_model(*backend, spec, plan, Task::kTrain);
  const SftObjective objective(*model, plan);
  backend->prepare([&] { objective.dry_run(); });
  const Loss loss = run_batch(objective.batch_of(rows, Task::kTrain));
  TensorMap results = model->adapter().read(&nn::Parameter::grad).tensors;
  results["loss"] = HostTensor::from_floats({static_cast<float>(loss.mean())}, {1});
  results["logits"] = logits_of(*model, rows);
  write_safetensors(arguments[3], results);
}

}  // namespace
}  // namespace temper

int main(int argc, char** argv) try {
  if (argc != 6) throw std::runtime_error("usage: probe MODEL ADAPTER DATA OUT DEVICE");
  temper::probe(argv + 1);
  return 0;
} catch (const std::exception& error) {
  temper::log_line(error.what());
  return 1;
}
