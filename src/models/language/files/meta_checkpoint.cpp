#include "models/language/files/meta_checkpoint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "formats/checkpoint.h"
#include "formats/pytorch/pytorch.h"
#include "models/language/config_reader.h"

namespace temper {
namespace {

constexpr int64_t kLlama2Vocabulary = 32000;

int64_t meta_mlp_width(const JsonFields& fields, int64_t width) {
  const int64_t nominal = 8 * width / 3;
  const double scaled = fields.positive("ffn_dim_multiplier", 1) * static_cast<double>(nominal);
  if (scaled < 1 || scaled > 1 << 30)
    fields.reject("ffn_dim_multiplier", "a factor that gives a width of 1 to 2^30");
  return round_up(static_cast<int64_t>(scaled), fields.count("multiple_of", 256));
}

// Llama 1 and 2 write -1 for "ask the tokenizer". The head has a row for each of its tokens.
int64_t meta_vocabulary(const JsonFields& fields, const Path& folder) {
  if (const Json* size = fields.find("vocab_size"); size != nullptr && *size != -1)
    return fields.count("vocab_size");
  const std::vector<Path> shards = meta_shards(folder);
  if (shards.empty()) return kLlama2Vocabulary;
  const TensorMap tensors = read_pytorch(shards[0]);
  const auto head = tensors.find("output.weight");
  if (head == tensors.end() || head->second.shape.size() != 2 || head->second.count() == 0)
    fail("{}: expected the matrix output.weight", shards[0]);
  return head->second.shape[0] * std::ssize(shards);
}

RopeConfig meta_rope(const JsonFields& fields, const DecoderConfig& config) {
  RopeConfig rope{fields.positive("rope_theta", 10000)};
  if (!fields.flag("use_scaled_rope", false)) {
    fields.require("rope_scaling_factor", 1);
    return rope;
  }
  // Only their shapes tell Llama 3.2's 1B and 3B, which were stretched further, from 3.1 and 3.3.
  const bool small =
      (config.width == 2048 && config.layers == 16) || (config.width == 3072 && config.layers == 28);
  rope.llama3 = {fields.positive("rope_scaling_factor", small ? 32 : 8), 1, 4, 8192};
  return rope;
}

int64_t meta_context(const JsonFields& fields, const DecoderConfig& config) {
  if (config.rope.llama3) return 131072;         // Llama 3.1 to 3.3
  if (config.rope.theta == 500000) return 8192;  // Llama 3
  if (config.rope.theta > 10000) return 16384;   // Code Llama
  // Llama 1 has an epsilon of 1e-6, except at 65B, which differs from Llama 2's 70B in having no n_kv_heads.
  const bool llama1 =
      fields.find("n_kv_heads") == nullptr && (config.norm_epsilon < 5e-6F || config.width == 8192);
  return llama1 ? 2048 : 4096;
}

enum class ShardedBy { kNothing, kRows, kColumns, kEither };

struct MetaTensor {
  std::string_view name;  // Hugging Face's, within a layer if it belongs to one
  std::string_view meta_name;
  ShardedBy sharding;
  bool rotated = false;  // by RoPE
};

constexpr std::array kMetaTensors{
    MetaTensor{"model.embed_tokens.weight", "tok_embeddings.weight", ShardedBy::kEither},  // rows in Llama 3
    MetaTensor{"model.norm.weight", "norm.weight", ShardedBy::kNothing},
    MetaTensor{"lm_head.weight", "output.weight", ShardedBy::kRows},
    MetaTensor{"input_layernorm.weight", "attention_norm.weight", ShardedBy::kNothing},
    MetaTensor{"post_attention_layernorm.weight", "ffn_norm.weight", ShardedBy::kNothing},
    MetaTensor{"self_attn.q_proj.weight", "attention.wq.weight", ShardedBy::kRows, true},
    MetaTensor{"self_attn.k_proj.weight", "attention.wk.weight", ShardedBy::kRows, true},
    MetaTensor{"self_attn.v_proj.weight", "attention.wv.weight", ShardedBy::kRows},
    MetaTensor{"self_attn.o_proj.weight", "attention.wo.weight", ShardedBy::kColumns},
    MetaTensor{"mlp.gate_proj.weight", "feed_forward.w1.weight", ShardedBy::kRows},
    MetaTensor{"mlp.down_proj.weight", "feed_forward.w2.weight", ShardedBy::kColumns},
    MetaTensor{"mlp.up_proj.weight", "feed_forward.w3.weight", ShardedBy::kRows},
};

// The tensor's entry above, and its full name in the shards.
std::pair<MetaTensor, std::string> in_meta_terms(std::string_view name) {
  const auto* const found =
      std::find_if(kMetaTensors.begin(), kMetaTensors.end(),
                   [&](const MetaTensor& tensor) { return name.ends_with(tensor.name); });
  TEMPER_ASSERT(found != kMetaTensors.end());
  std::string_view layer = name.substr(0, name.size() - found->name.size());  // "model.layers.N." or nothing
  layer.remove_prefix(layer.find('.') + 1);
  return {*found, fmt::format("{}{}", layer, found->meta_name)};
}

class MetaWeights final : public Weights {
 public:
  MetaWeights(const Path& folder, const DecoderConfig& config)
      : files_(meta_shards(folder)), head_size_(config.head_size) {
    if (files_.empty())
      fail("{}: no weights: expected consolidated.00.pth beside {}", folder, kMetaParamsFile);
    for (const Path& file : files_) shards_.push_back(read_pytorch(file));
    const std::vector<int64_t>& q = part(0, "layers.0.attention.wq.weight").shape;
    if (q.size() == 2 && q[1] == config.width && q[0] > 0 && q[1] % q[0] == 0 &&
        q[1] / q[0] != std::ssize(files_))
      fail("{}: its tensors' shapes call for {} shards, found {}", folder, q[1] / q[0], files_.size());
  }

