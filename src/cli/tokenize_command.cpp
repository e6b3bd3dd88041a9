#include <fmt/ranges.h>

#include "base/error.h"
#include "base/json.h"
#include "cli/commands.h"
#include "jobs/tune.h"

namespace temper::cli {
namespace {

constexpr int64_t kMaxTokenizeBytes = 256 * kMiB;

struct TokenizeOptions {
  std::string model;

  void declare(OptionTable& table) { declare_model_name(table, model); }
};

int run_tokenize(const TokenizeOptions& options, bool json) {
  const TextCodec codec = open_codec(find_model(options.model, "", ModelFiles::kTokenizer));
  const std::string text = read_stream(stdin, "standard input", kMaxTokenizeBytes);
  const std::vector<int32_t> ids = naming("standard input", [&] { return codec.encode(text); });
  if (json) {
    print_json({{"ids", ids}});
  } else {
    print(fmt::format("{}\n", fmt::join(ids, " ")));
  }
  return 0;
}

}  // namespace

Command tokenize_command() { return {"tokenize", "Print the token ids of standard input", run_tokenize}; }

}  // namespace temper::cli
