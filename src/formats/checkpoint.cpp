#include "formats/checkpoint.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/json.h"
#include "formats/gguf/gguf.h"
#include "formats/mlx.h"
#include "formats/pytorch/pytorch.h"

namespace temper {
namespace {

constexpr int64_t kMaxIndexBytes = 32 * kMiB;  // about 300,000 tensors
constexpr size_t kMaxMetaShards = 100;         // their numbers have two digits

using WeightMap = std::map<std::string, std::string>;  // a tensor's name -> its shard's

bool is_plain_file_name(const std::string& name) {
  const auto is_special = [](unsigned char c) { return c == '/' || c == '\\' || std::iscntrl(c) != 0; };
  return !name.empty() && name != "." && name != ".." && std::ranges::none_of(name, is_special);
}

WeightMap read_weight_map(const Path& index) {
  const auto json = read_json_object<SortedJson>(index, kMaxIndexBytes);
  const auto entries = json.find("weight_map");
  if (entries == json.end() || !entries->is_object() || entries->empty())
    fail("{}: expected \"weight_map\" to be an object that gives each tensor's file", index);
  WeightMap weight_map;
  for (auto entry = entries->begin(); entry != entries->end(); ++entry) {
    if (!entry->is_string() || !is_plain_file_name(entry->get<std::string>())) {
      fail("{}: tensor {:?}: expected the name of a file in the same folder, found {}", index, entry.key(),
           entry->is_string() ? entry->dump() : entry->type_name());
    }
    weight_map.emplace(entry.key(), entry->get<std::string>());
  }
  return weight_map;
}

std::set<std::string> shards_in(const WeightMap& weight_map) {
  std::set<std::string> shards;
  for (const auto& [name, shard] : weight_map) shards.insert(shard);
  return shards;
}

TensorMap read_shards(const Path& folder, const char* index, TensorMap (*read)(const Path&)) {
  const WeightMap weight_map = read_weight_map(folder / index);
  TensorMap tensors;
  for (const std::string& shard : shards_in(weight_map)) {
    const Path file = folder / shard;
    if (!is_present(file)) fail("{}: this shard is missing; {} lists it", file, index);
    TensorMap part = read(file);
    for (const auto& [name, tensor] : part) {
      const auto listed = weight_map.find(name);
      if (listed == weight_map.end())
        fail("{}: holds tensor {:?}, which {} does not list", file, name, index);
      if (listed->second != shard) {
        fail("{}: holds tensor {:?}, which {} places in {}", file, name, index, listed->second);
      }
    }
    tensors.merge(part);
  }
  for (const auto& [name, shard] : weight_map) {
    if (!tensors.contains(name))
      fail("{}: lacks tensor {:?}, which {} places there", folder / shard, name, index);
  }
  return tensors;
}

TensorMap read_first_of(const Path& folder, const std::array<WeightFiles, 2>& forms) {
  for (const auto& [single, index] : forms) {
    const auto read = Path(single).extension() == ".bin" ? read_pytorch : read_safetensors;
    if (is_present(folder / single)) return read(folder / single);
    if (is_present(folder / index)) return read_shards(folder, index, read);
  }
  if (!is_present(folder)) fail(ErrorCode::kNotFound, "{}: no such folder", folder);
  fail("{}: no weights: expected {} or {}, or the index of its shards", folder, forms[0].single,
       forms[1].single);
}

Path meta_shard(const Path& folder, size_t number) {
  return folder / fmt::format("consolidated.{:02}.pth", number);
}

}  // namespace

TensorMap read_checkpoint(const Path& folder) {
  TensorMap tensors = read_first_of(folder, kWeightFiles);
  shape_mlx_codes(tensors, folder);
  return tensors;
}

TensorMap read_diffusers_checkpoint(const Path& folder) {
  return read_first_of(folder, kDiffusersWeightFiles);
}

std::vector<Path> meta_shards(const Path& folder) {
  std::vector<Path> shards;
  for (size_t number = 0; number < kMaxMetaShards; ++number) {
    const Path file = meta_shard(folder, number);
    if (!is_present(file)) continue;
    if (shards.size() < number) {
      fail("{}: this shard is missing, though {} is there", meta_shard(folder, shards.size()),
           file.filename());
    }
    shards.push_back(file);
  }
  return shards;
}

bool has_weights(const Path& folder) {
  if (is_gguf_file(folder)) return true;
  const auto is_there = [&](const WeightFiles& files) {
    return is_present(folder / files.single) || is_present(folder / files.index);
  };
  return std::ranges::any_of(kWeightFiles, is_there) || !meta_shards(folder).empty();
}

std::set<std::string> shards_of(const Path& index) { return shards_in(read_weight_map(index)); }

}  // namespace temper
