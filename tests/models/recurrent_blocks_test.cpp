// The recurrent blocks against Transformers' own layers, which took each sequence by itself.

#include "models/recurrent_layers.h"
#include "tiny_llama/tiny_llama.h"

namespace temper {
namespace {

constexpr int64_t kMixerWidth = 16;
constexpr ops::DeltaHeads kStoredHeads{2, 6, 24, 16};

// Moves value head 3 j + r to 2 r + j, as llama.cpp's converter does, in the last heads along one dimension.
void tile_heads(HostTensor& tensor, int64_t head_values, int64_t stretch) {
  const std::vector<float> grouped = tensor.to_floats();
  std::vector<float> tiled = grouped;
  for (int64_t end = stretch; end <= tensor.count(); end += stretch) {
    const int64_t first = end - 6 * head_values;
    for (int64_t head = 0; head < 6; ++head) {
      std::copy_n(&grouped[first + head * head_values], head_values,
                  &tiled[first + (head % 3 * 2 + head / 3) * head_values]);
    }
  }
  tensor = HostTensor::from_floats(tiled, tensor.shape);
}

class RecurrentBlock : public ::testing::TestWithParam<std::string> {
 protected:
  RecurrentBlock() {
    ops::DeltaHeads heads = kStoredHeads;
    if (GetParam() == "gguf_order") {
      heads.order = ops::HeadOrder::kTiled;
      for (const auto& [name, values] :
           {std::pair<std::string, int64_t>{"in_proj_qkv.weight", 16 * kMixerWidth},
            {"in_proj_z.weight", 16 * kMixerWidth},
            {"in_proj_b.weight", kMixerWidth},
            {"in_proj_a.weight", kMixerWidth},
            {"conv1d.weight", 16 * 4},
            {"A_log", 1},
            {"dt_bias", 1}})
        tile_heads(stored.at("mixer." + name), values, stored.at("mixer." + name).count());
      tile_heads(stored.at("mixer.out_proj.weight"), 16, heads.value_width());
    }
    const Layer layer{GetParam() == "short_conv"
                          ? short_conv_block(short_conv_options("", kMixerWidth))
                          : gated_delta_net_block(delta_net_options("", kMixerWidth, heads))};
    stack.emplace(WeightLoader{*backend, *stored_weights(stored, "fixture")}, std::vector<Layer>{layer});
    uploader.emplace(*backend, stack->layers());
    uploader->allow_positions(tokens);
    for (const float length : stored.at("lengths").to_floats())
      lengths.push_back(static_cast<int64_t>(length));
  }

  std::vector<float> rows_of(const char* name, const std::vector<int64_t>& rows) const {
    const std::vector<float> all = stored.at(name).to_floats();
    std::vector<float> some;
    for (const int64_t row : rows)
      some.insert(some.end(), &all[row * kMixerWidth], &all[row * kMixerWidth] + kMixerWidth);
    return some;
  }

  Tensor upload(nn::Tape& tape, const std::vector<float>& values) const {
    Tensor tensor = tape.activation(std::ssize(values) / kMixerWidth, kMixerWidth);
    backend->write(tensor, values);
    return tensor;
  }

  void prepare_and_run(const std::function<void()>& work) const {
    backend->prepare(work);
    work();
  }

  double tolerance() const { return backend->activation_type() == DType::kF32 ? 5e-6 : 0.025; }

