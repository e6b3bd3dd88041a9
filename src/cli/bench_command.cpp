#include <fmt/format.h>

#include "base/json.h"
#include "cli/commands.h"
#include "jobs/bench.h"

namespace temper::cli {
namespace {

void print_profile(const Json& profile) {
  print(
      fmt::format("\nLimits: a copy moves {:.0f} GB/s, and a large product does {:.0f} GFLOP/s\n{:<40} {:>6} "
                  "{:>10} {:>10}\n",
                  profile.at("copy_gb_per_s").get<double>(), profile.at("matmul_gflop_per_s").get<double>(),
                  "op", "calls", "ms", "limit"));
  double total = 0;
  double total_limit = 0;
  for (const Json& op : profile.at("ops")) {
    const auto ms = op.at("ms").get<double>();
    const auto limit = op.at("limit_ms").get<double>();
    print(fmt::format("{:<40} {:>6} {:>10.2f} {:>10.2f}\n", op.at("op").get<std::string>(),
                      op.at("calls").get<int64_t>(), ms, limit));
    total += ms;
    total_limit += limit;
  }
  print(fmt::format("{:<47} {:>10.2f} {:>10.2f}\n", "total", total, total_limit));
}

void print_figures(const Json& figures, bool json) {
  if (json) return print_json(figures);
  for (const auto& [key, value] : figures.items()) {
    if (value.is_object()) continue;  // the profile
    print(fmt::format("{:<20} {}\n", key,
                      value.is_number_float() ? fmt::format("{:.2f}", value.get<double>()) : to_text(value)));
  }
  if (figures.contains("profile")) print_profile(figures.at("profile"));
}

int run_bench_train(const BenchTrainOptions& options, bool json) {
  const Json figures = bench_training(options, [&](const auto&... plan) { print_plan(plan..., json); });
  if (!options.dry_run) print_figures(figures, json);
  return 0;
}

int run_bench_generate(const BenchGenerateOptions& options, bool json) {
  print_figures(bench_generation(options), json);
  return 0;
}

}  // namespace

Command bench_train_command() { return {"bench train", "Time training steps", run_bench_train}; }

Command bench_generate_command() {
  return {"bench generate", "Time a prompt and its answer", run_bench_generate};
}

}  // namespace temper::cli
