#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu_target.h"
#include "base/random.h"
#include "quant/random_matrix.h"
#include "quant/type_choices.h"
#include "support/support.h"

// A server answers each request as it would alone, so these compare bits.
namespace temper {
namespace {

using enum DType;

class CpuGeneration : public OnEachCpuTarget {
 protected:
  std::vector<float> noise(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = random.symmetric(1);
    return values;
  }

  Tensor random_matrix(int64_t rows, int64_t cols) {
    Tensor tensor = one->allocate(kF32, rows, cols);
    one->write(tensor, noise(rows * cols));
    return tensor;
  }

  Tensor random_weight(DType type, int64_t rows, int64_t cols) {
    if (is_quantized(type)) return one->load_weight(random_quantized(type, rows, cols, random));
    const std::vector<float> values = noise(rows * cols);
    Tensor weight = one->allocate(type, rows, cols);
    if (type != kF16) {
      one->write(weight, values);
      return weight;
    }
    std::vector<uint16_t> halves(values.size());
    std::transform(values.begin(), values.end(), halves.begin(), float_to_f16);
    one->write(weight, kF16, halves.data());
    return weight;
  }

  Tensor index_row(const std::vector<int32_t>& values) {
    Tensor tensor = one->allocate(kI32, 1, std::ssize(values));
    one->write(tensor, values);
    return tensor;
  }

  bool same_bits(const Tensor& a, const Tensor& b) {
    const std::vector<float> left = one->read_floats(a), right = one->read_floats(b);
    return std::isfinite(std::accumulate(left.begin(), left.end(), 0.0F)) && left.size() == right.size() &&
           std::memcmp(left.data(), right.data(), left.size() * sizeof(float)) == 0;
  }

  // Runs the whole op on several threads, and then runs of its rows on one.
  void expect_rows_as_alone(const ops::Project& op) {
    several->run(op);
    for (const int64_t count : {1, 3, 4, 7}) {
      const int64_t first = op.x.rows - count - count % 3;
      ops::Project part = op;
      for (Tensor* tensor : {&part.x, &part.lora_down, &part.addend}) {
        if (*tensor) *tensor = tensor->slice_rows(first, count);
      }
      part.out = one->allocate(kF32, count, op.out.cols);
      one->run(part);
      EXPECT_TRUE(same_bits(part.out, op.out.slice_rows(first, count)))
          << op.weights[0].describe() << ", " << count << " rows";
    }
  }

  Random random{1};
  // They share the host's memory, so either can use the other's tensors.
  std::unique_ptr<Backend> one = open_cpu(1), several = open_cpu(3);
};

INSTANTIATE_TEST_SUITE_P(Each, CpuGeneration, cpu_targets(), cpu_target_name);

TEST_P(CpuGeneration, ProjectGivesARowTheSameBitsInAnyCompany) {
  constexpr int64_t kRows = 26, kIn = 1792;  // more than one part of a sum
  const Tensor x = random_matrix(kRows, kIn), norm = random_matrix(1, kIn), t = random_matrix(kRows, 16);
  const Tensor plain = random_weight(kBF16, 5, kIn);
  for (const DType type : types_where([](DType t) { return is_float(t) || is_quantized(t); })) {
    const Tensor weight = random_weight(type, 70, kIn);
    expect_rows_as_alone({.x = x,
                          .norm_weight = norm,
                          .weights = {weight, plain},
                          .lora_down = t,
                          .lora_b = {random_matrix(70, 16)},
                          .bias = random_matrix(1, 75),
                          .addend = random_matrix(kRows, 75),
                          .out = random_matrix(kRows, 75),
                          .lora_scale = 0.3F});
    expect_rows_as_alone(
        {.x = x, .weights = {weight}, .out = random_matrix(kRows, 35), .gate = ops::Activation::kGeluTanh});
  }
}

TEST_P(CpuGeneration, ProjectGivesTheSameBitsInALongPromptAndAtOddWidths) {
  for (const auto& [type, in] :
       {std::pair{kQ80, 32}, {kBF16, 37}, {kNF4, 40}, {kInt8, 48}, {kFp8, 144}, {kQ51, 288}}) {
    expect_rows_as_alone({.x = random_matrix(790, in),
                          .weights = {random_weight(type, 67, in)},
                          .out = one->allocate(kF32, 790, 67)});
  }
}

TEST_P(CpuGeneration, RoundingToBytesDoesNotHideAValueThatIsNotFinite) {
  for (const float bad : {NAN, INFINITY}) {
    std::vector<float> values = noise(2 * 64);
    values[37] = bad;
    const Tensor x = one->allocate(kF32, 2, 64), out = one->allocate(kF32, 2, 1);
    one->write(x, values);
    one->run(ops::Project{.x = x, .weights = {random_weight(kQ40, 1, 64)}, .out = out});
    EXPECT_FALSE(std::isfinite(one->read_floats(out)[0]));
    EXPECT_TRUE(std::isfinite(one->read_floats(out)[1]));
  }
}

TEST_P(CpuGeneration, CachedAttentionGivesTheSameBitsInAnyCompanyAndAnyPlace) {
  constexpr int32_t kKeys = 640, kQueries = 40, kSize = 24, kMovedTo = 13;
  const Tensor keys = random_matrix(kKeys, 2 * kSize), values = random_matrix(kKeys, 2 * kSize);
  const Tensor moved_keys = random_matrix(kKeys + kMovedTo, 2 * kSize),
               moved_values = random_matrix(kKeys + kMovedTo, 2 * kSize);
  for (const auto& [heads, window] : {std::pair{2, kKeys}, {6, 590}, {12, 7}}) {
    std::vector<int32_t> begins(kQueries), ends(kQueries);
    for (int32_t i = 0; i < kQueries; ++i) {
      ends[i] = i < 3 ? 50 - i : kKeys - kQueries + i + 1;  // three from elsewhere, then a prompt
      begins[i] = std::max(0, ends[i] - window + (i % 6 == 0 ? 5 : 0));  // which may also fall
    }
    const Tensor q = random_matrix(kQueries, heads * kSize), out = random_matrix(q.rows, q.cols);
    several->run(
        ops::CachedAttention{q, keys, values, index_row(begins), index_row(ends), out, kSize, 0.7F, 5});
    for (int32_t i = 1; i < kQueries; i += 6) {
      const int32_t count = ends[i] - begins[i];
      one->run(ops::Copy{keys.slice_rows(begins[i], count), moved_keys.slice_rows(kMovedTo, count)});
      one->run(ops::Copy{values.slice_rows(begins[i], count), moved_values.slice_rows(kMovedTo, count)});
      for (Backend* backend : {one.get(), several.get()}) {
        const Tensor alone = one->allocate(kF32, 1, q.cols);
        backend->run(ops::CachedAttention{q.slice_rows(i, 1), moved_keys, moved_values, index_row({kMovedTo}),
                                          index_row({kMovedTo + count}), alone, kSize, 0.7F, 5});
        EXPECT_TRUE(same_bits(alone, out.slice_rows(i, 1))) << heads << " heads, query " << i;
      }
    }
  }
}

}  // namespace
}  // namespace temper
