#include "models/image/noise.h"

#include <array>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"

namespace temper {
namespace {

// An outline of the weights of ai-toolkit's "weighted" timesteps, at even levels from 1 down to 0.
double weight_at(double level) {
  constexpr std::array kWeights{0.91, 1.37, 1.50, 1.51, 1.44, 1.36, 1.26, 1.17, 1.08, 1.00, 0.93,
                                0.86, 0.81, 0.76, 0.73, 0.72, 0.72, 0.73, 0.72, 0.58, 0.45};
  const double place = (1 - level) * (kWeights.size() - 1);
  const auto before = static_cast<size_t>(place);
  return std::lerp(kWeights.at(before), kWeights.at(before + 1), place - static_cast<double>(before));
}

}  // namespace

// By Box and Muller's method.
std::vector<float> gaussian_noise(Random& random, int64_t count) {
  std::vector<float> values(round_up(count, 2));
  for (size_t i = 0; i < values.size(); i += 2) {
    const uint64_t bits = random.next();
    const float radius = std::sqrt(-2 * std::log(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
    const float angle = static_cast<float>(bits & 0xffffff) * (2 * std::numbers::pi_v<float> * 0x1p-24F);
    values[i] = radius * std::cos(angle);
    values[i + 1] = radius * std::sin(angle);
  }
  values.resize(count);
  return values;
}

double NoiseSchedule::shifted(double level, int64_t patches) const {
  const double along = (static_cast<double>(patches) - base_patches) / (most_patches - base_patches);
  const double factor = dynamic ? std::exp(std::lerp(base_log_shift, most_log_shift, along)) : shift;
  return factor * level / (1 + (factor - 1) * level);
}

std::vector<double> NoiseSchedule::levels(int64_t steps, int64_t patches) const {
  std::vector<double> all;
  for (int64_t left = steps; left >= 0; --left)
    all.push_back(shifted(static_cast<double>(left) / static_cast<double>(steps), patches));
  return all;
}

NoiseSchedule read_noise_schedule(const Path& file) {
  const JsonFields fields(file);
  fields.require("_class_name", "FlowMatchEulerDiscreteScheduler");
  fields.require("num_train_timesteps", 1000);
  fields.require("time_shift_type", "exponential");
  fields.require("shift_terminal", 0);
  for (const char* key : {"invert_sigmas", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas",
                          "stochastic_sampling"})
    fields.require(key, false);
  const NoiseSchedule usual;
  const NoiseSchedule schedule{.shift = fields.positive("shift", usual.shift),
                               .dynamic = fields.flag("use_dynamic_shifting", usual.dynamic),
                               .base_patches = fields.positive("base_image_seq_len", usual.base_patches),
                               .base_log_shift = fields.positive("base_shift", usual.base_log_shift),
                               .most_patches = fields.positive("max_image_seq_len", usual.most_patches),
                               .most_log_shift = fields.positive("max_shift", usual.most_log_shift)};
  if (schedule.most_patches <= schedule.base_patches)
    fields.reject("max_image_seq_len", "above \"base_image_seq_len\"");
  return schedule;
}

TrainingLevel draw_training_level(std::string_view kind, const NoiseSchedule& schedule, int64_t patches,
                                  Random& random) {
  if (kind == "sigmoid") return {1 / (1 + std::exp(static_cast<double>(gaussian_noise(random, 1)[0])))};
  const double even = 1 - static_cast<double>(random.uniform());
  if (kind == "shift") return {schedule.shifted(even, patches)};
  TEMPER_ASSERT(kind == "linear" || kind == "weighted");
  return {even, kind == "weighted" ? weight_at(even) : 1};
}

}  // namespace temper
