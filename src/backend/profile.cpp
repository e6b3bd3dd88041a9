#include "backend/profile.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "base/error.h"
#include "base/integers.h"
#include "base/random.h"

namespace temper {
namespace {

double elements(const Tensor& tensor) { return static_cast<double>(tensor.rows * tensor.cols); }

double bytes_of(const Tensor& tensor) {
  return static_cast<double>(is_quantized(tensor.type) ? tensor.extent()
                                                       : tensor.rows * tensor.cols * size_of(tensor.type));
}

// The bytes of a table's rows that `used` lookups leave untouched.
double unused_bytes(const Tensor& table, int64_t used) {
  return bytes_of(table) * static_cast<double>(std::max<int64_t>(0, table.rows - used)) /
         static_cast<double>(table.rows);
}

std::string kind_of(const ops::Op& op) {
  if (const auto* copy = std::get_if<ops::Copy>(&op); copy != nullptr && is_quantized(copy->from.type))
    return fmt::format("copy {}", name_of(copy->from.type));
  if (const auto* project = std::get_if<ops::Project>(&op)) {
    std::string types;
    for (const Tensor& weight : project->weights)
      types += weight ? fmt::format(" {}", name_of(weight.type)) : "";
    return fmt::format("project n={} k={}{}", project->out.cols * (project->gate ? 2 : 1), project->x.cols,
                       types);
  }
  const auto* product = std::get_if<ops::Matmul>(&op);
  if (product == nullptr) return std::string(ops::name_of(op));
  // The size left out is the count of tokens.
  if (product->layout == ops::Layout::kTN)
    return fmt::format("matmul tn m={} n={}", product->out.rows, product->out.cols);
  return fmt::format("matmul {} n={} k={} {}", product->layout == ops::Layout::kNT ? "nt" : "nn",
                     product->out.cols, product->depth(), name_of(product->b.type));
}

// Finds what each op needs.
class CostCounter {
 public:
  explicit CostCounter(Backend& backend) : backend_(backend) {}

  void add(ops::Op op, OpTime& total) {
    ++total.calls;
    for (const ops::Operand& operand : ops::operands_of(op))
      total.bytes += bytes_of(*operand.tensor) * (operand.access == ops::Access::kReadWrite ? 2 : 1);
    std::visit([&](const auto& each) { adjust(each, total); }, op);
  }

 private:
  struct Seen {
    double pairs = 0;  // of a query and a key
    int64_t keys = 0;  // by any query
  };

  // For each op that has products, or does not go through all of its operands.
  template <class Op>
  void adjust(const Op& /*op*/, OpTime& /*total*/) {}

  static void adjust(const ops::GatherRows& op, OpTime& total) {
    total.bytes -= unused_bytes(op.table, op.index.cols);
  }

  static void adjust(const ops::GatherRowsBackward& op, OpTime& total) {
    total.bytes -= 2 * unused_bytes(op.grad_table, op.index.cols);
  }

  static void adjust(const ops::Rope& op, OpTime& total) {
    const double unrotated = 1 - static_cast<double>(op.table.cols) / static_cast<double>(op.head_size);
    total.bytes -= unused_bytes(op.table, op.x.rows) + 2 * unrotated * bytes_of(op.x);
  }

  static void adjust(const ops::AdamW& op, OpTime& total) {
    total.bytes -= bytes_of(op.working);  // it is only written
  }

  static void adjust(const ops::Matmul& op, OpTime& total) {
    total.operations += 2 * elements(op.out) * static_cast<double>(op.depth() + op.extra_depth());
  }

  static void adjust(const ops::LoraBackward& op, OpTime& total) {
    total.operations += 2 * thin_product(op.grad_out, op.lora.down);
  }

  static void adjust(const ops::SwiGlu& op, OpTime& total) {
    total.operations += thin_product(op.out, op.out_lora.down);
  }

  static void adjust(const ops::SwiGluBackward& op, OpTime& total) {
    total.operations += 5 * thin_product(op.grad_out, op.out_lora.grad_down);
  }

  static void adjust(const ops::Project& op, OpTime& total) {
    for (size_t p = 0; p < op.weights.size(); ++p)
      total.operations +=
          2 * static_cast<double>(op.x.rows) * (elements(op.weights[p]) + elements(op.lora_b[p]));
  }

