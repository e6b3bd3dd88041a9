#pragma once

#include <optional>
#include <string>

#include "hub/hub.h"
#include "models/language/model_spec.h"
#include "run/run_adapter.h"

namespace temper {

// A model folder's config.json, or its params.json if it has only that: then it is in Meta's layout.
Path config_file(const Path& folder);

// Reads either kind. An architecture or a setting that the decoder lacks is an Error.
DecoderConfig read_decoder_config(const Path& file);

// The context length alone, of a model of any architecture, if the file is there and states it.
std::optional<int64_t> stated_context(const Path& file);

// What a MODEL argument stands for.
struct ModelSource {
  Path folder;           // the base model's files, or its GGUF file
  std::string name;      // how to find them again: an absolute path or a Hugging Face id
  std::string revision;  // with an id, its commit
  std::optional<Path> adapter;
  bool base_is_implied = false;             // by the adapter, and not named by the user
  std::shared_ptr<const RunRecord> record;  // if the adapter is a run's

  void set_adapter(const std::optional<Path>& adapter_folder);  // and reads its record
  bool is_gguf() const;
  DecoderConfig config() const;
  // The base's config.json, or what it would be for a GGUF file. Not for Meta's layout.
  Json config_json() const;
  // The context length alone, of a model of any architecture, if it is stated.
  std::optional<int64_t> stated_context() const;
  // A hash of the configuration, and for a GGUF file also of its quantisation.
  std::string fingerprint() const;
};

// `name` is a model's folder, a GGUF file, a Hugging Face id, or an adapter's folder, which stands for its
// base plus itself. `adapter` is the folder of an adapter to put on the model, or empty.
ModelSource find_model(const std::string& name, const std::string& adapter, ModelFiles files);

// Makes loading check that the weights are those that the source's adapter was trained on.
void expect_trained_base(const ModelSource& source, ModelSpec& model);

// The same check at once, without loading the model.
void check_trained_base(const ModelSource& source, const DecoderConfig& config);

// The adapter in a folder of PEFT's or mlx-lm's, for this model.
Adapter read_adapter(const Path& folder, const DecoderConfig& config);

// Reads the adapter, if there is one, and the checkpoint's headers, and expects the trained base.
ModelSpec open_model(const ModelSource& source, const DecoderConfig& config);

// Adapters that bring embeddings or a head of their own.

// A model's embeddings or head, which its weights will still hand out.
HostTensor peek_table(ModelSpec& model, const char* module);

// Gives the base's tables that many rows, as resize_token_embeddings() does before PEFT loads such an
// adapter. The adapter's rows for single tokens become whole frozen tables.
void fit_tables(ModelSpec& model, int64_t vocabulary);

}  // namespace temper
