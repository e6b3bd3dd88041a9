#pragma once

// ops::LogitPenalty and ops::Sample.
// Constants, such as: BIN_BITS=4 LISTED=6

struct LogitPenaltyParams {
  long count;
};

struct SampleParams {
  long logits_stride, settings_stride;
  int vocabulary;
  int summaries;  // for each row
};

#ifdef ON_GPU

FUNCTION void logit_penalty(Thread t, LogitPenaltyParams p, GROUP Reduction& /*shared*/, DEVICE float* logits,
                            DEVICE const int* ids, DEVICE const float* divisors, DEVICE const float* shifts) {
  const long j = index_in_grid(t);
  if (j >= p.count) return;
  const float z = logits[ids[j]];
  logits[ids[j]] = (z > 0.0F ? z / divisors[j] : z * divisors[j]) + shifts[j];
}

#ifdef BIN_BITS

// ops::Sample, in two launches. `summarize` spreads each row (group_y) over many groups, which find its
// extremes. `sample` has one group for each row, and with a temperature of 0 only joins those.
//
// Otherwise each token gets a key: its logit's depth below the highest, as a fixed-point number of 30 bits,
// and then its id. Top-k, top-p and the choice itself all ask for the first key at which a running sum passes
// a target. A search finds that key BIN_BITS at a time. In each sweep, every thread adds the tokens that are
// still candidates to a histogram of its own, and lists the first LISTED of them. Once no list overflows, the
// row is not read again.

typedef SampleParams Params;
typedef unsigned long Key;

#define LARGEST_FLOAT 3.402823466e38F
// Lighter tokens are left out: a million of them weigh less than a rounding of the total.
#define LIGHTEST_OCTAVE 44.0F

enum { kBins = 1 << BIN_BITS, kKeyBits = 62 };
enum { kTemperature = 0, kTopK = 1, kTopP = 2, kMinP = 3, kUniform = 4 };  // as ops::SampleSetting

struct alignas(16) Shared {
  float histogram[kBins][THREADS];
  float listed_logit[LISTED + 1][THREADS];
  int listed_id[LISTED + 1][THREADS];
  float sums[2][kBins];  // of the histograms: for the keys' first digit, and for a later one
  Reduction reduction;
};

// A logit that is not finite counts as the highest, with id -1. Ids are below 2^24, so floats hold them.
struct Extremes {
  float highest, id, lowest;
};

FUNCTION Extremes no_extremes() { return {-LARGEST_FLOAT, LARGEST_FLOAT, LARGEST_FLOAT}; }

FUNCTION Extremes join(Extremes a, Extremes b) {
  const bool first = a.highest > b.highest || (a.highest == b.highest && a.id < b.id);
  return {first ? a.highest : b.highest, first ? a.id : b.id, -maximum(-a.lowest, -b.lowest)};
}

FUNCTION Extremes extremes_of_group(Thread t, GROUP Shared& shared, Extremes own) {
  Extremes all;
  all.highest = group_maximum(t, shared.reduction, own.highest);
  all.id = -group_maximum(t, shared.reduction, own.highest == all.highest ? -own.id : -LARGEST_FLOAT);
  all.lowest = -group_maximum(t, shared.reduction, -own.lowest);
  return all;
}

FUNCTION void summarize(Thread t, Params p, GROUP Shared& shared, DEVICE const float* logits,
                        DEVICE float* summaries) {
  const int col = 8 * int(index_in_grid(t));
  const Vec8 vec = load_vec(logits + t.group_y * p.logits_stride + col, p.vocabulary - col);
  Extremes own = no_extremes();
  UNROLL for (int i = 0; i < 8; ++i) {
    const bool finite = (as_bits(vec.value[i]) & 0x7f800000U) != 0x7f800000U;
    const Extremes one = {finite ? vec.value[i] : LARGEST_FLOAT, finite ? float(col + i) : -1.0F,
                          vec.value[i]};
    if (col + i < p.vocabulary) own = join(own, one);
  }
  const Extremes all = extremes_of_group(t, shared, own);
  const Chunk summary = {{as_bits(all.highest), as_bits(all.id), as_bits(all.lowest), 0U}};
  if (t.index == 0) store_chunk(summaries + 4 * (t.group_y * p.summaries + t.group_x), summary);
}

struct Row {
  DEVICE const float* logits;
  int vocabulary;
  float highest;
  float to_depth, to_octaves;  // from the distance below the highest
  float lightest;              // the least weight of a candidate
};

FUNCTION float depth_of(LOCAL const Row& row, float logit) { return (row.highest - logit) * row.to_depth; }

// Depths of 2^30 are beyond every search.
FUNCTION Key key_of(LOCAL const Row& row, float logit, int id) {
  return (Key(unsigned(int(-maximum(-depth_of(row, logit), -1073741824.0F)))) << 32) | unsigned(id);
}

FUNCTION float weight_of(LOCAL const Row& row, float logit) {
  return power_of_two((logit - row.highest) * row.to_octaves);
}