  std::unique_ptr<Backend> backend = open_test_device();
  TensorMap stored =
      read_safetensors(fixture(GetParam() == "short_conv" ? "recurrent/short_conv.safetensors"
                                                          : "recurrent/gated_delta_net.safetensors"));
  int64_t tokens = stored.at("x").shape[0];
  std::vector<int64_t> lengths;
  std::optional<LayerStack> stack;
  std::optional<BatchUploader> uploader;
};

TEST_P(RecurrentBlock, PackedSequencesGiveTransformersResultsAndGradients) {
  TokenBatch batch;
  for (const int64_t length : lengths) batch.add_sequence(std::vector<int32_t>(length));
  std::vector<float> y, grad_x;
  prepare_and_run([&] {
    const auto pass = std::make_shared<TokenPass>(uploader->upload(batch, tokens).pass);
    nn::Tape tape = stack->make_tape(tokens, true);
    const nn::Var x = tape.result(upload(tape, stored.at("x").to_floats()), true);
    const nn::Var out = stack->forward(tape, pass, {{x}}).front().sum(tape);
    y = backend->read_floats(out.value);
    *out.gradient = upload(tape, stored.at("grad_y").to_floats());
    tape.backward();
    grad_x = backend->read_floats(*x.gradient);
  });
  EXPECT_LT(relative_error(y, stored.at("y").to_floats()), tolerance());
  EXPECT_LT(relative_error(grad_x, stored.at("grad_x").to_floats()), tolerance());
}

// Each pass has so many tokens of each sequence: a mix of decoding and of short and long pieces.
TEST_P(RecurrentBlock, SequencesContinueFromTheirRowsOfTheState) {
  const SequenceCache cache(*backend, stack->layers(), tokens, 4);
  std::vector<int64_t> done(4);
  for (const std::array<int64_t, 4>& counts :
       {std::array<int64_t, 4>{2, 0, 1, 3}, {26, 1, 1, 1}, {1, 0, 0, 1}, {1, 0, 0, 34}, {2, 0, 0, 2}}) {
    TokenBatch batch;
    std::vector<int64_t> rows;
    for (int64_t i = 0, first = 0; i < 4; first += lengths[i++]) {
      if (counts[i] > 0) batch.add_cached(std::vector<int32_t>(counts[i]), first, done[i], lengths[i], 3 - i);
      for (int64_t j = 0; j < counts[i]; ++j) rows.push_back(first + done[i]++);
    }
    std::vector<float> y;
    prepare_and_run([&] {
      const auto pass = std::make_shared<TokenPass>(uploader->upload(batch, tokens).pass);
      pass->states = &cache.states();
      nn::Tape tape = stack->make_tape(tokens, false);
      const nn::Var x{upload(tape, rows_of("x", rows))};
      y = backend->read_floats(stack->forward(tape, pass, {{x}}).front().sum(tape).value);
    });
    EXPECT_LT(relative_error(y, rows_of("y", rows)), tolerance()) << counts[0] << " and " << counts[3];
  }
  EXPECT_EQ(done, lengths);
}

INSTANTIATE_TEST_SUITE_P(Each, RecurrentBlock,
                         ::testing::Values("gated_delta_net", "gguf_order", "short_conv"),
                         [](const auto& each) { return each.param; });

TEST(RecurrentBlocks, RefuseSizesThatTheOpsCannotTake) {
  const auto refusal = [](const ops::DeltaHeads& heads) {
    return error_of([&] { gated_delta_net_block(delta_net_options("", 16, heads)); });
  };
  EXPECT_EQ(refusal({2, 3, 16, 16}),
            "mixer.in_proj_qkv: wanted 1 to 8 value heads for each key head, got 3 for 2");
  EXPECT_THAT(refusal({0, 0, 16, 16}), HasSubstr("got 0 for 0"));
  EXPECT_THAT(refusal({2, 2, 256, 16}), HasSubstr("up to 128, got keys of 256"));
  EXPECT_THAT(refusal({2, 2, 16, 12}), HasSubstr("values of 12"));
  for (const int64_t taps : {1, 5})
    EXPECT_THAT(error_of([&] { short_conv_block(short_conv_options("", 16, taps)); }),
                HasSubstr("2 to 4 taps"));
  EXPECT_THAT(error_of([&] { short_conv_block(short_conv_options("", 12)); }), HasSubstr("got 12 channels"));
}

}  // namespace
}  // namespace temper
