#include "backend/gpu/compile/tuner.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "backend/gpu/compile/kernel_cache.h"
#include "backend/gpu/gpu_backend.h"
#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/strings.h"

namespace temper::gpu {
namespace {

// A faulting kernel can take the device or the process down, so a contest is marked as begun. Ctrl-C can
// leave that mark too, so there is a second try, after which the default stands and is left to the
// self-check.
constexpr std::string_view kBegun = "begun";
constexpr double kLeastGain = 1.03;
constexpr int kRounds = 3;
// A round lasts about this long, so that a clock's steps and a launch's delay do not decide it.
constexpr double kRoundSeconds = 0.003;
constexpr int kMostLaunchesPerRound = 64;

// The memory of a Problem.
struct Buffers {
  std::shared_ptr<void> inputs, integers, outputs;
};

// The launch that a launcher makes of the problem, in one shape.
class Trial {
 public:
  Trial(const Chip& chip, const Contest& contest, size_t shape) {
    const auto keep = [this](const Dispatch& dispatch, std::span<const std::byte> params,
                             std::initializer_list<Argument> arguments) {
      if (dispatch.grid.x == 0) return;
      TEMPER_ASSERT(params_.empty());
      dispatch_ = dispatch;
      params_.assign(params.begin(), params.end());
      for (const Argument& argument : arguments) offsets_.push_back(argument.tensor->offset);
    };
    Queue queue{chip, keep};
    contest.launch(queue, problem_, shape);
  }

  const KernelSpec& kernel() const { return dispatch_.kernel; }
  const Problem& problem() const { return problem_; }

  void run(Gpu& gpu, const Buffers& buffers) const {
    std::vector<BufferView> views;
    for (const auto& [type, written] : kernel().buffers) {
      const auto& buffer = written               ? buffers.outputs
                           : type == DType::kI32 ? buffers.integers
                                                 : buffers.inputs;
      views.push_back({buffer.get(), offsets_[views.size()]});
    }
    gpu.driver->launch(gpu.kernels.at(kernel()).handle.get(),
                       {dispatch_.grid, kernel().threads, params_, views, dispatch_.operations});
  }

 private:
  Problem problem_;
  Dispatch dispatch_{};
  std::vector<std::byte> params_;
  std::vector<int64_t> offsets_;
};

struct Heat {
  std::string name;
  float tolerance;
  std::vector<Trial> trials;
  std::string key;  // of its choice, in the disk cache

