#include "backend/check/family.h"

namespace temper::cases {
namespace {

struct LogitPenaltyCase {
  int64_t vocabulary, count;

  ops::Op make(CaseTensors& t) const {
    return ops::LogitPenalty{
        t.input(kF32, 1, vocabulary, 10), t.integers(distinct_indices(t, count, vocabulary)),
        t.filled(kF32, 1, count, [&](int64_t, int64_t) { return 0.5F + t.random().uniform(); }),
        t.input(kF32, 1, count, 2)};
  }
};

void add_cases(CasesOf<ops::LogitPenalty>& cases) {
  cases.add("1_of_7", LogitPenaltyCase{7, 1});
  cases.add("1100_of_5001", LogitPenaltyCase{5001, 1100});
}

void add_like(Cases& cases, const ops::LogitPenalty& /*op*/) { cases.make<LogitPenaltyCase>(5001, 1100); }

void add_errors(ErrorModel& m, const ops::LogitPenalty& op) {
  for (int64_t j = 0; j < op.ids.cols; ++j) {
    const auto id = static_cast<int64_t>(m.before.at("ids")(0, j));
    m.errors.at("logits")(0, id) =
        kFormulaError * (abs(m.wanted.at("logits")(0, id)) + abs(m.before.at("shifts")(0, j)));
  }
}

// What a row of Sample is to do. Counts are of tokens, and 0 turns a filter off.
struct Draw {
  float temperature = 1;
  int64_t top_k = 0, within_top_p = 0, above_min_p = 0;
  int64_t choice = -1;           // counted from the likeliest; -1 for the last that stays
  std::optional<float> uniform;  // instead
  float spoilt = 0;              // what one logit is made, unless 0
};

std::array<float, ops::kSampleSettings> settings_for(const Draw& draw, std::vector<float> logits) {
  std::array<float, ops::kSampleSettings> settings{draw.temperature, static_cast<float>(draw.top_k), 1, 0,
                                                   0.9F};
  if (draw.temperature == 0) return settings;
  std::ranges::sort(logits, std::greater());
  const auto weight = [&](int64_t i) { return std::exp(double{logits[i] - logits[0]} / draw.temperature); };
  int64_t kept = std::min(draw.top_k > 0 ? draw.top_k : INT64_MAX, int64_t{std::ssize(logits)});
  // The share of the kept tokens' weight that lies before a point in token i's. Past the middle, keeping one
  // token too many moves the choice.
  const auto share = [&](int64_t i) {
    double before = 0, total = 0;
    for (int64_t j = 0; j < kept; ++j) {
      total += weight(j);
      before += j < i ? weight(j) : 0;
    }
    return static_cast<float>((before + 0.7 * weight(i)) / total);
  };
  if (draw.within_top_p > 0) {
    settings[ops::kTopP] = share(draw.within_top_p - 1);
    kept = draw.within_top_p;
  }
  if (draw.above_min_p > 0) {
    int64_t above = draw.above_min_p;
    while (weight(above - 1) < 1.001 * weight(above)) ++above;
    settings[ops::kMinP] = static_cast<float>((weight(above - 1) + weight(above)) / 2);
    kept = std::min(kept, above);
  }
  settings[ops::kUniform] = draw.uniform.value_or(share(draw.choice < 0 ? kept - 1 : draw.choice));
  return settings;
}

// A row for each filter, for all together, and for each kind of logit that is not finite. Thresholds are put
// well between tokens, so that every correct backend makes the same choice.
struct SampleCase {
  int64_t vocabulary;
  int64_t likely;     // tokens, from 16 to a few thousand, that hold most of the weight
  bool tied = false;  // logits take few values, with zeros of both signs among the likely ones
  int64_t rows = 16;  // the first so many

  ops::Op make(CaseTensors& t) const {
    const int64_t most = likely * 3 / 4, half = likely / 2, few = likely / 4;
    const std::array<Draw, 16> draws{{
        {.temperature = 0.8F, .top_k = most, .within_top_p = half, .above_min_p = few},
        {.temperature = 0},
        {.temperature = 1.25F, .choice = most},
        {.spoilt = FloatLimits::quiet_NaN()},
        {.temperature = 0.7F, .top_k = 7},
        {.within_top_p = most},
        {.temperature = 2, .above_min_p = half},
        {.top_k = most, .within_top_p = few, .above_min_p = half},
        {.temperature = 0, .spoilt = FloatLimits::infinity()},
        {.top_k = 3, .spoilt = -FloatLimits::infinity()},
        {.top_k = vocabulary + 1, .choice = 5},
        {.top_k = most},
        {.within_top_p = 1, .uniform = 0.99F},
        {.top_k = 5, .uniform = 1 - 0x1p-24F},
        {.uniform = 0.0F},
        {.temperature = 1e-4F, .top_k = 9, .choice = 0},
    }};
    std::vector<float> logits, settings;
    for (int64_t row = 0; row < rows; ++row) {
      std::vector<float> each(vocabulary);
      for (float& logit : each) logit = t.random().symmetric(4) - 9;
      const std::vector<int32_t> places = distinct_indices(t, likely, vocabulary);
      for (const int32_t place : places) each[place] = t.random().symmetric(0.7F);
      if (!tied) each[places[row % 2]] = 0.75F;  // the first or last token is the likeliest
      for (float& logit : each) logit = tied ? std::round(2 * logit) / 2 : logit + 120 * (row % 3 - 1);
      const Draw& draw = draws.at(row);
      for (const float setting : settings_for(draw, each)) settings.push_back(setting);
      if (draw.spoilt != 0) each[places[row % 3]] = draw.spoilt;
      logits.insert(logits.end(), each.begin(), each.end());
    }
    const auto matrix = [&](const std::vector<float>& values) {
      const int64_t cols = std::ssize(values) / rows;
      return t.filled(kF32, rows, cols, [&](int64_t row, int64_t col) { return values[row * cols + col]; });
    };
    return ops::Sample{matrix(logits), matrix(settings), t.integers(std::vector<int32_t>(rows, -7))};
  }
};

void add_cases(CasesOf<ops::Sample>& cases) {
  cases.add("37", SampleCase{37, 20});
  cases.add("5001_tied", SampleCase{.vocabulary = 5001, .likely = 1500, .tied = true});
  cases.add("151937", SampleCase{.vocabulary = 151937, .likely = 1500, .rows = 4});
}

void add_like(Cases& cases, const ops::Sample& op) {
  cases.make<SampleCase>(op.logits.cols <= 1024 ? 515 : 5001, 200, false);
  cases.make<SampleCase>(op.logits.cols <= 1024 ? 515 : 5001, 200, true);
}

// The cases leave no room for another choice.
void add_errors(ErrorModel& /*m*/, const ops::Sample& /*op*/) {}

}  // namespace

TEMPER_SAMPLE_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
