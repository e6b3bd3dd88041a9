#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backend/gpu/launchers/launcher.h"

// The first run on a chip times the few shapes of its main kernels, and the choices are kept on disk beside
// the kernels. A shape that is seen not to give the default's result is never chosen.
namespace temper::gpu {

constexpr size_t kMostShapes = 3;  // of any kernel

// Lays out the tensors of a problem that is only timed. They have no memory until then.
class Problem {
 public:
  // Random values from 1/2 to 1 in size, or any codes. Inputs overlap.
  Tensor input(DType type, int64_t rows, int64_t cols);
  Tensor integers(const std::vector<int32_t>& values);
  Tensor output(DType type, int64_t rows, int64_t cols);

  int64_t input_bytes() const { return input_bytes_; }
  const std::vector<int32_t>& all_integers() const { return integers_; }
  int64_t output_bytes() const { return output_bytes_; }

 private:
  int64_t input_bytes_ = 0;
  std::vector<int32_t> integers_;
  int64_t output_bytes_ = 0;
};

struct Contest {
  std::string name;
  size_t shapes;
  // Makes the one launch that is timed, the same problem for every shape. It must not write to scratch.
  std::function<void(Queue&, Problem&, size_t shape)> launch;
  // If not 0, the results are f32, and may differ by this share of the largest. Otherwise they must be the
  // same bits.
  float tolerance = 0;
};

// The shape that wins the contest of this name, which is among `contests`. If it has yet to be held, all of
// them are, so that their kernels compile side by side. That takes up to 64 MB. TEMPER_TUNE=0 makes it the
// default.
size_t tuned_shape(Gpu& gpu, const std::string& name, const std::function<std::vector<Contest>()>& contests);

// Which of `count` shapes the queue or the environment variable asks for, if there is a choice. A kernel with
// two takes its second for the third.
std::optional<size_t> forced_shape(const Queue& queue, const char* variable, size_t count);

}  // namespace temper::gpu
