#include "infer/text/sampler.h"

#include <algorithm>

namespace temper {
namespace {

// Devices may take a smaller divisor for zero.
constexpr double kLowestTemperature = 1e-30;

bool counts_answer(const SamplingOptions& options) {
  return options.repetition_penalty != 1 || options.presence_penalty != 0 || options.frequency_penalty != 0;
}

}  // namespace

// A new entry has the values that start() leaves in the unused columns.
Sampler::Stream::Entry& Sampler::Stream::entry(int32_t token) {
  const Entry unused{.column = std::ssize(entries),
                     .divisor = static_cast<float>(options->repetition_penalty)};
  return entries.try_emplace(token, unused).first->second;
}

void Sampler::Stream::count(int32_t token, bool in_answer) {
  Entry& counted = entry(token);
  counted.divisor = static_cast<float>(options->repetition_penalty);
  if (!in_answer) return;
  const auto bias = options->logit_bias.find(token);
  counted.shift =
      static_cast<float>((bias == options->logit_bias.end() ? 0 : bias->second) - options->presence_penalty -
                         options->frequency_penalty * static_cast<double>(++counted.answered));
}

Sampler::Sampler(Backend& backend, int64_t vocabulary, const EngineLimits& limits)
    : backend_(backend),
      vocabulary_(vocabulary),
      streams_(limits.streams),
      ids_(backend.allocate(DType::kI32, limits.streams,
                            std::min(vocabulary, limits.context + kMaxLogitBiases))),
      divisors_(backend.allocate(DType::kF32, ids_.rows, ids_.cols)),
      shifts_(backend.allocate(DType::kF32, ids_.rows, ids_.cols)),
      settings_(backend.allocate(DType::kF32, limits.streams, ops::kSampleSettings)),
      tokens_(backend.allocate(DType::kI32, 1, limits.streams)) {}

ops::LogitPenalty Sampler::penalties(size_t stream, int64_t first, int64_t count) const {
  const auto part = [&](const Tensor& all) {
    return all.slice_rows(static_cast<int64_t>(stream), 1).slice_cols(first, count);
  };
  return {.ids = part(ids_), .divisors = part(divisors_), .shifts = part(shifts_)};
}

void Sampler::start(size_t stream, const SamplingOptions& options, std::span<const int32_t> tokens,
                    int64_t prompt) {
  Stream& state = streams_[stream] = {.options = &options};
  if (options.logit_bias.empty() && !counts_answer(options)) return;
  for (const auto& [token, bias] : options.logit_bias) {
    state.entry(token).divisor = 1;
    state.entry(token).shift = bias;
  }
  for (int64_t i = options.repetition_penalty == 1 ? prompt : 0; i < std::ssize(tokens); ++i)
    state.count(tokens[i], i >= prompt);

  std::vector<int32_t> ids(ids_.cols);
  std::vector<float> divisors(ids_.cols, static_cast<float>(options.repetition_penalty));
  std::vector<float> shifts(ids_.cols);
  for (const auto& [token, entry] : state.entries) {
    ids[entry.column] = token;
    divisors[entry.column] = entry.divisor;
    shifts[entry.column] = entry.shift;
  }
  const ops::LogitPenalty all = penalties(stream, 0, ids_.cols);
  backend_.write(all.ids, ids);
  backend_.write(all.divisors, divisors);
  backend_.write(all.shifts, shifts);
}

void Sampler::note(size_t stream, int32_t token) {
  Stream& state = streams_[stream];
  if (!counts_answer(*state.options)) return;
  const bool is_new = !state.entries.contains(token);
  const Stream::Entry& entry = state.entry(token);
  const Stream::Entry before = entry;
  state.count(token, true);
  const ops::LogitPenalty one = penalties(stream, entry.column, 1);
  if (is_new) backend_.write(one.ids, DType::kI32, &token);
  if (entry.divisor != before.divisor) backend_.write(one.divisors, DType::kF32, &entry.divisor);
  if (entry.shift != before.shift) backend_.write(one.shifts, DType::kF32, &entry.shift);
}

void Sampler::set_draws(std::span<const Draw> draws) {
  draws_.assign(draws.begin(), draws.end());
  std::vector<float> settings(draws.size() * ops::kSampleSettings);
  for (size_t i = 0; i < draws.size(); ++i) {
    const SamplingOptions& options = *streams_[draws[i].stream].options;
    const bool greedy = options.temperature < kLowestTemperature;
    float* row = &settings[i * ops::kSampleSettings];
    row[ops::kTemperature] = greedy ? 0 : static_cast<float>(options.temperature);
    row[ops::kTopK] = options.top_k < vocabulary_ ? static_cast<float>(options.top_k) : 0;
    row[ops::kTopP] = static_cast<float>(options.top_p);
    row[ops::kMinP] = static_cast<float>(options.min_p);
    row[ops::kUniform] = greedy ? 0 : draws[i].uniform;
  }
  if (draws.empty() || settings == written_settings_) return;
  backend_.write(settings_.slice_rows(0, std::ssize(draws)), settings);
  written_settings_ = std::move(settings);
}

std::vector<int32_t> Sampler::choose(const Tensor& logits) {
  TEMPER_ASSERT(logits.rows == std::ssize(draws_));
  for (int64_t row = 0; row < logits.rows; ++row) {
    const size_t stream = draws_[row].stream;
    if (streams_[stream].entries.empty()) continue;
    ops::LogitPenalty op = penalties(stream, 0, std::ssize(streams_[stream].entries));
    op.logits = logits.slice_rows(row, 1);
    backend_.run(op);
  }
  const Tensor chosen = tokens_.slice_cols(0, logits.rows);
  backend_.run(ops::Sample{logits, settings_.slice_rows(0, logits.rows), chosen});
  std::vector<int32_t> tokens(logits.rows);
  backend_.read(chosen, DType::kI32, tokens.data());
  return tokens;
}

void Sampler::dry_run(const Tensor& logits) {
  ops::LogitPenalty op = penalties(0, 0, ids_.cols);
  op.logits = logits.slice_rows(0, 1);
  backend_.run(op);
  for (int64_t rows = 1; rows <= logits.rows; ++rows) {
    draws_.resize(rows);
    choose(logits.slice_rows(0, rows));
  }
}

}  // namespace temper
