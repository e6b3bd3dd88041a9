#include "plan/planner.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "system/machine.h"

namespace temper {
namespace {

// Larger micro-batches are no faster.
constexpr int64_t kEnoughForCpu = 1024;
constexpr int64_t kEnoughForGpu = 16384;
constexpr int64_t kEnoughForGpuPrompts = 2048;
constexpr int64_t kSmallPromptChunk = 128;
// On an H100, decoding inside the portable product costs a quarter of its time, and decoding ahead as much as
// 200 rows.
constexpr int64_t kEnoughToDecodeAhead = 1024;
constexpr int64_t kShortestRows = 32;  // that a refusal suggests
// What is left to the driver, or to the system, of the memory that is free.
constexpr double kHeadroom = 0.05;

int64_t less_headroom(int64_t bytes) {
  return static_cast<int64_t>(static_cast<double>(bytes) * (1 - kHeadroom));
}

// The time of a step, in that of one token. The constants are rough, since they only rank plans.
double cost_of(const Plan& plan, const Workload& workload, const Plannable& model, bool on_cpu,
               bool quantized) {
  const auto share = [&](int64_t count) {
    return static_cast<double>(count) / static_cast<double>(model.layers);
  };
  // A micro-batch reads every weight, decodes it if it is quantised, and fetches it if it is streamed.
  // Experts have more weights for each token's work, but are read while they are multiplied.
  const double fetched =
      share(plan.placement.streamed_layers) * model.sparsity + share(plan.placement.host_expert_layers);
  const double overhead = (on_cpu ? 32 : 256) * (quantized ? 2 : 1) * std::sqrt(model.sparsity) +
                          (plan.placement.fp8 == Placement::Fp8::kTraining
                               ? 256 * static_cast<double>(2 - plan.placement.fp8_copies)
                               : 0) +
                          fetched * (quantized ? 1000 : 4000);
  const double extra = 0.4 * share(plan.recomputed_layers) + (plan.placement.embedding_on_host ? 0.02 : 0) +
                       (plan.offload_inputs ? 0.02 : 0);
  // Generation also takes a pass for each new token, of which an answer has a few hundred.
  const auto micro_batches =
      static_cast<double>(ceil_div(workload.most_computed_tokens(), plan.micro_batch_tokens) +
                          (workload.task == Task::kGenerate ? 256 : 0));
  return (static_cast<double>(workload.most_computed_tokens()) + micro_batches * overhead) * (1 + extra);
}

// A question for the planner, which a refusal varies.
struct Request {
  Workload workload;
  PlanOptions options;
};

struct Remedies {
  bool recompute;
  bool eight_bit_moments;
  bool nf4;
};

class Planner {
 public:
  Planner(Backend& backend, const Plannable& model, const PlanOptions& options)
      : backend_(backend),
        model_(model),
        room_(std::min(device_room_, options.memory_limit.value_or(INT64_MAX))),
        free_room_(std::min(room_, free_room_on(backend, options))) {}

  Plan choose(const Request& request) const {
    if (const auto plan = fastest_within(free_room_, request)) return *plan;
    const Plan least = smallest(request);
    if (least.memory.on_device() > room_ || least.memory.host > host_room_) refuse(request);
    warn(
        "the smallest plan needs {}, and only {} of the host's memory is free for it, so the system may "
        "swap: "
        "close other programs",
        format_bytes(least.memory.on_device()), format_bytes(free_room_));
    return least;
  }

 private:
  std::optional<Plan> fastest_within(int64_t room, const Request& request) const {
    std::optional<Plan> best;
    const auto beats_best = [&](const Plan& plan) {
      const auto cost = [&](const Plan& each) {
        return cost_of(each, request.workload, model_, on_cpu_, is_quantized(request));
      };
      return !best || cost(plan) < cost(*best);
    };
    for (const int64_t tokens : sizes(request)) {
      std::vector<Plan> plans = ladder(request, tokens);
      plans.erase(std::find_if_not(plans.begin(), plans.end(), beats_best), plans.end());
      if (const auto plan = first_that_fits(room, plans)) best = plan;
    }
    return best;
  }

  Plan smallest(const Request& request) const {
    return measured(ladder(request, sizes(request).back()).back());
  }

  bool is_quantized(const Request& request) const { return request.options.quantize || model_.stored_type; }

  // Whether the projections are read in their files.
  bool are_in_files(const PlanOptions& options) const {
    return backend_.maps_weights() && model_.weights_are_mapped && !options.quantize &&
           (!model_.stored_type || is_gguf_type(*model_.stored_type));
  }

