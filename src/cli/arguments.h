#pragma once

#include <CLI/CLI.hpp>
#include <set>

#include "backend/devices/devices.h"
#include "data/files/read_options.h"
#include "plan/plan.h"
#include "text/chat/text_options.h"

// The kinds of value, and the options, that commands share. CLI11 is slow to compile, so only the sources
// that declare options include this.
namespace temper::cli {

constexpr double kMaxCount = 1e9;
constexpr double kMaxTokens = 1 << 24;

// CLI11's own ranges let NaN through, and its integers read "010" as octal.
CLI::Validator between(double low, double high, bool whole);

// An unset shell variable must not mean "none".
std::string not_empty(const std::string& text);

// "a, b" as a and b.
std::set<std::string> names_in(const std::string& text);

template <class Number>
CLI::Option* add_number(CLI::App* app, const char* name, const std::function<void(const Number&)>& set,
                        double low, double high, const char* help) {
  constexpr bool kWhole = std::is_integral_v<Number>;
  return app->add_option_function<Number>(name, set, help)
      ->transform(between(low, high, kWhole))
      ->type_name(kWhole ? "N" : "X");
}

// These two set a plain or an optional number.
template <class Target>
CLI::Option* add_count(CLI::App* app, const char* name, Target& target, double low, double high,
                       const char* help) {
  return add_number<int64_t>(app, name, [&target](int64_t value) { target = value; }, low, high, help);
}

template <class Target>
CLI::Option* add_real(CLI::App* app, const char* name, Target& target, double low, double high,
                      const char* help) {
  return add_number<double>(app, name, [&target](double value) { target = value; }, low, high, help);
}

void add_seed(CLI::App* app, uint64_t& seed, const char* help);
void add_device(CLI::App* app, DeviceOptions& device);
// --quantize and --memory-limit.
void add_memory(CLI::App* app, std::string& quantize, PlanOptions& plan,
                const std::vector<std::string>& types = {"none", "nf4", "int8"});
void add_model_name(CLI::App* app, std::string& model);
void add_data(CLI::App* app, std::string& data, std::optional<int64_t>& max_length);
void add_reading(CLI::App* app, ReadOptions& read);
// --system, --thinking and the like.
void add_text(CLI::App* app, TextOptions& text);
void add_plan(CLI::App* app, PlanOptions& plan, bool training);
void add_dry_run(CLI::App* app, bool& dry_run);

template <class Options>
void add_model(CLI::App* app, Options& options) {
  add_model_name(app, options.model);
  app->add_option("--adapter", options.adapter, "A LoRA adapter's folder, to apply to MODEL")
      ->check(not_empty)
      ->type_name("DIR");
  add_text(app, options.text);
  add_memory(app, options.quantize, options.plan);
  add_device(app, options.device);
}

}  // namespace temper::cli
