#include "backend/gpu/compile/tuner.h"

#include <algorithm>
#include <limits>
#include <random>

#include "backend/gpu/compile/kernel_cache.h"
#include "backend/gpu/launchers/matmul.h"
#include "base/digest.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/strings.h"

namespace temper::gpu {
namespace {

constexpr double kLeastGain = 1.03;
constexpr int kRounds = 3;
constexpr int kLaunchesPerRound = 3;

// The problem has 256 x 256 results for each compute unit: 4 GFLOP on an M1, 35 on an H100. Its last rows and
// its extra product take the kernels' other paths too.
constexpr int64_t kRows = 1024 - 3;
constexpr int64_t kDepth = 2048;
constexpr int64_t kExtraDepth = 16;
constexpr int64_t kMostColumns = 9216;

int64_t columns_for(const Chip& chip) {
  return std::min(round_up(int64_t{64} * chip.compute_units, 256), kMostColumns);
}

// Every factor reads buffer 0 of a trial, and buffer 1 takes the result.
ops::Matmul problem(const Chip& chip, ops::Layout layout, DType weight) {
  const int64_t n = columns_for(chip);
  const auto matrix = [](DType type, int64_t rows, int64_t cols) {
    return Tensor{nullptr, 0, type, rows, cols, cols};
  };
  const auto second = [&](DType type, int64_t k) {
    return layout == ops::Layout::kNT ? matrix(type, n, k) : matrix(type, k, n);
  };
  return {layout,
          matrix(DType::kBF16, kRows, kDepth),
          second(weight, kDepth),
          matrix(DType::kBF16, kRows, kExtraDepth),
          second(DType::kBF16, kExtraDepth),
          matrix(DType::kBF16, kRows, n)};
}

// The launch that the launcher makes of the problem, in one shape.
class Trial {
 public:
  Trial(const Chip& chip, const ops::Matmul& op, MatmulShape shape) {
    shape.groups_per_unit = 0;  // so that k is not split, and the partial results are not touched
    const auto keep = [this](const Dispatch& dispatch, std::span<const std::byte> params,
                             auto /*arguments*/) {
      if (dispatch.grid.x == 0) return;  // the sum of the partial results
      dispatch_ = dispatch;
      params_.assign(params.begin(), params.end());
    };
    Queue queue{chip, keep};
    launch_matmul(queue, op, shape, shape);
  }

  const KernelSpec& kernel() const { return dispatch_.kernel; }

  void run(Gpu& gpu, void* factors, void* result) const {
    std::vector<BufferView> buffers;
    for (const BufferType& buffer : kernel().buffers)
      buffers.push_back({buffer.written ? result : factors, 0});
    gpu.driver->launch(gpu.kernels.at(kernel()).handle.get(),
                       {dispatch_.grid, kernel().threads, params_, buffers, dispatch_.operations});
  }

