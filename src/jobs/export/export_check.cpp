#include "jobs/export/export_check.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/scope_exit.h"
#include "jobs/export/joints.h"
#include "jobs/train/train_data.h"
#include "jobs/tune.h"
#include "options/recorded_options.h"
#include "train/objectives/sft.h"
#include "train/schedule.h"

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

// The size of a sample of the trained rows.
constexpr int64_t kMostSampledRows = 64;
constexpr int64_t kSampledTokens = 32768;

// Reading a pipe again would wait for a writer, or take the export's own standard input.
void refuse_stream(const std::string& data) {
  std::error_code absent;
  if (data == "/dev/stdin" || data.starts_with("/dev/fd/") || data.starts_with("/proc/self/fd/") ||
      std::filesystem::is_other(data, absent))
    fail("{}: the run read its rows from a pipe, so they cannot be read again", data);
}

std::vector<Example> copies_of(const Rows& rows) {
  std::vector<Example> examples;
  for (const Example* row : rows) examples.push_back(*row);
  return examples;
}

std::vector<Example> held_out_rows(const RunRecord& run, const TrainOptions& training,
                                   const TextCodec& codec) {
  const bool has_file = !as_number(training.valid);
  const std::string& file = has_file ? training.valid : training.data;
  refuse_stream(file);
  // With a file of their own, the rows to train on need not be there any more.
  std::vector<Example> examples =
      has_file ? load_dataset(file, codec, dataset_options(training, std::nullopt, true)).examples
               : copies_of(TrainData(training, codec, std::nullopt).valid);
  if (fingerprint(rows_of(examples)) != run.data.valid_fingerprint)
    fail("{}: the rows that the run held out have changed", file);
  return examples;
}

std::vector<Example> trained_sample(const RunRecord& run, TrainOptions training, const TextCodec& codec) {
  refuse_stream(training.data);
  if (!as_number(training.valid)) training.valid = "0";
  TrainData rows(training, codec, std::nullopt);
  if (fingerprint(rows.train) != run.data.fingerprint)
    fail("{}: the rows that the run was trained on have changed", training.data);
  const int64_t all = std::ssize(rows.train);
  const int64_t wanted =
      std::clamp(kSampledTokens * all / count(rows.train).tokens, kFewestHeldOutRows, kMostSampledRows);
  return copies_of(hold_out(rows.train, std::min(wanted, all), training.seed));
}

}  // namespace

CheckRows rows_to_check(const ModelSource& run) {
  // Training has said all that there is to say of these rows.
  const LogFilter silence([](LogLevel, std::string_view) { return false; });
  // The rows are made again from the record, whatever the export is told about its text.
  const RunRecord& record = *run.record;
  if (record.data.file.empty()) fail("{}: this names no data", record.file());
  TrainOptions training = options_of_run(record);
  training.text.inherit_system = false;
  const TextCodec codec = open_codec(run, training.text);
  try {
    if (!record.holds_out_enough()) return {trained_sample(record, training, codec), false};
  } catch (const Error&) {
    if (as_number(training.valid)) throw;
  }
  return {held_out_rows(record, training, codec)};
}

Measurement measure(Backend& backend, const ModelSpec& model, const Rows& rows, const PlanOptions& options) {
  float largest = 0;
  bool past_head = false;  // only the first pass through the model is watched
  backend.observe([&](const ops::Op& op, const std::function<void()>& run) {
    run();
    past_head = past_head || std::holds_alternative<ops::Sample>(op);
    const Tensor result = watched_result(op);
    if (past_head || !result) return;
    for (const float value : backend.read_floats(result.slice_rows(0, std::min(result.rows, kWatchedTokens))))
      largest = std::max(largest, std::abs(value));
  });
  const ScopeExit stop_watching([&] { backend.observe(nullptr); });
  std::vector<int32_t> likeliest;
  const Loss loss = evaluate(backend, model, rows, options, &likeliest);
  return {loss.mean(), std::move(likeliest), largest, backend.activation_type() == DType::kBF16};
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

SplitCheck compare_splits(const TextCodec& trained, const Tokenizer& exported,
                          const std::vector<Example>& rows) {
  const auto differs = [&](const std::vector<int32_t>& ids) {
    const std::string text = trained.decode(ids);
    return ids_of(exported.encode(text)) != ids_of(trained.tokenizer().encode(text));
  };
  if (const auto chat = sample_chat_prompt(trained); chat && differs(*chat))
    return {"splits this model's chats into other tokens than training did", true};
  const int64_t differing = std::ranges::count_if(rows, differs, &Example::ids);
  if (differing == 0) return {};
  return {fmt::format("splits {} of the {} rows into other tokens than training did", differing, rows.size()),
          10 * differing > std::ssize(rows)};
}

}  // namespace temper