  // The cache is only written, and only in the tokens' slots.
  static void adjust(const ops::StoreKeys& op, OpTime& total) {
    total.bytes -= 4 * bytes_of(op.keys) - 2 * bytes_of(op.k);
    if (op.table) total.bytes -= unused_bytes(op.table, op.q.rows);
  }

  static void adjust(const ops::LogitPenalty& op, OpTime& total) {
    total.bytes -= 2 * (bytes_of(op.logits) - bytes_of(op.shifts));
  }

  void adjust(const ops::Attention& op, OpTime& total) { add_attention(op, op.k, 2, total); }
  void adjust(const ops::CachedAttention& op, OpTime& total) { add_attention(op, op.keys, 2, total); }

  // The scores again, and four gradients.
  void adjust(const ops::AttentionBackward& op, OpTime& total) {
    add_attention(op.forward, op.forward.k, 5, total);
  }

  static double thin_product(const Tensor& wide, const Tensor& thin) {
    return 2 * elements(wide) * static_cast<double>(thin.cols);
  }

  template <class AnyAttention>
  void add_attention(const AnyAttention& op, const Tensor& keys, int products, OpTime& total) {
    const Seen seen = seen_by(op);
    total.operations += 2 * products * seen.pairs * static_cast<double>(op.q.cols);
    total.bytes -= 2 * unused_bytes(keys, seen.keys);
  }

  // Reading makes the host wait, so layers that share their ranges share the answer.
  template <class AnyAttention>
  Seen seen_by(const AnyAttention& op) {
    const auto [known, is_new] =
        seen_.try_emplace({backend_.write_count(), op.key_begin.buffer.get(), op.key_begin.offset,
                           op.key_end.buffer.get(), op.key_end.offset, op.q.rows});
    Seen& seen = known->second;
    if (!is_new) return seen;
    std::vector<int32_t> begins(op.q.rows);
    std::vector<int32_t> ends(op.q.rows);
    backend_.read(op.key_begin, DType::kI32, begins.data());
    backend_.read(op.key_end, DType::kI32, ends.data());
    // Sorting the bounds apart changes neither how many keys the ranges cover nor how often.
    std::ranges::sort(begins);
    std::ranges::sort(ends);
    for (size_t i = 0; i < ends.size(); ++i) {
      seen.pairs += ends[i] - begins[i];
      seen.keys += ends[i] - std::max(begins[i], i == 0 ? 0 : ends[i - 1]);
    }
    return seen;
  }

  Backend& backend_;
  std::map<std::tuple<int64_t, void*, int64_t, void*, int64_t, int64_t>, Seen> seen_;
};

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

// Chips run faster on zeros, which take less power.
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

double seconds_per_call(Backend& backend, const ops::Op& op, int64_t calls) {
  const Timing timing = backend.time([&] {
    for (int64_t i = 0; i < calls; ++i) backend.run(op);
  });
  return std::max(timing() / static_cast<double>(calls), 1e-7);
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
    backend.prepare([&] { backend.run(op); });
    backend.run(op);
    const double once = std::min(seconds_per_call(backend, op, 1), seconds_per_call(backend, op, 1));
    const double growth =
        static_cast<double>(std::min(side * kSideGrowth, last_side)) / static_cast<double>(side);
    if (side < last_side && once * std::pow(growth, trial.order) < kLongestCall) continue;
    const auto calls = static_cast<int64_t>(std::ceil(trial.seconds / once));
    return trial.unit * std::pow(side, trial.order) / seconds_per_call(backend, op, calls);
  }
}

}  // namespace

std::vector<OpTime> profile(Backend& backend, const std::function<void()>& work) {
  std::map<std::string, OpTime> totals;
  std::vector<std::pair<OpTime*, Timing>> timings;
  CostCounter counter(backend);
  backend.observe([&](const ops::Op& op, const std::function<void()>& run) {
    OpTime& total = totals[kind_of(op)];
    counter.add(op, total);
    timings.emplace_back(&total, backend.time(run));
  });
  const std::shared_ptr<void> done(nullptr, [&](void*) { backend.observe(nullptr); });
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
