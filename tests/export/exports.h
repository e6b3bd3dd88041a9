#pragma once

#include "base/error.h"
#include "base/random.h"
#include "cli/program.h"
#include "formats/checkpoint.h"
#include "models/language/decoder_config.h"
#include "models/language/files/model_source.h"

namespace temper {

// Commands run beside `model`, `adapter` and `rows.jsonl`.
class Exports : public Cli {
 protected:
  Path at(const std::string& name) const { return folder.path() / name; }
  Json json_in(const std::string& name) const { return Json::parse(read(name)); }

  void patch(const std::string& name, const Json& changes) const {
    Json json = json_in(name);
    json.merge_patch(changes);
    folder.write(name, json.dump());
  }

  // What a command that must succeed prints with --json.
  Json result(const std::string& arguments) const {
    const Outcome outcome = temper(arguments + " --json");
    EXPECT_EQ(outcome.status, 0) << arguments << "\n" << outcome.err;
    messages = outcome.err;
    return outcome.status == 0 ? outcome.json() : Json::object();
  }

  // Those of the last result(), but for the one that rows.jsonl always gets.
  std::vector<std::string> warnings() const {
    std::vector<std::string> found;
    std::istringstream lines(messages);
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("warning") && line.find("no target but") == std::string::npos)
        found.push_back(line);
    }
    return found;
  }

  double loss_of(const std::string& model) const {
    return result("eval " + model + " rows.jsonl").at("loss");
  }

  // Changes `model`'s configuration, and gives it random weights to match.
  void reshape(const Json& changes) const {
    patch("model/config.json", changes);
    Random random(1);
    TensorMap tensors;
    const auto noise = [&](const std::vector<int64_t>& shape, float mean) {
      std::vector<float> values(HostTensor{.shape = shape}.count());
      for (float& value : values) value = mean + random.symmetric(0.15F);
      return HostTensor::from_floats(values, shape);
    };
    for (const Module& module : all_modules(read_decoder_config(at("model/config.json")))) {
      tensors[module.name + ".weight"] = noise(module.shape(), module.kind == ModuleKind::kNorm ? 1 : 0);
      if (module.has_bias) tensors[module.name + ".bias"] = noise({module.out}, 0);
    }
    write_safetensors(at("model") / kWeightsFile, tensors);
  }

  Json train(const std::string& options = "", const std::string& model = "model") const {
    return result("train " + model + " rows.jsonl -o run --overwrite --steps 6 --lr 0.01 --rank 4 " +
                  options);
  }

  mutable std::string messages;  // of the last result()
};

}  // namespace temper