// What a sweep looks for. The candidates lie from `first` to `last`, and their digit starts at bit `shift`.
struct Window {
  Key first, last;
  int shift;
  bool counting;  // each measures 1, rather than its weight
};

FUNCTION Window window_up_to(Key last, bool counting) { return {0, last, kKeyBits - BIN_BITS, counting}; }

// What a thread has met in a sweep.
struct Tally {
  int candidates, last_id;
  float weight;  // of the window's tokens, also those too light to be candidates
};

// This has no branch, so that the work on neighbouring tokens overlaps.
template <bool kListing>
FUNCTION void visit(Thread t, GROUP Shared& shared, LOCAL const Row& row, LOCAL const Window& window,
                    LOCAL Tally& tally, float logit, int id) {
  const Key key = key_of(row, logit, id);
  const float any_weight = weight_of(row, logit);
  const bool inside = key - window.first <= window.last - window.first && id < row.vocabulary;
  const bool candidate = inside && any_weight >= row.lightest;
  tally.weight += inside ? any_weight : 0.0F;
  const float measure = window.counting ? 1.0F : any_weight;
  shared.histogram[int(key >> window.shift) & (kBins - 1)][t.index] += candidate ? measure : 0.0F;
  if (kListing) {  // the next token takes the place of one that is no candidate
    shared.listed_logit[smaller(tally.candidates, LISTED)][t.index] = logit;
    shared.listed_id[smaller(tally.candidates, LISTED)][t.index] = id;
  }
  tally.candidates += candidate ? 1 : 0;
  tally.last_id = candidate ? id : tally.last_id;
}

FUNCTION Vec8 vec_at(LOCAL const Row& row, int col) {
  return load_vec(row.logits + col, row.vocabulary - col);
}

// Skips the vectors that have no depth near the window's, with a margin for rounding its bounds.
FUNCTION void visit_row(Thread t, GROUP Shared& shared, LOCAL const Row& row, LOCAL const Window& window,
                        LOCAL Tally& tally) {
  enum { kJump = 8 * THREADS };
  const float shallowest = float(int(window.first >> 32)) * 0.999999F;
  const float deepest = float(int(window.last >> 32) + 1) * 1.000001F;
  Vec8 ahead[2];
  UNROLL for (int j = 0; j < 2; ++j) ahead[j] = vec_at(row, 8 * t.index + j * kJump);
  NO_UNROLL for (int first = 8 * t.index; first < row.vocabulary; first += 2 * kJump) {
    const Vec8 vecs[2] = {ahead[0], ahead[1]};
    UNROLL for (int j = 0; j < 2; ++j) ahead[j] = vec_at(row, first + (2 + j) * kJump);
    UNROLL for (int j = 0; j < 2; ++j) {
      int near = 0;
      UNROLL for (int i = 0; i < 8; ++i) {
        const float depth = depth_of(row, vecs[j].value[i]);
        near |= int(depth >= shallowest) & int(depth <= deepest);
      }
      if (near == 0) continue;
      UNROLL for (int i = 0; i < 8; ++i) {
        visit<true>(t, shared, row, window, tally, vecs[j].value[i], first + j * kJump + i);
      }
    }
  }
}

// Sums the threads' histograms, and clears them.
FUNCTION void sum_histograms(Thread t, GROUP Shared& shared, GROUP float* sums) {
  UNROLL for (int first = 0; first < kBins; first += kWaves) {
    const int bin = first + t.wave;
    if (bin >= kBins) continue;
    float sum = 0.0F;
    UNROLL for (int i = 0; i < kWaves; ++i) {
      sum += shared.histogram[bin][i * WAVE + t.lane];
      shared.histogram[bin][i * WAVE + t.lane] = 0.0F;
    }
    UNROLL for (int mask = WAVE / 2; mask > 0; mask /= 2) sum += shuffle_xor(sum, mask);
    if (t.lane == 0) sums[bin] = sum;
  }
  barrier();
}

struct Sweep {
  Tally own;
  int listed;    // the length of the thread's list, or -1 in every thread if one has overflowed
  bool is_last;  // there was one candidate
};

// Goes through the row, or through the lists if an earlier sweep has `listed` every candidate.
FUNCTION Sweep sweep(Thread t, GROUP Shared& shared, LOCAL const Row& row, LOCAL const Window& window,
                     int listed, GROUP float* sums) {
  Tally tally = {0, 0, 0.0F};
  NO_UNROLL for (int i = 0; i < listed; ++i) {
    visit<false>(t, shared, row, window, tally, shared.listed_logit[i][t.index],
                 shared.listed_id[i][t.index]);
  }
  if (listed < 0) visit_row(t, shared, row, window, tally);
  const float overflow = 2.0F * LISTED * THREADS;
  const float count =
      group_sum(t, shared.reduction, tally.candidates > LISTED ? overflow : float(tally.candidates));
  sum_histograms(t, shared, sums);
  return {tally, listed < 0 && count < overflow ? tally.candidates : listed, count <= 1.0F};
}

// A running sum on its way to a target, which it must pass or only reach.
struct Progress {
  float sum, target;
  bool must_pass;
};

