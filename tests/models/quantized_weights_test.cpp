#include "checkpoints/weights.h"
#include "support/support.h"

namespace temper {
namespace {

// A weight of a fixture: its parts, and the values that the format's own library decodes.
struct StoredExample {
  StoredExample(const TensorMap& tensors, const std::string& module, std::string weight)
      : name(std::move(weight)), wanted(tensors.at(module + ".values")) {
    for (const auto& [key, tensor] : tensors) {
      if (key.starts_with(module) && !key.ends_with(".values")) parts[key] = tensor;
    }
  }

  HostTensor take(const TensorMap& from) const {
    const auto weights = stored_weights(from, "folder");
    const DType promised = weights->type_of(name);
    HostTensor matrix = weights->take(name, wanted.shape);
    EXPECT_EQ(matrix.type, promised);
    weights->finish();
    return matrix;
  }

  void expect_exact(DType type) const {
    SCOPED_TRACE(name);
    const HostTensor matrix = take(parts);
    EXPECT_EQ(name_of(matrix.type), name_of(type));
    EXPECT_EQ(matrix.shape,
              is_float(type) ? wanted.shape : std::vector({wanted.rows(), wanted.shape.back()}));
    EXPECT_TRUE(decoded(matrix).to_floats() == wanted.to_floats());
  }

  std::string refusal(const TensorMap& from) const {
    std::string message = error_of([&] { take(from); });
    EXPECT_THAT(message, ::testing::StartsWith("folder: "));
    return message;
  }

  // Each part in turn is left out, cut short, or given another type.
  void expect_damage_named() const {
    for (const auto& [key, part] : parts) {
      SCOPED_TRACE(key);
      TensorMap damaged = parts;
      --damaged.at(key).shape.back();
      EXPECT_THAT(refusal(damaged), HasSubstr(key));
      damaged.at(key) = {DType::kI32, {1}, part.data};
      EXPECT_THAT(refusal(damaged), HasSubstr(key));
      damaged.erase(key);
      EXPECT_THAT(refusal(damaged), HasSubstr(key + " is missing"));
    }
  }

  TensorMap filled(const std::string& key, char byte) const {
    TensorMap changed = parts;
    std::fill_n(changed.at(key).allocate(), parts.at(key).bytes(), byte);
    return changed;
  }

  std::string name;
  HostTensor wanted;
  TensorMap parts;
};

TEST(Mxfp4Checkpoint, ExpertsAreOneMatrixWithTransformersValues) {
  const StoredExample experts(read_safetensors(fixture("quantized/mxfp4.safetensors")), "w", "w");
  experts.expect_exact(DType::kMxfp4);
  experts.expect_damage_named();
  EXPECT_THAT(experts.refusal(experts.filled("w_scales", '\xff')), HasSubstr("w_scales should hold finite"));

  EXPECT_TRUE(has_repacked_weights(experts.parts));
  EXPECT_FALSE(has_repacked_weights({{"w", experts.wanted}}));
  const auto weights = stored_weights(experts.parts, "folder");
  EXPECT_TRUE(weights->has("w"));
  EXPECT_FALSE(weights->has("v"));
  EXPECT_THAT(error_of([&] { weights->take("w", {2, 3, 72}); }), HasSubstr("rows of 72 values"));
  weights->take("w", {2, 3, 64});
  EXPECT_TRUE(weights->has("w"));
}

TEST(RandomWeights, AQuantisedStackIsOneMatrix) {
  const auto weights = random_weights(0, {{"experts", DType::kMxfp4}});
  EXPECT_THAT(weights->take("experts", {2, 3, 64}).shape, ElementsAre(6, 64));
  EXPECT_THAT(weights->take("others", {2, 3, 64}).shape, ElementsAre(2, 3, 64));
}

}  // namespace
}  // namespace temper