  // Llama 3.2 stores its embeddings a second time, as the head. Returns whether that copy was dropped.
  bool tie_head() {
    if (shards_.size() > 1) return false;
    const HostTensor embedding = part(0, "tok_embeddings.weight");
    const HostTensor head = part(0, "output.weight");
    if (!are_equal(embedding, head)) return false;
    release_pages(embedding);
    release_pages(head);
    shards_[0].erase("output.weight");
    return true;
  }

  DType type_of(const std::string& name) const override {
    const auto found = shards_[0].find(in_meta_terms(name).second);
    return found != shards_[0].end() && is_float(found->second.type) ? found->second.type : DType::kBF16;
  }

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    const auto [tensor, meta_name] = in_meta_terms(name);
    ShardedBy sharding = tensor.sharding;
    if (sharding == ShardedBy::kEither) {
      const std::vector<int64_t>& stored = part(0, meta_name).shape;
      sharding = stored.size() == 2 && stored[0] == shape[0] ? ShardedBy::kColumns : ShardedBy::kRows;
    }
    const std::vector<HostTensor> parts = take_parts(meta_name, shape, sharding);
    if (sharding == ShardedBy::kNothing) require_alike(meta_name, parts);
    if (sharding == ShardedBy::kNothing || (parts.size() == 1 && !tensor.rotated)) return parts[0];
    HostTensor whole = join(parts, shape, sharding, tensor.rotated);
    copies_.emplace_back(whole.owner, whole.bytes());
    return whole;
  }

  void finish() override {
    size_t frequencies = 0;
    for (size_t i = 0; i < shards_.size(); ++i) {
      frequencies +=
          std::erase_if(shards_[i], [](const auto& entry) { return entry.first.ends_with("rope.freqs"); });
      if (!shards_[i].empty())
        fail("{}: the model has no place for the tensor {:?}", files_[i], shards_[i].begin()->first);
    }
    if (frequencies > 0)
      inform("{}: RoPE frequencies come from {}, not from the stored rope.freqs", files_[0], kMetaParamsFile);
    // A memory plan counts on being able to drop the pages of any weight that is kept as it was taken.
    int64_t kept = 0;
    for (const auto& [owner, bytes] : copies_) kept += owner.expired() ? 0 : bytes;
    if (kept > 0) {
      inform("{} of joined or reordered tensors stay in host memory, whatever the memory limit",
             format_bytes(kept));
    }
  }

 private:
  const HostTensor& part(size_t shard, const std::string& name) const {
    const auto found = shards_[shard].find(name);
    if (found == shards_[shard].end()) fail("{}: the tensor {} is missing", files_[shard], name);
    return found->second;
  }

