#pragma once

// ops::LogitPenalty.

typedef LogitPenaltyParams Params;
typedef Reduction Shared;

FUNCTION void penalize(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE float* logits,
                       DEVICE const int* ids, DEVICE const float* divisors, DEVICE const float* shifts) {
  const long j = index_in_grid(t);
  if (j >= p.count) return;
  const float z = logits[ids[j]];
  logits[ids[j]] = (z > 0.0F ? z / divisors[j] : z * divisors[j]) + shifts[j];
}
