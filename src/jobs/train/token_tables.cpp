#include "jobs/train/train_data.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoints/weights.h"
#include "models/language/decoder_config.h"
#include "models/language/files/model_source.h"
#include "text/files/text_config.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {
namespace {

// Rows closer than this share of a usual row's length count as the same. Untrained rows are far closer. The
// row of a token that only instruction tuning has trained may be short, but is far longer than this.
constexpr double kSameRow = 1e-3;
constexpr int64_t kSampledRows = 101;
constexpr size_t kNamedTokens = 8;

std::vector<float> row_of(const HostTensor& table, int64_t id) {
  std::vector<float> row(table.shape[1]);
  decode_rows(table, id, 1, row.data());
  return row;
}

double usual_length(const HostTensor& table) {
  std::vector<double> squares;
  for (int64_t i = 0; i < kSampledRows; ++i) {
    const std::vector<float> row = row_of(table, i * table.shape[0] / kSampledRows);
    const double square = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    squares.push_back(std::isfinite(square) ? square : 0);
  }
  std::nth_element(squares.begin(), squares.begin() + kSampledRows / 2, squares.end());
  return std::sqrt(squares[kSampledRows / 2]);
}

bool are_within(double distance, const std::vector<float>& a, const std::vector<float>& b) {
  double left = distance * distance;
  for (size_t i = 0; i < a.size() && left > 0; ++i) left -= std::pow(a[i] - b[i], 2);
  return left > 0;
}

struct Untrained {
  std::set<int32_t> twins;  // added tokens with the same row as another
  std::set<int32_t> near_zero;
};

void find_untrained(const HostTensor& table, const std::vector<bool>& used, const Tokenizer& tokenizer,
                    Untrained& found) {
  const double distance = kSameRow * usual_length(table);
  const std::vector<float> zero(table.shape[1]);
  std::map<int32_t, std::vector<float>> used_added;
  for (int32_t id = 0; id < table.shape[0]; ++id) {
    if (!used[id]) continue;
    std::vector<float> row = row_of(table, id);
    if (are_within(distance, row, zero)) found.near_zero.insert(id);
    if (tokenizer.is_added(id)) used_added[id] = std::move(row);
  }
  for (int32_t other = 0; other < table.shape[0]; ++other) {
    if (!tokenizer.is_added(other)) continue;
    const std::vector<float> theirs = row_of(table, other);
    for (const auto& [id, row] : used_added) {
      if (id != other && are_within(distance, row, theirs)) found.twins.insert(id);
    }
  }
  release_pages(table);
}

std::string names_of(const std::set<int32_t>& ids, const TextCodec& codec) {
  std::vector<std::string> names;
  for (const int32_t id : ids) {
    if (names.size() < kNamedTokens) names.push_back(to_text(codec.decode({&id, 1})));
  }
  return fmt::format("{}{}", fmt::join(names, ", "),
                     ids.size() > names.size() ? fmt::format(" and {} more", ids.size() - names.size()) : "");
}

}  // namespace

void add_tables_to_adapter(ModelSpec& model, bool shapes_only) {
  Adapter& adapter = model.adapter.value();
  const DecoderConfig& config = model.config;
  adapter.frozen_modules.clear();
  adapter.token_rows.clear();
  if (adapter.whole_modules.empty()) adapter.ties_whole_modules = config.tied_embeddings;
  for (const char* module : {kEmbeddingModule, kHeadModule}) {
    if (!adapter.whole_modules.insert(module).second) continue;
    if (module == std::string_view(kHeadModule) && adapter.ties_whole_modules && config.tied_embeddings)
      continue;
    adapter.tensors[whole_module_key(module)] =
        shapes_only ? HostTensor{DType::kF32, {config.vocabulary, config.width}}
                    : decoded(peek_table(model, module));
  }
}

void check_for_untrained_tokens(ModelSpec& model, const Rows& rows, const TextCodec& codec, bool allowed) {
  const Adapter& adapter = model.adapter.value();
  if (model.config.tied_embeddings && adapter.ties_whole_modules && !adapter.whole_modules.empty()) return;
  std::vector<bool> inputs(model.config.vocabulary);
  std::vector<bool> targets(inputs.size());
  for (const Example* row : rows) {
    const int64_t length = length_of(*row);
    for (int64_t i = 0; i < length; ++i) {
      const int32_t id = row->ids[i];
      if (id >= model.config.vocabulary) continue;  // the decoder reports it
      if (i + 1 < length) inputs[id] = true;
      if (row->trained[i]) targets[id] = true;
    }
  }
  Untrained found;
  for (const auto& [module, used] : {std::pair{kEmbeddingModule, &inputs}, {kHeadModule, &targets}}) {
    if (!adapter.whole_modules.contains(module))
      find_untrained(peek_table(model, module), *used, codec.tokenizer(), found);
  }
  // Rows are worth learning from even if the model cannot learn where they end.
  const std::optional<int32_t> eos = codec.config().eos;
  if (!allowed &&
      std::any_of(found.twins.begin(), found.twins.end(), [&](int32_t id) { return id != eos; })) {
    fail(
        "the data uses {}, which this model never trained: it cannot tell them from other tokens, and LoRA "
        "cannot teach it to. Start from its instruct version, or add --train-embeddings (or "
        "--allow-untrained-tokens)",
        names_of(found.twins, codec));
  }
  found.near_zero.merge(found.twins);
  if (!found.near_zero.empty())
    warn("the data uses {}, which this model never trained: --train-embeddings would",
         names_of(found.near_zero, codec));
}

}  // namespace temper