  // The sizes of micro-batch to try, largest first.
  std::vector<int64_t> sizes(const Request& request) const {
    const auto& [workload, options] = request;
    if (workload.task == Task::kGenerate) {
      return {std::min(workload.longest_row, on_cpu_ ? kEnoughForCpu : kEnoughForGpuPrompts),
              std::min(workload.longest_row, kSmallPromptChunk)};
    }
    if (options.micro_batch_tokens) return {std::min(*options.micro_batch_tokens, workload.most_tokens)};
    const int64_t unit = workload.shortest_row == workload.longest_row && workload.trees.most_tokens == 0
                             ? workload.longest_row
                             : 1;
    const int64_t tokens = workload.most_computed_tokens();
    std::vector<int64_t> all;
    for (int64_t parts = ceil_div(tokens, on_cpu_ ? kEnoughForCpu : kEnoughForGpu);
         all.empty() || all.back() > workload.longest_row; parts += ceil_div(parts, 3)) {
      const int64_t size = std::max(round_up(ceil_div(tokens, parts), unit), workload.longest_row);
      if (all.empty() || size < all.back()) all.push_back(size);
    }
    return all;
  }

  // Plans for one size of micro-batch, each slower and smaller than the one before.
  std::vector<Plan> ladder(const Request& request, int64_t tokens) const {
    const auto& [workload, options] = request;
    const int64_t layers = model_.layers;
    const bool training = workload.task == Task::kTrain;
    Plan plan = model_.plain_plan(workload, tokens);
    plan.placement = {options.quantize, model_.lora_rank};
    plan.placement.decode_ahead = is_quantized(request) && !on_cpu_ && tokens >= kEnoughToDecodeAhead;
    if (options.fp8()) {
      plan.placement.fp8 = training ? Placement::Fp8::kTraining : Placement::Fp8::kInference;
      // Who quantises the weights wants them small.
      if (!is_quantized(request)) plan.placement.fp8_copies = training ? 2 : 1;
    }
    plan.eight_bit_moments = options.eight_bit_moments;
    if (training && options.recompute == true) plan.recomputed_layers = layers;
    std::vector<Plan> plans{plan};

    plan.loss_rows = std::min(plan.loss_rows, std::max<int64_t>(round_up(tokens / 4, 128), 256));
    plans.push_back(plan);
    if (model_.embedding_may_stay_on_host) {
      plan.placement.embedding_on_host = true;
      plans.push_back(plan);
    }
    while (plan.placement.fp8_copies > 0) {
      --plan.placement.fp8_copies;
      plans.push_back(plan);
    }
    if (training && options.recompute == false) return plans;
    while (training && plan.recomputed_layers < layers) {
      ++plan.recomputed_layers;
      plans.push_back(plan);
    }

    // Where the device shares the host's memory, moving things there saves nothing. Streaming from files
    // does.
    const bool separate = !on_cpu_ && !backend_.info().integrated;
    // A new token needs few of the experts, where a batch needs them all.
    if (workload.task == Task::kGenerate && model_.sparsity > 1 && separate && backend_.can_read_host()) {
      while (plan.placement.host_expert_layers < layers) {
        ++plan.placement.host_expert_layers;
        plans.push_back(plan);
      }
    }
    plan.replay = false;
    plan.token_step = plan.target_step = 0;
    plan.path_tokens = std::min(plan.path_tokens, tokens);
    if (training && separate) {
      plan.offload_inputs = true;
      plans.push_back(plan);
    }
    if (!separate && plan.placement.decode_ahead) {
      plan.placement.decode_ahead = false;
      plans.push_back(plan);
    }
    if (!separate && !are_in_files(options)) return plans;
    // Two streamed layers are present at a time, so fewer than three save nothing.
    for (int64_t streamed = 3; streamed <= layers; ++streamed) {
      plan.placement.streamed_layers = streamed;
      plans.push_back(plan);
    }
    return plans;
  }

  Plan measured(Plan plan) const {
    MemoryUse& use = plan.memory;
    const int64_t host_before = backend_.requested_host_bytes();
    MemoryMeter meter(backend_, use);
    const int64_t workspace = backend_.count_only([&] { model_.dry_run(plan, meter); });
    TEMPER_ASSERT(meter.unbooked() == 0);
    use[MemoryUse::kWorkspace] = workspace;
    use.host = backend_.requested_host_bytes() - host_before;
    return plan;
  }

  // The host's share only grows along a ladder, so the search is for the device's.
  std::optional<Plan> first_that_fits(int64_t room, std::vector<Plan> plans) const {
    const auto too_large = [&](Plan& plan) {
      plan = measured(plan);
      return plan.memory.on_device() > room;
    };
    auto found = plans.begin();
    if (!plans.empty() && too_large(plans.front()))
      found = std::partition_point(plans.begin() + 1, plans.end(), too_large);
    // too_large() has filled in the memory of the plan that was found.
    return found != plans.end() && found->memory.host <= host_room_ ? std::optional(*found) : std::nullopt;
  }

