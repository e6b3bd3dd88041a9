#include "jobs/export/shards.h"

#include "base/error.h"
#include "base/json.h"
#include "formats/checkpoint.h"

namespace temper {
namespace {

// The modules of one file, with the types and shapes of their tensors.
struct Shard {
  std::vector<Module> modules;
  OrderedTensors shapes;
  int64_t bytes = 0;
};

std::vector<Shard> plan_shards(const std::vector<Module>& modules, const FolderLayout& layout,
                               int64_t shard_bytes) {
  std::vector<Shard> shards;
  for (const Module& module : modules) {
    const TensorMap shapes = layout.shapes(module);
    int64_t bytes = 0;
    for (const auto& [name, tensor] : shapes) bytes += tensor.bytes();
    if (shards.empty() || shards.back().bytes + bytes > shard_bytes) shards.emplace_back();
    Shard& shard = shards.back();
    shard.modules.push_back(module);
    shard.shapes.insert(shard.shapes.end(), shapes.begin(), shapes.end());
    shard.bytes += bytes;
  }
  return shards;
}

// `on_module` is called after each.
void write_shard(const Path& path, const Shard& shard, const FolderLayout& layout,
                 const std::function<void()>& on_module) {
  AtomicFile file(path);
  file.write(safetensors_header(shard.shapes, layout.format));
  size_t written = 0;
  for (const Module& module : shard.modules) {
    for (const auto& [name, tensor] : layout.tensors(module)) {
      const auto& [planned_name, planned] = shard.shapes.at(written++);
      TEMPER_ASSERT(name == planned_name && tensor.type == planned.type && tensor.shape == planned.shape);
      file.write(tensor.view());
    }
    on_module();
  }
  TEMPER_ASSERT(written == shard.shapes.size());
  file.commit();
}

}  // namespace

void write_shards(const Path& folder, MergedModel& model, const FolderLayout& layout, int64_t shard_bytes,
                  const ExportProgress& progress) {
  const std::vector<Module> modules = all_modules(model.config());
  const std::vector<Shard> shards = plan_shards(modules, layout, shard_bytes);
  SortedJson places;
  int64_t total = 0;
  size_t done = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = shards.size() == 1
                                 ? kWeightsFile
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_shard(folder / file, shards[i], layout, [&] { progress(++done, modules.size()); });
    for (const auto& [name, tensor] : shards[i].shapes) places[name] = file;
    total += shards[i].bytes;
  }
  model.finish();
  const SortedJson index{{"metadata", {{"total_size", total}}}, {"weight_map", places}};
  if (shards.size() > 1) write_file(folder / kWeightsIndexFile, index.dump(2) + "\n");
}

}  // namespace temper
