#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backend/backend.h"

// Where a step's time goes, and how little it could be.
namespace temper {

// Totals for one kind of op.
struct OpTime {
  std::string name;  // "rope", "matmul nt n=4096 k=14336 nf4"
  int64_t calls = 0;
  double seconds = 0;  // on the device
  // The least that the calls need: the multiplications and additions of their matrix products, and each byte
  // that they read or write, once.
  double operations = 0;
  double bytes = 0;
};

// Calls prepared `work` with replay off, and gives its ops, those that took longest first. Copies to and from
// the host are not ops. Each call's time includes its launch, some 3 microseconds on an H100, most of which
// replay would hide.
std::vector<OpTime> profile(Backend& backend, const std::function<void()>& work);

// Of the activation type, to time ops on: chips run faster on zeros, which take less power.
Tensor random_square(Backend& backend, int64_t side);

// Prepares `ops` and runs them in turn, for about `seconds` or at least once, after a warm-up. They are timed
// together, so launches overlap the work as they do in a step. The totals are of one turn, with no name.
OpTime time_ops(Backend& backend, const std::vector<ops::Op>& ops, double seconds, bool replayed = false);

struct Limits {
  double bytes_per_second = 0;       // read and written by a large Copy
  double operations_per_second = 0;  // of a large Matmul on random values
};

// Takes about half a second and up to 300 MB of the device's memory. It calls Backend::prepare, so no scratch
// tensor may be alive.
Limits measure_limits(Backend& backend);

// The time that those calls would take at the tighter of the two limits.
double limit_seconds(const OpTime& op, const Limits& limits);

}  // namespace temper
