#include "backend/profile.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "base/integers.h"
#include "base/random.h"
#include "base/scope_exit.h"

namespace temper {
namespace {

void count_call(ops::Op op, const ops::ReadIntegers& read, OpTime& total) {
  ++total.calls;
  for (const ops::Operand& operand : ops::operands_of(op))
    total.bytes += ops::bytes_of(*operand.tensor) * (operand.access == ops::kReadWrite ? 2 : 1);
  const ops::Cost cost = ops::cost_of(op, read);
  total.operations += cost.operations;
  total.bytes -= cost.skipped_bytes;
}

constexpr int64_t kMaxTrialBytes = 280 * kMiB;
constexpr int64_t kFirstSide = 128;
constexpr int64_t kLastSide = 8192;
constexpr int64_t kSideGrowth = 4;
constexpr int64_t kRowPadding = 64;  // strides that are powers of two fall on few of the memory's channels
constexpr double kLongestCall = 0.1;

// An op from a random square to another. Its cost is the side to the power `order`, times `unit`.
struct Trial {
  std::function<ops::Op(const Tensor& from, const Tensor& to)> make;
  int order;
  double unit;
  double seconds;  // to sustain it for
};

double seconds_per_call(Backend& backend, const std::function<void()>& work, int64_t calls) {
  const Timing timing = backend.time([&] {
    for (int64_t i = 0; i < calls; ++i) work();
  });
  return std::max(timing() / static_cast<double>(calls), 1e-7);
}

// Prepares `work`, and gives a first idea of its seconds.
double warm_up(Backend& backend, const std::function<void()>& work) {
  backend.prepare(work);
  work();
  return std::min(seconds_per_call(backend, work, 1), seconds_per_call(backend, work, 1));
}

int64_t calls_in(double seconds, double once) { return static_cast<int64_t>(std::ceil(seconds / once)); }

std::vector<int32_t> read_integers(Backend& backend, const Tensor& row) {
  std::vector<int32_t> values(row.cols);
  backend.read(row, DType::kI32, values.data());
  return values;
}

// The rate on the largest square that fits and is done soon enough.
double sustained_rate(Backend& backend, const Trial& trial) {
  const DType type = backend.activation_type();
  const int64_t room = std::min(kMaxTrialBytes, backend.available_bytes() / 2);
  int64_t last_side = kLastSide;
  while (last_side > kFirstSide && 2 * last_side * (last_side + kRowPadding) * size_of(type) > room)
    last_side -= kFirstSide;

  for (int64_t side = kFirstSide;; side = std::min(side * kSideGrowth, last_side)) {
    const ops::Op op = trial.make(random_square(backend, side),
                                  backend.allocate(type, side, side + kRowPadding).slice_cols(0, side));
    const auto call = [&] { backend.run(op); };
    const double once = warm_up(backend, call);
    const double growth =
        static_cast<double>(std::min(side * kSideGrowth, last_side)) / static_cast<double>(side);
    if (side < last_side && once * std::pow(growth, trial.order) < kLongestCall) continue;
    return trial.unit * std::pow(side, trial.order) /
           seconds_per_call(backend, call, calls_in(trial.seconds, once));
  }
}

}  // namespace

std::vector<OpTime> profile(Backend& backend, const std::function<void()>& work) {
  std::map<std::string, OpTime> totals;
  std::vector<std::pair<OpTime*, Timing>> timings;
  // Reading makes the host wait, so layers that share their key ranges share one reading.
  std::map<std::tuple<int64_t, void*, int64_t, int64_t>, std::vector<int32_t>> readings;
  const ops::ReadIntegers read = [&](const Tensor& tensor) {
    const auto [known, is_new] =
        readings.try_emplace({backend.write_count(), tensor.buffer.get(), tensor.offset, tensor.cols});
    if (is_new) known->second = read_integers(backend, tensor);
    return known->second;
  };
  backend.observe([&](const ops::Op& op, const std::function<void()>& run) {
    OpTime& total = totals[ops::kind_of(op)];
    count_call(op, read, total);
    timings.emplace_back(&total, backend.time(run));
  });
  const ScopeExit done([&] { backend.observe(nullptr); });
  work();

  for (const auto& [total, timing] : timings) total->seconds += timing();
  std::vector<OpTime> times;
  for (auto& [name, total] : totals) {
    total.name = name;
    times.push_back(std::move(total));
  }
  std::sort(times.begin(), times.end(), [](const auto& a, const auto& b) { return a.seconds > b.seconds; });
  return times;
}

Tensor random_square(Backend& backend, int64_t side) {
  const Tensor padded = backend.allocate(backend.activation_type(), side, side + kRowPadding);
  const int64_t rows = std::min<int64_t>(side, 512);
  std::vector<float> values(rows * padded.cols);
  Random random(1);
  for (float& value : values) value = random.symmetric(1);
  for (int64_t row = 0; row < side; row += rows)
    backend.write(padded.slice_rows(row, std::min(rows, side - row)), DType::kF32, values.data());
  return padded.slice_cols(0, side);
}

OpTime time_ops(Backend& backend, const std::vector<ops::Op>& ops, double seconds, bool replayed) {
  const auto run_all = [&] {
    for (const ops::Op& op : ops) backend.run(op);
  };
  const auto round = [&] { replayed ? backend.replay("timed ops", run_all) : run_all(); };
  OpTime total;
  const double once = warm_up(backend, round);
  total.seconds = once < seconds ? seconds_per_call(backend, round, calls_in(seconds, once)) : once;
  for (const ops::Op& op : ops)
    count_call(op, [&](const Tensor& row) { return read_integers(backend, row); }, total);
  backend.release_workspace();
  return total;
}

Limits measure_limits(Backend& backend) {
  const auto copy = [](const Tensor& from, const Tensor& to) { return ops::Copy{from, to}; };
  const auto product = [](const Tensor& from, const Tensor& to) {
    const int64_t depth = from.cols / 2;
    return ops::Matmul{.a = from.slice_cols(0, depth), .b = from.slice_cols(depth, depth), .out = to};
  };
  const auto size = static_cast<double>(size_of(backend.activation_type()));
  return {sustained_rate(backend, {.make = copy, .order = 2, .unit = 2 * size, .seconds = 0.05}),
          sustained_rate(backend, {.make = product, .order = 3, .unit = 1, .seconds = 0.25})};
}

double limit_seconds(const OpTime& op, const Limits& limits) {
  return std::max(op.operations / limits.operations_per_second, op.bytes / limits.bytes_per_second);
}

}  // namespace temper
