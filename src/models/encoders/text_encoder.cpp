#include "models/encoders/text_encoder.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "checkpoints/matrix_rows.h"
#include "quant/finite.h"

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

int64_t longest_of(std::span<const TokenIds> sequences) {
  size_t longest = 0;
  for (const TokenIds& ids : sequences) longest = std::max(longest, ids.size());
  return static_cast<int64_t>(longest);
}

HostTensor read_states(Backend& backend, const Tensor& states) {
  auto bytes = std::make_shared<std::vector<char>>(states.rows * states.cols * size_of(states.type));
  backend.read(states, states.type, bytes->data());
  return {states.type, {states.rows, states.cols}, bytes->data(), bytes};
}

}  // namespace

std::vector<float> TextEncoder::embed(const TokenIds& ids) const {
  const int64_t width = token_table_.shape[1];
  std::vector<float> rows(ids.size() * width);
  std::vector<float> position(width);
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    float* row = &rows[i * width];
    decode_rows(token_table_, ids[i], 1, row);
    if (position_table_.data == nullptr) continue;
    decode_rows(position_table_, i, 1, position.data());
    for (int64_t j = 0; j < width; ++j) row[j] += position[j];
  }
  return rows;
}

std::vector<Tensor> TextEncoder::encode_group(Backend& backend, const LayerLoader& load,
                                              std::span<const TokenIds> group) const {
  int64_t rows = 0;
  for (const TokenIds& ids : group) rows += std::ssize(ids);
  const Tensor room = backend.allocate(backend.activation_type(), rows, token_table_.shape[1]);
  std::vector<Tensor> states;
  std::set<int64_t> lengths;
  rows = 0;
  for (const TokenIds& ids : group) {
    states.push_back(room.slice_rows(rows, std::ssize(ids)));
    backend.write(states.back(), embed(ids));
    lengths.insert(std::ssize(ids));
    rows += std::ssize(ids);
  }
  const Stopwatch stopwatch;
  for (int64_t index = 0; index < layers_; ++index) {
    const Layer layer = load(index);
    const auto advance = [&](const Tensor& x) {
      nn::Tape tape(backend, {.capacity = x.rows, .decode_ahead = backend.has_matmul_library()}, false);
      tape.run(ops::Copy{layer(tape, x), x});
    };
    backend.prepare([&] {
      for (const int64_t length : lengths) advance(room.slice_rows(0, length));
    });
    for (const Tensor& x : states) advance(x);
    backend.wait();
    for (const auto& [name, tensor] : tensors_) release_pages(tensor);
    if (stopwatch.seconds() > 2) {
      show_progress(fmt::format("{}: layer {} of {} for {} prompts", folder_.filename().string(), index + 1,
                                layers_, group.size()),
                    index + 1 == layers_);
    }
  }
  return states;
}

void TextEncoder::encode(Backend& backend, std::span<const TokenIds> sequences,
                         const std::function<void(size_t, HostTensor)>& take) const {
  if (sequences.empty()) return;
  for (const TokenIds& ids : sequences) {
    if (ids.empty()) fail("{}: a prompt comes to no tokens at all", folder_.string());
    if (const int32_t id = *std::max_element(ids.begin(), ids.end()); id >= token_table_.shape[0]) {
      fail("{}: the tokenizer gives token {}, but the model's vocab_size is {}", folder_.string(), id,
           token_table_.shape[0]);
    }
  }
  const LayerLoader load = start(backend, longest_of(sequences));
  const int64_t row_bytes = token_table_.shape[1] * size_of(backend.activation_type());
  for (size_t done = 0; done < sequences.size();) {
    const auto rest = sequences.subspan(done);
    for (const Tensor& states : encode_group(backend, load, rest.first(group_size(rest, row_bytes)))) {
      HostTensor result = read_states(backend, states);
      const std::vector<float> values = result.to_floats();
      if (!all_finite(values))
        fail("{}: the text encoder gives values that are not finite; its weights may be damaged",
             folder_.string());
      take(done++, std::move(result));
    }
  }
}

Tensor load_vector(Backend& backend, const HostTensor& values) {
  Tensor tensor = backend.allocate(DType::kF32, 1, values.count());
  backend.write(tensor, values.type, values.data);
  return tensor;
}

Tensor load_integers(Backend& backend, int64_t count, const std::function<int64_t(int64_t)>& value_at) {
  std::vector<int32_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>(value_at(i));
  Tensor tensor = backend.allocate(DType::kI32, 1, count);
  backend.write(tensor, values);
  return tensor;
}

Tensor apply_linear(nn::Tape& tape, const Tensor& x, const Tensor& weight, const Tensor& bias,
                    const Tensor& addend) {
  Tensor y = tape.activation(x.rows, weight.rows);
  tape.run(ops::Matmul{.a = x, .b = weight, .out = y, .addend = addend});
  if (bias) tape.run(ops::ScaleBiasCap{y, bias});
  return y;
}

}  // namespace temper
