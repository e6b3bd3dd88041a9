#include "jobs/export/export_check.h"

#include <algorithm>
#include <cmath>

#include "train/objectives/sft.h"

namespace temper {
namespace {

// What rounding alone does to a measurement.
struct CheckNoise {
  double loss;          // in nats
  double other_tokens;  // a share: those that are nearly tied
};
constexpr CheckNoise kNoiseOfF32{0.002, 0.03};
constexpr CheckNoise kNoiseOfBf16{0.02, 0.1};

constexpr double kLeastGainKept = 0.9;
constexpr double kMostLossGrowth = 1.05;
constexpr double kHarmlessLossGrowth = 0.005;  // in nats, however small the loss is

// A model's largest activations are at the start of every sequence, and hardly depend on its text.
constexpr int64_t kWatchedTokens = 256;

// The residual stream, or a layer's output.
Tensor watched_result(const ops::Op& op) {
  if (const auto* norm = std::get_if<ops::RmsNorm>(&op)) return norm->sum;
  if (const auto* gate = std::get_if<ops::SwiGlu>(&op)) return gate->out;
  if (const auto* product = std::get_if<ops::Matmul>(&op)) return product->out;
  return {};
}

// Watches the backend's first pass through a model, up to its head.
class ActivationWatch {
 public:
  explicit ActivationWatch(Backend& backend) : backend_(backend) {
    backend.observe([this](const ops::Op& op, const std::function<void()>& run) {
      run();
      done_ = done_ || std::holds_alternative<ops::Sample>(op);
      if (const Tensor result = watched_result(op); result && !done_) note(result);
    });
  }
  ~ActivationWatch() { backend_.observe(nullptr); }
  ActivationWatch(const ActivationWatch&) = delete;
  ActivationWatch& operator=(const ActivationWatch&) = delete;

  float largest() const { return largest_; }

 private:
  void note(const Tensor& result) {
    for (const float value :
         backend_.read_floats(result.slice_rows(0, std::min(result.rows, kWatchedTokens))))
      largest_ = std::max(largest_, std::abs(value));
  }

  Backend& backend_;
  float largest_ = 0;
  bool done_ = false;
};

}  // namespace

Measurement measure(Backend& backend, const ModelSpec& model, const Rows& rows, const PlanOptions& options) {
  const ActivationWatch watch(backend);
  std::vector<int32_t> likeliest;
  const Loss loss = evaluate(backend, model, rows, options, &likeliest);
  return {loss.mean(), std::move(likeliest), watch.largest(), backend.activation_type() == DType::kBF16};
}

std::optional<double> ExportCheck::gain_kept() const {
  if (!with_adapter || base - *with_adapter < kNoiseOfF32.loss) return std::nullopt;
  return (base - exported) / (base - *with_adapter);
}

std::string ExportCheck::complaint() const {
  const CheckNoise noise = in_bf16 ? kNoiseOfBf16 : kNoiseOfF32;
  const double before = with_adapter.value_or(base);
  if (!(exported - before < noise.loss)) {
    if (const std::optional<double> kept = gain_kept(); kept && *kept < kLeastGainKept) {
      return fmt::format("has lost {} of the adapter's gain",
                         *kept > 0 ? fmt::format("{:.0f}%", 100 * (1 - *kept)) : "all");
    }
    if (!(exported < std::max(before * kMostLossGrowth, before + kHarmlessLossGrowth)))
      return fmt::format("has a loss of {:.4f} in place of {:.4f}", exported, before);
  }
  if (with_adapter &&
      static_cast<double>(other_tokens - 1) > noise.other_tokens * static_cast<double>(tokens))
    return fmt::format("prefers another token than the adapter at {} of {} places", other_tokens, tokens);
  return "";
}

}  // namespace temper