 private:
  Dispatch dispatch_{};
  std::vector<std::byte> params_;
};

std::string name_of_choice(ops::Layout layout, DType weight) {
  return fmt::format("matmul {} type {}", layout == ops::Layout::kNT ? "NT" : "NN", weight_type(weight));
}

struct Contest {
  std::string name;
  std::vector<Trial> trials;
  std::string key;  // of its choice, in the disk cache
};

Contest contest_for(const Gpu& gpu, ops::Layout layout, DType weight) {
  Contest contest{name_of_choice(layout, weight), {}, {}};
  std::string texts;
  for (const MatmulShape& shape : matmul_shapes(gpu.chip, MatmulKind::kLarge, false)) {
    contest.trials.emplace_back(gpu.chip, problem(gpu.chip, layout, weight), shape);
    texts += gpu.text_of(contest.trials.back().kernel()).source;
  }
  const std::string device =
      fmt::format("{} {} {}", gpu.driver->info().name, gpu.chip.target, gpu.chip.compute_units);
  contest.key = cache_key({device, gpu.driver->compiler(), texts}) + ".choice";
  return contest;
}

void build_all(Gpu& gpu, const std::vector<Contest>& contests) {
  std::vector<KernelSpec> wanted;
  for (const Contest& contest : contests) {
    for (const Trial& trial : contest.trials) {
      if (!gpu.kernels[trial.kernel()].handle) wanted.push_back(trial.kernel());
    }
  }
  gpu.build(wanted);
}

// Random bf16 of magnitudes from 1/2 to 1. Read as f32 they are the same, and as f16 below 2, so they also
// make a quantised matrix.
std::shared_ptr<void> random_factors(Driver& driver, int64_t count) {
  std::vector<uint16_t> values(std::min<int64_t>(count, (1 << 19) + 8));
  std::minstd_rand random(1);
  for (uint16_t& value : values) value = (random() >> 8 & 0x807f) | 0x3f00;
  std::shared_ptr<void> buffer = driver.allocate(2 * count);
  for (int64_t at = 0; at < count; at += std::ssize(values))
    driver.write({buffer.get(), 2 * at}, values.data(),
                 2 * std::min<int64_t>(std::ssize(values), count - at));
  return buffer;
}

// The default, and the others that were built and give its result.
std::vector<int> sound_trials(Gpu& gpu, const Contest& contest, void* factors, int64_t result_bytes) {
  std::vector<int> sound;
  std::string result(result_bytes, '\0');
  std::string wanted;
  for (int i = 0; i < std::ssize(contest.trials); ++i) {
    const Trial& trial = contest.trials[i];
    if (!gpu.kernels.at(trial.kernel()).handle) {
      if (i == 0) break;
      continue;
    }
    const std::shared_ptr<void> zeroed = gpu.driver->allocate(result_bytes);
    trial.run(gpu, factors, zeroed.get());
    gpu.driver->read({zeroed.get(), 0}, result.data(), result_bytes);
    if (i == 0) wanted = digest(result);
    if (i == 0 || digest(result) == wanted) {
      sound.push_back(i);
    } else {
      warn("{} gives other results than the default shape on {}, so it is not used", describe(trial.kernel()),
           gpu.driver->info().id);
    }
  }
  return sound;
}

// The shapes take turns, since a chip's clock rises under load, and each keeps its best time.
int fastest(Gpu& gpu, const Contest& contest, void* factors, int64_t result_bytes) {
  const std::vector<int> sound = sound_trials(gpu, contest, factors, result_bytes);
  const std::shared_ptr<void> result = gpu.driver->allocate(result_bytes);
  std::vector<double> seconds(contest.trials.size(), std::numeric_limits<double>::infinity());
  for (int round = 0; round < kRounds; ++round) {
    for (const int i : sound) {
      const Timing timing = gpu.driver->time([&] {
        for (int launch = 0; launch < kLaunchesPerRound; ++launch)
          contest.trials[i].run(gpu, factors, result.get());
      });
      seconds[i] = std::min(seconds[i], timing());
    }
  }
  seconds[0] /= kLeastGain;
  return static_cast<int>(std::min_element(seconds.begin(), seconds.end()) - seconds.begin());
}

// Training needs both layouts, and they compile side by side.
void tune(Gpu& gpu, DType weight) {
  std::vector<Contest> open;
  for (const ops::Layout layout : {ops::Layout::kNT, ops::Layout::kNN}) {
    Contest contest = contest_for(gpu, layout, weight);
    const auto cached = parse_count(read_cached(contest.key).value_or(""));
    const bool known = cached && *cached < std::ssize(contest.trials);
    gpu.choices[contest.name] = known ? static_cast<int>(*cached) : 0;
    if (!known) open.push_back(std::move(contest));
  }
  if (open.empty()) return;

  const int64_t factor_count = std::max(columns_for(gpu.chip), kRows) * kDepth;
  const int64_t result_bytes = 2 * kRows * columns_for(gpu.chip);
  if (gpu.driver->available_bytes() < 2 * (factor_count + result_bytes)) {
    return warn("{} has no memory left to time its kernels, so products may be slower in this run",
                gpu.driver->info().id);
  }
  build_all(gpu, open);
  const std::shared_ptr<void> factors = random_factors(*gpu.driver, factor_count);
  for (const Contest& contest : open) {
    gpu.choices[contest.name] = fastest(gpu, contest, factors.get(), result_bytes);
    write_cached(contest.key, std::to_string(gpu.choices[contest.name]));
  }
}

}  // namespace

size_t tuned_matmul_shape(Gpu& gpu, ops::Layout layout, DType weight) {
  const std::string name = name_of_choice(layout, weight);
  if (!gpu.choices.contains(name)) {
    if (environment("TEMPER_TUNE") == "0") return 0;
    tune(gpu, weight);
  }
  return gpu.choices.at(name);
}

}  // namespace temper::gpu