  // The options that differ from the request's, as the user would type them, if a plan fits with them.
  std::optional<std::string> fits_with(const Request& request, Remedies remedies, int64_t length) const {
    Request changed = request;
    auto& [rows, options] = changed;
    std::vector<std::string> names;
    if (options.micro_batch_tokens > length) {
      options.micro_batch_tokens = length;
      names.push_back(fmt::format("--micro-batch-tokens {}", length));
    }
    if (remedies.recompute) {
      if (options.recompute != false) return std::nullopt;
      options.recompute.reset();
      names.emplace_back("--recompute auto");
    }
    if (remedies.eight_bit_moments) {
      if (rows.task != Task::kTrain || std::exchange(options.eight_bit_moments, true)) return std::nullopt;
      names.emplace_back("--optimizer adamw8bit");
    }
    if (remedies.nf4) {
      if (model_.stored_type || std::exchange(options.quantize, DType::kNF4) == DType::kNF4)
        return std::nullopt;
      names.emplace_back("--quantize nf4");
    }
    if (length < rows.longest_row) {
      rows.longest_row = length;
      rows.shortest_row = std::min(rows.shortest_row, length);
      names.push_back(fmt::format("{} {}", rows.length_option, length));
    }
    const std::vector<Plan> plans = ladder(changed, sizes(changed).back());
    if (measured(plans.back()).memory.on_device() > room_ || !first_that_fits(room_, plans))
      return std::nullopt;
    return fmt::to_string(fmt::join(names, " "));
  }

  // Keeps rows as long as can be, and then changes the result as little as can be.
  std::optional<std::string> advice(const Request& request) const {
    for (int64_t length = request.workload.longest_row;; length /= 2) {
      for (unsigned set = 0; set < 8; ++set) {
        if (auto names = fits_with(request, {(set & 1U) != 0, (set & 2U) != 0, (set & 4U) != 0}, length))
          return names;
      }
      if (length / 2 < kShortestRows || request.workload.length_option.empty()) return std::nullopt;
    }
  }

  [[noreturn]] void refuse(const Request& request) const {
    const MemoryUse least = smallest(request).memory;
    const bool limited = room_ < device_room_;
    std::vector<std::string> ways;
    if (const auto options = advice(request)) ways.push_back(*options);
    if (limited && least.on_device() <= device_room_ && least.host <= host_room_)
      ways.push_back(fmt::format("--memory-limit {}MiB", ceil_div(least.on_device(), kMiB)));
    const char* last_resort = model_.trains_experts
                                  ? "try a lower --rank, or --target-modules without the experts' projections"
                                  : "no option makes this model fit";
    const std::string ending =
        ways.empty() ? last_resort : fmt::format("it would fit with {}", fmt::join(ways, ", or with "));
    if (least.on_device() <= room_) {
      fail(ErrorCode::kOutOfMemory, "this needs more of the host's memory than the {} that is free: {}",
           format_bytes(host_room_), ending);
    }
    fail(ErrorCode::kOutOfMemory, "this needs at least {} on {} ({} of it weights), but {} {}: {}",
         format_bytes(least.on_device()), backend_.info().id, format_bytes(least.of(MemoryUse::kWeights)),
         limited ? "--memory-limit allows" : "there is room for", format_bytes(room_), ending);
  }

  Backend& backend_;
  const Plannable& model_;
  bool on_cpu_ = backend_.info().is_cpu;
  int64_t host_room_ = less_headroom(cpu::usable_memory().available);
  int64_t device_room_ = room_on(backend_, {});
  int64_t room_;
  int64_t free_room_;
};

}  // namespace

void MemoryMeter::book(std::string_view part, int64_t mapped) {
  use_[part] += unbooked() + mapped;
  booked_ = backend_.requested_bytes();
}

Plan make_plan(Backend& backend, const Plannable& model, const Workload& workload,
               const PlanOptions& options) {
  if (options.micro_batch_tokens && *options.micro_batch_tokens < workload.longest_row) {
    fail("--micro-batch-tokens {} cannot hold the longest row, of {} tokens: raise it or lower {}",
         *options.micro_batch_tokens, workload.longest_row, workload.length_option);
  }
  if (options.fp8() && !backend.has_fp8()) {
    fail(
        "--precision fp8 needs a GPU with FP8 matrix units (NVIDIA's from sm_89, AMD's gfx942 or gfx12), and "
        "{} has none",
        backend.info().name);
  }
  return Planner(backend, model, options).choose({workload, options});
}

int64_t room_on(const Backend& backend, const PlanOptions& options) {
  return std::min(less_headroom(backend.available_bytes()), options.memory_limit.value_or(INT64_MAX));
}

int64_t free_room_on(const Backend& backend, const PlanOptions& options) {
  return std::min(less_headroom(backend.free_bytes()), options.memory_limit.value_or(INT64_MAX));
}

}  // namespace temper
