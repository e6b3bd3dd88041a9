#include "models/encoders/text_encoder.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "checkpoints/weights.h"
#include "models/blocks/batch_uploader.h"
#include "models/layer_stack.h"
#include "quant/host_tensor.h"

namespace temper {
namespace {

// The weights are read once for each group, whose states wait on the device: 64 prompts for T5-XXL on a GPU.
constexpr int64_t kGroupBytes = 256 * kMiB;
constexpr size_t kGroupSequences = 256;

size_t group_size(std::span<const TokenIds> sequences, int64_t row_bytes) {
  size_t count = 0;
  for (int64_t bytes = 0; count < std::min(sequences.size(), kGroupSequences); ++count) {
    bytes += std::ssize(sequences[count]) * row_bytes;
    if (count > 0 && bytes > kGroupBytes) break;
  }
  return count;
}

std::vector<float> embeddings_of(const TextEncoder& model, const TokenIds& ids) {
  const int64_t width = model.token_table.shape[1];
  std::vector<float> rows(ids.size() * width);
  std::vector<float> position(width);
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    float* row = &rows[i * width];
    decode_rows(model.token_table, ids[i], 1, row);
    if (model.position_table.data == nullptr) continue;
    decode_rows(model.position_table, i, 1, position.data());
    for (int64_t j = 0; j < width; ++j) row[j] += position[j];
  }
  return rows;
}

std::vector<Tensor> encode_group(Backend& backend, const TextEncoder& model, const BatchUploader& uploader,
                                 const std::vector<Tensor>& score_biases, std::span<const TokenIds> group) {
  int64_t rows = 0;
  for (const TokenIds& ids : group) rows += std::ssize(ids);
  const Tensor room = backend.allocate(backend.activation_type(), rows, model.token_table.shape[1]);
  std::vector<Tensor> states;
  std::set<int64_t> lengths;
  rows = 0;
  for (const TokenIds& ids : group) {
    states.push_back(room.slice_rows(rows, std::ssize(ids)));
    backend.write(states.back(), embeddings_of(model, ids));
    lengths.insert(std::ssize(ids));
    rows += std::ssize(ids);
  }
  const Stopwatch stopwatch;
  for (size_t index = 0; index < model.layers.size(); ++index) {
    const auto weights = stored_weights(model.tensors, model.folder);
    const LayerStack layer({backend, *weights}, {model.layers[index]});
    const auto advance = [&](const Tensor& x) {
      TokenBatch batch;
      batch.add_sequence(TokenIds(x.rows));
      const auto pass = std::make_shared<TokenPass>(uploader.upload(batch, x.rows).pass);
      pass->score_biases = score_biases;
      nn::Tape tape = layer.make_tape(x.rows, false);
      tape.run(ops::Copy{layer.forward(tape, pass, {Residual{{x}}}).front().sum(tape).value, x});
    };
    backend.prepare([&] {
      for (const int64_t length : lengths) advance(room.slice_rows(0, length));
    });
    for (const Tensor& x : states) advance(x);
    backend.wait();
    for (const auto& [name, tensor] : model.tensors) release_pages(tensor);
    if (stopwatch.seconds() > 2) {
      show_progress(fmt::format("{}: layer {} of {} for {} prompts", model.folder.filename(), index + 1,
                                model.layers.size(), group.size()),
                    index + 1 == model.layers.size());
    }
  }
  return states;
}

}  // namespace

void TextEncoder::encode(Backend& backend, std::span<const TokenIds> sequences,
                         const std::function<void(size_t, HostTensor)>& take) const {
  if (sequences.empty()) return;
  for (const TokenIds& ids : sequences) {
    if (ids.empty()) fail("{}: a prompt comes to no tokens at all", folder);
    if (const int32_t id = *std::max_element(ids.begin(), ids.end()); id >= token_table.shape[0]) {
      fail("{}: the tokenizer gives token {}, but the model's vocab_size is {}", folder, id,
           token_table.shape[0]);
    }
  }
  const int64_t longest =
      std::ssize(std::ranges::max(sequences, {}, [](const TokenIds& ids) { return ids.size(); }));
  BatchUploader uploader(backend, layers);
  uploader.allow_positions(longest);
  const std::vector<Tensor> biases =
      load_score_biases ? load_score_biases(backend, longest) : std::vector<Tensor>();
  const int64_t row_bytes = token_table.shape[1] * size_of(backend.activation_type());
  for (size_t done = 0; done < sequences.size();) {
    const auto group = sequences.subspan(done, group_size(sequences.subspan(done), row_bytes));
    for (const Tensor& states : encode_group(backend, *this, uploader, biases, group)) {
      HostTensor result = backend.read(states);
      const std::vector<float> values = result.to_floats();
      if (!all_finite(values))
        fail("{}: the text encoder gives values that are not finite; its weights may be damaged", folder);
      take(done++, std::move(result));
    }
  }
}

}  // namespace temper