  std::vector<HostTensor> take_parts(const std::string& name, const std::vector<int64_t>& shape,
                                     ShardedBy sharding) {
    const int64_t count = sharding == ShardedBy::kNothing ? 1 : std::ssize(shards_);
    const size_t axis = sharding == ShardedBy::kColumns ? 1 : 0;
    std::vector<int64_t> wanted = shape;
    wanted[axis] /= count;
    std::vector<HostTensor> parts;
    for (size_t i = 0; i < shards_.size(); ++i) {
      const HostTensor& found = parts.emplace_back(part(i, name));
      if (found.shape != wanted || shape[axis] % count != 0 || !is_float(found.type)) {
        fail("{}: the tensor {} is {}{}, but {} calls for floats of shape {}{}", files_[i], name,
             name_of(found.type), found.shape, kMetaParamsFile, shape,
             count > 1 ? fmt::format(" in {} equal parts", count) : "");
      }
      if (found.type != parts[0].type) {
        fail("{}: the tensor {} is {}, but {} in the first shard", files_[i], name, name_of(found.type),
             name_of(parts[0].type));
      }
      shards_[i].erase(name);
    }
    return parts;
  }

  // Copies of one tensor may differ by rounding.
  void require_alike(const std::string& name, const std::vector<HostTensor>& copies) const {
    const auto is_near = [](float a, float b) { return std::abs(a - b) <= 0.02F * std::abs(a) + 1e-3F; };
    for (size_t i = 1; i < copies.size(); ++i) {
      if (!std::ranges::equal(copies[0].to_floats(), copies[i].to_floats(), is_near))
        fail("{}: its {} differs from the first shard's: the shards are not of one model", files_[i], name);
    }
  }

  HostTensor join(const std::vector<HostTensor>& parts, const std::vector<int64_t>& shape, ShardedBy sharding,
                  bool rotated) const {
    HostTensor whole{parts[0].type, shape};
    char* const values = whole.allocate();
    const int64_t rows = parts[0].shape[0];
    const int64_t part_row_bytes = parts[0].shape[1] * size_of(whole.type);
    const int64_t row_bytes = shape[1] * size_of(whole.type);
    for (int64_t i = 0; i < std::ssize(parts); ++i) {
      const int64_t first_row = sharding == ShardedBy::kRows ? i * rows : 0;
      char* const first_column = values + (sharding == ShardedBy::kRows ? 0 : i * part_row_bytes);
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t target = rotated ? row_in_halves(first_row + row, head_size_) : first_row + row;
        std::memcpy(first_column + target * row_bytes,
                    static_cast<const char*>(parts[i].data) + row * part_row_bytes, part_row_bytes);
      }
      release_pages(parts[i]);
    }
    return whole;
  }

  std::vector<Path> files_;
  std::vector<TensorMap> shards_;
  std::vector<std::pair<std::weak_ptr<const void>, int64_t>> copies_;  // with their bytes
  int64_t head_size_;
};

}  // namespace

DecoderConfig read_meta_params(const Path& file) {
  const JsonFields fields(file);
  // Any other key, as of Llama 4, the vision models or Mistral, stands for mathematics that the decoder
  // lacks.
  for (const char* known :
       {"dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "multiple_of", "ffn_dim_multiplier",
        "norm_eps", "rope_theta", "use_scaled_rope", "rope_scaling_factor", "max_seq_len", "max_batch_size"})
    fields.find(known);
  for (const std::string& key : fields.unread_keys())
    fail("{}: the key {:?} is no part of the text models of Llama 1 to 3.3", fields.source(), key);
  DecoderConfig config;
  config.width = fields.count("dim");
  config.layers = fields.count("n_layers", {}, kMaxLayers);
  config.heads = fields.count("n_heads");
  config.kv_heads = fields.count("n_kv_heads", config.heads);
  config.head_size = config.width / config.heads;
  if (config.width % config.heads != 0) fields.reject("n_heads", "a divisor of dim");
  if (config.heads % config.kv_heads != 0) fields.reject("n_kv_heads", "a divisor of n_heads");
  check_head_size(config.head_size, fields.source());
  config.mlp_width = meta_mlp_width(fields, config.width);
  config.vocabulary = meta_vocabulary(fields, file.parent_path());
  config.norm_epsilon = static_cast<float>(fields.positive("norm_eps", 1e-5));
  config.rope = meta_rope(fields, config);
  config.context = fields.count("max_seq_len", meta_context(fields, config));
  return config;
}

ModelSpec meta_spec(DecoderConfig config, const Path& folder) {
  auto weights = std::make_unique<MetaWeights>(folder, config);
  config.tied_embeddings = weights->tie_head();
  inform("{}: Meta's layout, read with a context of {} tokens{}", folder, config.context,
         config.rope.llama3 ? fmt::format(" and RoPE scaled by {}", config.rope.llama3->factor) : "");
  return {config, std::move(weights)};
}

}  // namespace temper
