#include "models/language/files/model_source.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "checkpoints/weights.h"
#include "models/language/decoder_config.h"

namespace temper {
namespace {

// Weights that give one tensor again, which was taken from them early.
class PeekedWeights final : public Weights {
 public:
  PeekedWeights(std::string name, HostTensor tensor, std::unique_ptr<Weights> rest)
      : name_(std::move(name)), tensor_(std::move(tensor)), rest_(std::move(rest)) {}

  bool has(const std::string& name) const override { return rest_->has(name); }
  DType type_of(const std::string& name) const override {
    return name == name_ ? tensor_.type : rest_->type_of(name);
  }
  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    return name == name_ ? std::exchange(tensor_, {tensor_.type}) : rest_->take(name, shape);
  }
  void finish() override { rest_->finish(); }

 private:
  std::string name_;
  HostTensor tensor_;
  std::unique_ptr<Weights> rest_;
};

// Added rows are the mean of the others, which is the centre of Transformers' random ones.
std::vector<float> resized_rows(const HostTensor& table, int64_t rows) {
  const int64_t width = table.shape[1];
  const int64_t kept = std::min(rows, table.shape[0]);
  std::vector<float> values(rows * width);
  decode_rows(table, 0, kept, values.data());
  std::vector<double> sums(width);
  for (int64_t i = 0; kept < rows && i < kept * width; ++i) sums[i % width] += values[i];
  for (int64_t i = kept * width; i < rows * width; ++i)
    values[i] = static_cast<float>(sums[i % width] / static_cast<double>(kept));
  return values;
}

// In the type of `like`, or in f32 if that is quantised.
HostTensor table_like(const std::vector<float>& values, const HostTensor& like) {
  HostTensor table{is_float(like.type) ? like.type : DType::kF32,
                   {std::ssize(values) / like.shape[1], like.shape[1]}};
  convert(DType::kF32, values.data(), table.type, table.allocate(), table.count());
  return table;
}

// Rows that the adapter lacks were random in its training, and cannot be had again.
void require_new_rows(const Adapter& adapter, const DecoderConfig& config, int64_t rows) {
  for (const char* module : {kEmbeddingModule, kHeadModule}) {
    const std::string key = whole_module_key(module);
    const bool is_shared =
        module == std::string_view(kHeadModule) && config.tied_embeddings && adapter.ties_whole_modules;
    if (adapter.tensors.contains(key)) {
      stored_weights(adapter.tensors, adapter.source)->take(key, {rows, config.width});
    } else if (rows > config.vocabulary && !is_shared) {
      fail(
          "{}: the adapter has {} tokens and its base {}, but it lacks their rows of {}; save it with "
          "save_embedding_layers=True",
          adapter.source, rows, config.vocabulary, module);
    }
  }
}

void resize_tables(ModelSpec& model, int64_t rows) {
  DecoderConfig& config = model.config;
  for (const char* module : {kEmbeddingModule, kHeadModule}) {
    if (module == std::string_view(kHeadModule) && config.tied_embeddings) continue;
    const std::string name = std::string(module) + ".weight";
    HostTensor table = model.weights->take(name, {config.vocabulary, config.width});
    if (rows > config.vocabulary) table = table_like(resized_rows(table, rows), table);
    table.shape[0] = rows;  // a table's rows lie one after the other in every type
    model.weights = std::make_unique<PeekedWeights>(name, table, std::move(model.weights));
  }
  config.vocabulary = rows;
}

void replace_token_rows(ModelSpec& model, Adapter& adapter, const char* module) {
  const std::vector<int64_t>& ids = adapter.token_rows.at(module);
  const DecoderConfig& config = model.config;
  const auto stored = stored_weights(adapter.tensors, adapter.source);
  const HostTensor rows = stored->take(token_rows_key(module), {std::ssize(ids), config.width});
  const HostTensor table = adapter.whole_modules.contains(module)
                               ? stored->take(whole_module_key(module), {config.vocabulary, config.width})
                               : peek_table(model, module);
  std::vector<float> values = resized_rows(table, config.vocabulary);
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] >= config.vocabulary) {
      fail(
          "{}: trainable_token_indices has the token {}, but the model has {}; save the adapter with "
          "save_embedding_layers=True",
          adapter.source, ids[i], config.vocabulary);
    }
    decode_rows(rows, i, 1, &values[ids[i] * config.width]);
  }
  adapter.tensors.erase(token_rows_key(module));
  adapter.tensors[whole_module_key(module)] = table_like(values, table);
  adapter.whole_modules.insert(module);
  adapter.frozen_modules.insert(module);
}

// A tied head shares the embeddings' rows, unless it has others or is trained whole.
void replace_token_rows(ModelSpec& model, Adapter& adapter) {
  const auto& rows = adapter.token_rows;
  const bool shared = model.config.tied_embeddings && rows.contains(kEmbeddingModule) &&
                      adapter.whole_modules == adapter.frozen_modules &&
                      (!rows.contains(kHeadModule) || rows.at(kHeadModule) == rows.at(kEmbeddingModule));
  if (rows.contains(kEmbeddingModule)) replace_token_rows(model, adapter, kEmbeddingModule);
  if (rows.contains(kHeadModule) && !shared) replace_token_rows(model, adapter, kHeadModule);
  adapter.ties_whole_modules = shared;
  if (!shared) return;
  adapter.tensors.erase(token_rows_key(kHeadModule));
  adapter.tensors[whole_module_key(kHeadModule)] = adapter.tensors.at(whole_module_key(kEmbeddingModule));
  adapter.whole_modules = adapter.frozen_modules = {kEmbeddingModule, kHeadModule};
}

}  // namespace

HostTensor peek_table(ModelSpec& model, const char* module) {
  const std::string name = std::string(model.config.tied_embeddings ? kEmbeddingModule : module) + ".weight";
  HostTensor table = model.weights->take(name, {model.config.vocabulary, model.config.width});
  model.weights = std::make_unique<PeekedWeights>(name, table, std::move(model.weights));
  return table;
}

void fit_tables(ModelSpec& model, int64_t vocabulary) {
  if (vocabulary != model.config.vocabulary) {
    if (model.adapter) {
      require_new_rows(*model.adapter, model.config, vocabulary);
      inform("The vocabulary is the adapter's, of {} tokens; the base has {}", vocabulary,
             model.config.vocabulary);
    }
    resize_tables(model, vocabulary);
  }
  if (model.adapter && !model.adapter->token_rows.empty()) replace_token_rows(model, *model.adapter);
}

}  // namespace temper
