#include "models/language/decoder.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoints/weights.h"
#include "models/blocks/per_layer_inputs.h"
#include "models/language/host_table.h"
#include "nn/functional.h"
#include "nn/linear.h"

namespace temper {
namespace {

// Kernels use ids as addresses, so none may lie outside the embedding table.
void check_ids(const std::vector<int32_t>& ids, int64_t vocabulary) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocabulary)
      fail("the tokenizer gives token {}, but the model's vocab_size is {}", id, vocabulary);
  }
}

}  // namespace

Decoder::Tables::Tables(const WeightLoader& load, const DecoderConfig& config)
    : embedding{kEmbeddingModule, config.vocabulary, config.width},
      head{kHeadModule, config.vocabulary, config.width} {
  const auto on_device = [&](const HostTensor& stored) {
    Tensor tensor = load.backend.load_weight(stored);
    release_pages(stored);
    return tensor;
  };
  const HostTensor stored = load.take(embedding.name + ".weight", {config.vocabulary, config.width});
  head.weight = on_device(config.tied_embeddings ? stored : load.take(head.name + ".weight", stored.shape));
  if (config.tied_embeddings) {
    embedding.weight = head.weight;
  } else if (load.placement.embedding_on_host) {
    host_embedding = stored;
  } else {
    embedding.weight = on_device(stored);
  }
  if (config.per_layer_width == 0) return;
  const Module table = per_layer_table_of(config);
  per_layer = load.backend.counting_only() ? HostTensor{.shape = table.shape()}
                                           : load.weights.take(table.weight_name(), table.shape());
}

Decoder::Decoder(Backend& backend, const DecoderConfig& config, Weights& weights, const Placement& placement)
    : Decoder({backend, weights, placement, backend.activation_type() == DType::kBF16 && !placement.quantize},
              config) {}

Decoder::Decoder(const WeightLoader& load, const DecoderConfig& config)
    : config_(config),
      tables_(load, config),
      stack_(load, layers_of(config)),
      final_norm_(load.norm(final_norm_of(config)).weight),
      uploader_(load.backend, stack_.layers()) {
  if (!load.backend.counting_only()) load.weights.finish();
}

// Of files, only the rows in use of a separate embedding table are read.
int64_t Decoder::mapped_bytes(bool in_files) const {
  if (!backend().maps_weights()) return 0;
  return tables_.head.weight.extent() +
         (in_files || config_.tied_embeddings ? 0 : tables_.embedding.weight.extent()) +
         stack_.mapped_bytes();
}

void Decoder::add_adapter(Adapter adapter, bool trained) {
  adapter.multimodal = config_.has_multimodal_paths();
  adapter.may_be_multimodal = !config_.family.multimodal_type.empty();
  stack_.add_adapter(LoraSet(backend(), stack_.linears(), std::move(adapter), trained,
                             {&tables_.embedding, &tables_.head}, config_.tied_embeddings,
                             projections_of(blocks_of(stack_.layers()))));
}

const LoraSet& Decoder::adapter() const {
  TEMPER_ASSERT(stack_.adapter_in_use() != nullptr);
  return *stack_.adapter_in_use();
}

DeviceBatch Decoder::upload(const TokenBatch& batch, int64_t capacity, const RowBounds& bounds) const {
  check_ids(batch.ids, config_.vocabulary);
  check_ids(batch.labels, config_.vocabulary);
  DeviceBatch uploaded = uploader_.upload(batch, capacity, bounds);
  nn::Tape tape = make_tape(capacity, false);
  if (!tables_.embedding.in_use().working)
    uploaded.embedded = look_up_on_host(tape, tables_.host_embedding, batch.ids, embedding_scale());
  if (config_.per_layer_width > 0) {
    check_ids(batch.ids, config_.per_layer_vocabulary);
    uploaded.per_layer = look_up_on_host(tape, tables_.per_layer, batch.ids);
  }
  return uploaded;
}

Streams Decoder::embed(nn::Tape& tape, const Tensor& ids, Tensor embedded, Tensor per_layer) const {
  Streams streams(per_layer ? kPerLayerStream + 1 : 1);
  streams[0].branch = embedded ? nn::Var{std::move(embedded)}
                               : nn::embed(tape, tables_.embedding.in_use(), ids, embedding_scale());
  if (per_layer) streams[kPerLayerStream].branch = {std::move(per_layer)};
  return streams;
}

nn::Var Decoder::hidden_states(nn::Tape& tape, DeviceBatch batch, const Recomputation& recomputation) const {
  Streams streams =
      embed(tape, batch.ids, std::exchange(batch.embedded, {}), std::exchange(batch.per_layer, {}));
  streams = stack_.forward(tape, std::make_shared<TokenPass>(batch.pass), std::move(streams), recomputation);
  const nn::Var normed = streams.front().rms_norm(tape, final_norm_, config_.stream_epsilon()).out;
  return batch.pass.tail.pass ? normed : nn::gather_rows(tape, normed, batch.pass.tail.outputs);
}

Tensor Decoder::next_logits(const DeviceBatch& batch, int64_t capacity, const SequenceCache& cache,
                            Tensor place) const {
  nn::Tape tape = make_tape(capacity, false);
  const auto pass = std::make_shared<TokenPass>(batch.pass);
  pass->states = &cache.states();
  Tensor x = stack_.forward(tape, pass, embed(tape, batch.ids, batch.embedded, batch.per_layer))
                 .front()
                 .sum(tape)
                 .value;
  if (!batch.outputs) return {};

  if (x.rows > 1 || batch.outputs.cols > 1) x = nn::RowIndex{batch.outputs}.gather(tape, x);
  if (!place) place = backend().scratch(DType::kF32, x.rows, config_.vocabulary);
  const nn::Linear to_logits{.projections = {{kHeadModule, head().working, {0, config_.vocabulary}}},
                             .keeps_precision = true};
  nn::ActivationLayout layout = tape.layout();
  layout.decode_ahead = false;  // the head is too large for that
  nn::Tape last(backend(), layout, false);
  nn::project(last, to_logits, x,
              {.norm_weight = final_norm_, .epsilon = config_.stream_epsilon(), .out = place});
  if (config_.logit_cap > 0) tape.run(ops::ScaleBiasCap{.x = place, .soft_cap = config_.logit_cap});
  return place;
}

}  // namespace temper
