// A new kind of block, and a family made with it, need nothing in the engine or the decoder.

#include "backend/cpu/cpu_backend.h"
#include "infer/predict.h"
#include "infer/prompts.h"
#include "models/language/dense_layer.h"
#include "train/small_model.h"

namespace temper {
namespace {

// h = h / 2 + x, which then stands for x. It computes on the host.
class LeakySum final : public TokenBlock {
 public:
  explicit LeakySum(int64_t width) : width_(width) {}

  StateSpec state() const override { return {.per_sequence = {width_}}; }

 private:
  void step(Backend& backend, const Tensor& x, const Tensor& h) const {
    std::vector<float> values = backend.read_floats(x);
    const std::vector<float> before = backend.read_floats(h);
    for (int64_t i = 0; i < width_; ++i) values[i] += before[i] / 2;
    backend.write(x, values);
    backend.write(h, values);
  }

  // For one sequence.
  void train(nn::Tape& tape, const BlockWeights& /*weights*/, const TokenPass& /*pass*/, Streams& streams,
             nn::Result /*result*/) const override {
    streams[0] = {streams[0].sum(tape)};
    const Tensor& x = streams[0].branch.value;
    for (int64_t i = 1; i < x.rows; ++i) {
      const Tensor h = tape.activation(1, width_);
      tape.run(ops::Copy{x.slice_rows(i - 1, 1), h});
      step(tape.backend(), x.slice_rows(i, 1), h);
    }
  }

  void decode(nn::Tape& tape, const BlockWeights& /*weights*/, const TokenPass& pass, const BlockState& state,
              Streams& streams) const override {
    const Tensor& x = streams[0].branch.value;
    std::vector<int32_t> rows(x.rows);
    tape.backend().read(pass.sequence_rows, DType::kI32, rows.data());
    for (int64_t i = 0; i < x.rows; ++i)
      step(tape.backend(), x.slice_rows(i, 1), state.per_sequence[0].slice_rows(rows[i], 1));
  }

  int64_t width_;
};

// The layers differ in their head size and their window.
DecoderConfig mixed_config(bool recurrent) {
  DecoderConfig config = small_config(3);
  config.vocabulary = kTinyVocabulary;
  config.make_layer = [recurrent](DecoderConfig own, int64_t index) {
    own.head_size = 8 << index;
    own.window = 5 * index;
    own.windowed.assign(own.layers, index > 0);
    Layer layer = DenseLayer(own, index).blocks();
    if (recurrent) layer.push_back(std::make_shared<LeakySum>(own.width));
    return layer;
  };
  return config;
}

class MixedLayers : public ::testing::TestWithParam<bool> {
 protected:
  // By training's pass, which knows no cache.
  std::vector<float> plain_logprobs(const Ids& tokens) {
    TokenBatch batch;
    batch.add_sequence(tokens);
    batch.outputs = {static_cast<int32_t>(tokens.size() - 1)};
    std::vector<float> logits = read_logits(model, batch);
    double total = 0;
    for (const float logit : logits) total += std::exp(logit);
    for (float& logit : logits) logit -= static_cast<float>(std::log(total));
    return logits;
  }

  std::unique_ptr<Backend> cpu = open_cpu(1);
  Decoder model{*cpu, mixed_config(GetParam()), *random_weights(1)};
};

TEST_P(MixedLayers, RequestsSideBySideMatchWholePassesAndReuseOnlyWhatTheStateAllows) {
  // All prompts start alike.
  Engine engine(model, nullptr, {.context = 48, .cache_tokens = 100, .streams = 2, .chunk = 7});
  std::map<RequestId, Ids> prompts;
  for (const int64_t length : {20, 26, 33, 12}) {
    const Ids prompt = some_tokens(length);
    prompts[engine.add({.prompt = prompt, .max_tokens = 6, .sampling = {.temperature = 0}, .logprobs = 1})] =
        prompt;
  }
  std::map<RequestId, GenerationEvent> replies;
  while (!engine.idle()) {
    for (const GenerationEvent& event : engine.step()) append(replies[event.request], event);
  }
  int64_t reused = 0;
  for (auto& [id, tokens] : prompts) {
    const GenerationEvent& reply = replies.at(id);
    reused += reply.counts.reused;
    for (size_t i = 0; i < reply.ids.size(); ++i) {
      EXPECT_NEAR(reply.logprobs[i].chosen.logprob, plain_logprobs(tokens)[reply.ids[i]], 1e-5);
      tokens.push_back(reply.ids[i]);
    }
  }
  EXPECT_EQ(reused == 0, GetParam());
}

INSTANTIATE_TEST_SUITE_P(Recurrent, MixedLayers, ::testing::Bool());

}  // namespace
}  // namespace temper