FUNCTION bool arrives(Progress progress, float measure) {
  return progress.must_pass ? progress.sum + measure > progress.target
                            : progress.sum + measure >= progress.target;
}

// Narrows the window to the bin in which the sum arrives or, should rounding keep it short, to the last that
// has a candidate.
FUNCTION void descend(GROUP const float* sums, LOCAL Window& window, LOCAL Progress& progress) {
  int chosen = 0;
  float pending = 0.0F;  // the chosen bin's measure
  UNROLL for (int bin = 0; bin < kBins; ++bin) {
    const float measure = sums[bin];
    if (measure > 0.0F && (pending == 0.0F || !arrives(progress, pending))) {
      progress.sum += pending;
      pending = measure;
      chosen = bin;
    }
  }
  window.first |= Key(chosen) << window.shift;
  const Key last = window.first + (Key(1) << window.shift) - 1;
  if (last < window.last) window.last = last;
  window.shift = larger(window.shift - BIN_BITS, 0);
}

struct Found {
  Key key;
  float weight;  // the running sum with this token, where that is of weights
};

// Continues from a sweep over all of `window`, which has left sums[0]. Where that was `listed`, the lists are
// kept.
FUNCTION Found search(Thread t, GROUP Shared& shared, LOCAL const Row& row, Window window, int listed,
                      Progress progress) {
  GROUP const float* sums = shared.sums[0];
  Sweep latest;
  do {
    descend(sums, window, progress);
    latest = sweep(t, shared, row, window, listed, shared.sums[1]);
    sums = shared.sums[1];
    listed = latest.listed;
  } while (!latest.is_last);
  const int id = int(group_maximum(t, shared.reduction, float(latest.own.last_id)));
  return {key_of(row, row.logits[id], id), progress.sum + weight_of(row, row.logits[id])};
}

// The token of a row that is not greedy. The likeliest one weighs 1.
FUNCTION int draw(Thread t, GROUP Shared& shared, Row row, Vec8 settings, int likeliest) {
  UNROLL for (int bin = 0; bin < kBins; ++bin) shared.histogram[bin][t.index] = 0.0F;
  Key last = (Key(1) << kKeyBits) - 1;
  const float top_k = settings.value[kTopK];
  if (top_k >= 1.0F && top_k < float(row.vocabulary)) {
    const Window all = window_up_to(last, true);
    const Progress counted = {0.0F, top_k, false};
    last = search(t, shared, row, all, sweep(t, shared, row, all, -1, shared.sums[0]).listed, counted).key;
  }

  // Top-p is a share of all that top-k has left, so tokens below min-p are weighed but are no candidates.
  row.lightest = -maximum(-settings.value[kMinP], -1.0F);
  const Sweep first = sweep(t, shared, row, window_up_to(last, false), -1, shared.sums[0]);
  float kept = 0.0F;
  UNROLL for (int bin = 0; bin < kBins; ++bin) kept += shared.sums[0][bin];
  const Progress nucleus = {0.0F, settings.value[kTopP] * group_sum(t, shared.reduction, first.own.weight),
                            false};
  if (arrives(nucleus, 1.0F)) return likeliest;
  const Window window = window_up_to(last, false);
  if (settings.value[kTopP] < 1.0F && nucleus.target < kept) {
    const Found edge = search(t, shared, row, window, first.listed, nucleus);
    last = edge.key;
    kept = edge.weight;
  }

  const Progress choice = {0.0F, settings.value[kUniform] * kept, true};
  if (arrives(choice, 1.0F)) return likeliest;
  const Key chosen = search(t, shared, row, window, first.listed, choice).key;
  return int(unsigned(chosen < last ? chosen : last));  // the two searches round differently
}

FUNCTION void sample(Thread t, Params p, GROUP Shared& shared, DEVICE const float* logits,
                     DEVICE const float* all_settings, DEVICE const float* summaries, DEVICE int* tokens) {
  const Vec8 settings = load_vec(all_settings + t.group_x * p.settings_stride, 8);
  Extremes own = no_extremes();
  for (int i = t.index; i < p.summaries; i += THREADS) {
    const Chunk summary = load_chunk(summaries + 4 * (t.group_x * p.summaries + i));
    const Extremes each = {as_float(summary.word[0]), as_float(summary.word[1]), as_float(summary.word[2])};
    own = join(own, each);
  }
  const Extremes all = extremes_of_group(t, shared, own);
  int token = int(all.id);
  if (token >= 0 && settings.value[kTemperature] > 0.0F) {
    // The bounds keep every factor finite. Depths span the row, or as much of it as has any weight.
    const float temperature = maximum(-maximum(-settings.value[kTemperature], -1e25F), 1e-25F);
    const float span = -maximum(all.lowest - all.highest, -LIGHTEST_OCTAVE * LN_2 * temperature);
    const Row row = {logits + t.group_x * p.logits_stride, p.vocabulary,         all.highest,
                     1.07e9F / maximum(span, 1e-24F),      LOG2_E / temperature, 0.0F};
    token = draw(t, shared, row, settings, token);
  }
  if (t.index == 0) tokens[t.group_x] = token;
}

#endif

#endif
