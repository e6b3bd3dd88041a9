#include "jobs/export/shard_writer.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "formats/checkpoint.h"
#include "formats/safetensors.h"

namespace temper {
namespace {

int64_t bytes_in(const TensorMap& tensors) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.bytes();
  return bytes;
}

}  // namespace

ShardWriter::ShardWriter(Path folder, std::vector<TensorMap> layout, int64_t shard_bytes)
    : folder_(std::move(folder)), layout_(std::move(layout)) {
  size_t shard = 0;
  int64_t filled = 0;
  for (const TensorMap& tensors : layout_) {
    if (filled > 0 && filled + bytes_in(tensors) > shard_bytes) {
      ++shard;
      filled = 0;
    }
    filled += bytes_in(tensors);
    shard_of_.push_back(shard);
  }
}

std::string ShardWriter::name_of_shard(size_t shard) const {
  const size_t shards = shard_of_.back() + 1;
  return shards == 1 ? kWeightsFile : fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards);
}

void ShardWriter::start_shard(size_t shard) {
  OrderedTensors tensors;
  for (size_t i = next_; i < layout_.size() && shard_of_[i] == shard; ++i)
    tensors.insert(tensors.end(), layout_[i].begin(), layout_[i].end());
  file_.emplace(folder_ / name_of_shard(shard));
  file_->write(safetensors_header(tensors));
}

void ShardWriter::write(const TensorMap& tensors) {
  TEMPER_ASSERT(std::ranges::equal(tensors, layout_.at(next_), [](const auto& given, const auto& planned) {
    return given.first == planned.first && given.second.type == planned.second.type &&
           given.second.shape == planned.second.shape;
  }));
  const size_t shard = shard_of_[next_];
  if (!file_) start_shard(shard);
  for (const auto& [name, tensor] : tensors)
    file_->write({static_cast<const char*>(tensor.data), static_cast<size_t>(tensor.bytes())});
  ++next_;
  if (next_ < layout_.size() && shard_of_[next_] == shard) return;
  file_->commit();
  file_.reset();
}

void ShardWriter::finish() {
  TEMPER_ASSERT(next_ == layout_.size());
  if (shard_of_.back() == 0) return;
  SortedJson places;
  int64_t total = 0;
  for (size_t i = 0; i < layout_.size(); ++i) {
    for (const auto& [name, tensor] : layout_[i]) places[name] = name_of_shard(shard_of_[i]);
    total += bytes_in(layout_[i]);
  }
  const SortedJson index{{"metadata", {{"total_size", total}}}, {"weight_map", places}};
  write_file(folder_ / kWeightsIndexFile, index.dump(2) + "\n");
}

}  // namespace temper