  const Problem& problem() const { return trials.front().problem(); }
};

Heat heat_of(const Gpu& gpu, const Contest& contest) {
  Heat heat{contest.name, contest.tolerance, {}, {}};
  std::string texts;
  for (size_t shape = 0; shape < contest.shapes; ++shape)
    texts += gpu.text_of(heat.trials.emplace_back(gpu.chip, contest, shape).kernel()).source;
  const std::string device =
      fmt::format("{} {} {}", gpu.driver->info().name, gpu.chip.target, gpu.chip.compute_units);
  heat.key = cache_key({device, gpu.driver->compiler(), texts}) + ".choice";
  return heat;
}

void build_all(Gpu& gpu, const std::vector<Heat>& heats) {
  std::vector<KernelSpec> wanted;
  for (const Heat& heat : heats) {
    for (const Trial& trial : heat.trials) {
      if (!gpu.kernels[trial.kernel()].handle) wanted.push_back(trial.kernel());
    }
  }
  gpu.build(wanted);
}

// Random bf16 of magnitudes from 1/2 to 1. Read as f32 they are the same, and as f16 below 2, so they also
// make a quantised matrix.
std::shared_ptr<void> random_inputs(Driver& driver, int64_t count) {
  std::vector<uint16_t> values(std::min<int64_t>(count, (1 << 19) + 8));
  std::minstd_rand random(1);
  for (uint16_t& value : values) value = (random() >> 8 & 0x807f) | 0x3f00;
  std::shared_ptr<void> buffer = driver.allocate(2 * count);
  for (int64_t at = 0; at < count; at += std::ssize(values))
    driver.write({buffer.get(), 2 * at}, values.data(),
                 2 * std::min<int64_t>(std::ssize(values), count - at));
  return buffer;
}

Buffers inputs_of(Driver& driver, const Problem& problem) {
  Buffers buffers{random_inputs(driver, ceil_div(problem.input_bytes(), 2)), {}, {}};
  if (const int64_t bytes = 4 * std::ssize(problem.all_integers()); bytes > 0) {
    buffers.integers = driver.allocate(bytes);
    driver.write({buffers.integers.get(), 0}, problem.all_integers().data(), bytes);
  }
  return buffers;
}

bool agree(const std::vector<float>& got, const std::vector<float>& wanted, float tolerance) {
  if (tolerance == 0) return std::memcmp(got.data(), wanted.data(), sizeof(float) * got.size()) == 0;
  float largest = 0;
  for (const float value : wanted) largest = std::max(largest, std::abs(value));
  return std::ranges::equal(got, wanted,
                            [&](float a, float b) { return std::abs(a - b) <= tolerance * largest; });
}

// The default, and the others that were built and give its result.
std::vector<int> sound_trials(Gpu& gpu, const Heat& heat, Buffers& buffers) {
  const int64_t bytes = heat.problem().output_bytes();
  std::vector<int> sound;
  std::vector<float> result(bytes / 4), wanted;
  for (int i = 0; i < std::ssize(heat.trials); ++i) {
    const Trial& trial = heat.trials[i];
    if (!gpu.kernels.at(trial.kernel()).handle) {
      if (i == 0) break;
      continue;
    }
    buffers.outputs.reset();
    buffers.outputs = gpu.driver->allocate(bytes);  // zeroed
    trial.run(gpu, buffers);
    gpu.driver->read({buffers.outputs.get(), 0}, result.data(), bytes);
    if (i == 0) wanted = result;
    if (i == 0 || agree(result, wanted, heat.tolerance)) {
      sound.push_back(i);
    } else {
      warn("{} gives other results than the default shape on {}, so it is not used", describe(trial.kernel()),
           gpu.driver->info().id);
    }
  }
  return sound;
}

// The shapes take turns, since a chip's clock rises under load, and each keeps its best time.
int fastest(Gpu& gpu, const Heat& heat) {
  Buffers buffers = inputs_of(*gpu.driver, heat.problem());
  const std::vector<int> sound = sound_trials(gpu, heat, buffers);
  if (sound.size() < 2) return 0;
  const auto time = [&](int trial, int launches) {
    return gpu.driver->time([&] {
      for (int launch = 0; launch < launches; ++launch) heat.trials[trial].run(gpu, buffers);
    })();
  };
  const int launches =
      static_cast<int>(std::clamp<double>(kRoundSeconds / time(0, 1), 1, kMostLaunchesPerRound));
  std::vector<double> seconds(heat.trials.size(), std::numeric_limits<double>::infinity());
  for (int round = 0; round < kRounds; ++round) {
    for (const int i : sound) seconds[i] = std::min(seconds[i], time(i, launches));
  }
  seconds[0] /= kLeastGain;
  return static_cast<int>(std::min_element(seconds.begin(), seconds.end()) - seconds.begin());
}

void tune(Gpu& gpu, const std::vector<Contest>& contests) {
  std::vector<Heat> open;
  int64_t bytes = 0;
  for (const Contest& contest : contests) {
    if (!gpu.choices.emplace(contest.name, 0).second || contest.shapes < 2) continue;
    Heat heat = heat_of(gpu, contest);
    if (const auto cached = parse_count(read_cached(heat.key).value_or(""));
        cached && *cached < std::ssize(heat.trials)) {
      gpu.choices[contest.name] = static_cast<int>(*cached);
      continue;
    }
    bytes = std::max(bytes, heat.problem().input_bytes() + heat.problem().output_bytes());
    open.push_back(std::move(heat));
  }
  if (open.empty()) return;

  if (gpu.driver->available_bytes() < bytes + kMiB) {
    return warn("{} has no memory left to time its kernels, so some may be slower in this run",
                gpu.driver->info().id);
  }
  build_all(gpu, open);
  for (const Heat& heat : open) {
    write_cached(heat.key, read_cached(heat.key) == kBegun ? "0" : kBegun);
    gpu.choices[heat.name] = fastest(gpu, heat);
    write_cached(heat.key, std::to_string(gpu.choices[heat.name]));
  }
}

}  // namespace

Tensor Problem::input(DType type, int64_t rows, int64_t cols) {
  Tensor tensor{nullptr, 0, type, rows, cols, cols};
  input_bytes_ = std::max(input_bytes_, tensor.extent());
  return tensor;
}

Tensor Problem::integers(const std::vector<int32_t>& values) {
  Tensor tensor{nullptr, 4 * std::ssize(integers_), DType::kI32, 1, std::ssize(values), std::ssize(values)};
  integers_.insert(integers_.end(), values.begin(), values.end());
  integers_.resize(round_up(std::ssize(integers_), 4));
  return tensor;
}

Tensor Problem::output(DType type, int64_t rows, int64_t cols) {
  Tensor tensor{nullptr, output_bytes_, type, rows, cols, cols};
  output_bytes_ += round_up(tensor.extent(), 16);
  return tensor;
}

size_t tuned_shape(Gpu& gpu, const std::string& name, const std::function<std::vector<Contest>()>& contests) {
  if (!gpu.choices.contains(name)) {
    if (environment("TEMPER_TUNE") == "0") return 0;
    tune(gpu, contests());
  }
  return gpu.choices.at(name);
}

std::optional<size_t> forced_shape(const Queue& queue, const char* variable, size_t count) {
  if (count == 1) return std::nullopt;
  if (queue.shape) return std::min(*queue.shape, count - 1);
  const auto forced = environment(variable);
  if (!forced) return std::nullopt;
  for (size_t i = 0; i < kMostShapes; ++i) {
    if (*forced == std::to_string(i)) return std::min(i, count - 1);
  }
  fail("{} must be from 0 to {}, but is '{}'", variable, kMostShapes - 1, *forced);
}

}  // namespace temper::gpu
