// The archive holds one folder of any name: data.pkl describes the tensors, and data/KEY is each storage.
#include "formats/pytorch/pytorch.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/integers.h"
#include "base/quote.h"
#include "formats/pytorch/pickle.h"
#include "formats/pytorch/zip.h"

namespace temper {
namespace {

void require_zip_archive(std::string_view bytes) {
  if (bytes.starts_with("PK")) return;
  refuse_lfs_pointer(bytes);
  if (bytes.starts_with('\x80')) {
    fail(
        "expected a zip archive, found a bare pickle, as PyTorch wrote before 1.6; load it and save it again "
        "with a newer PyTorch");
  }
  fail("expected a zip archive from torch.save, found {}",
       bytes.empty() ? "an empty file" : fmt::format("a file that starts {:?}", bytes.substr(0, 8)));
}

// The tensor's size in bytes, once it is known that each element lies within the storage.
int64_t checked_view_bytes(const PickledTensor& view, std::string_view storage) {
  const int64_t width = size_of(view.type);
  if (std::ssize(storage) % width != 0 || std::ssize(storage) / width != view.storage_count) {
    fail("its storage should hold {} values of {}, but has {} bytes", view.storage_count, name_of(view.type),
         storage.size());
  }
  check_shape_size(view.shape, width);
  const int64_t bytes = HostTensor{view.type, view.shape}.bytes();
  if (bytes == 0) return 0;

  int64_t spare = view.storage_count - 1 - view.offset;  // elements after the last one reached so far
  for (size_t i = 0; i < view.shape.size() && spare >= 0; ++i) {
    const int64_t steps = view.shape[i] - 1;
    spare = steps > 0 && view.strides[i] > spare / steps ? -1 : spare - steps * view.strides[i];
  }
  if (spare < 0) {
    fail("shape {} with strides {} from offset {} reaches past its storage of {} values", view.shape,
         view.strides, view.offset, view.storage_count);
  }
  return bytes;
}

// Writes the part of `view` from `axis` on in row-major order, as runs of `run` bytes below `run_axis`.
char* gather_view(const PickledTensor& view, size_t axis, size_t run_axis, int64_t run, const char* from,
                  char* to) {
  if (axis == run_axis) return std::copy_n(from, run, to);
  for (int64_t i = 0; i < view.shape[axis]; ++i)
    to = gather_view(view, axis + 1, run_axis, run, from + i * view.strides[axis] * size_of(view.type), to);
  return to;
}

// `allowance` is the bytes that may still be copied.
HostTensor tensor_of_view(const PickledTensor& view, std::string_view storage,
                          const std::shared_ptr<const void>& owner, int64_t& allowance) {
  const int64_t bytes = checked_view_bytes(view, storage);
  const char* const base = storage.data();
  if (bytes == 0) return {view.type, view.shape, base, owner};
  const char* first = base + view.offset * size_of(view.type);
  size_t run_axis = view.shape.size();
  int64_t run = 1;
  while (run_axis > 0 && (view.shape[run_axis - 1] == 1 || view.strides[run_axis - 1] == run))
    run *= view.shape[--run_axis];
  if (run_axis == 0) return {view.type, view.shape, first, owner};

  allowance -= bytes;
  if (allowance < 0)
    fail("shape {} with strides {} would take far more memory than the file", view.shape, view.strides);
  HostTensor copy{view.type, view.shape};
  gather_view(view, 0, run_axis, run * size_of(view.type), first, copy.allocate());
  release_pages({view.type, {view.storage_count}, base, owner});
  return copy;
}

}  // namespace

TensorMap parse_pytorch(std::string_view archive, const std::shared_ptr<const void>& owner) {
  require_zip_archive(archive);
  const auto entries = stored_zip_entries(archive);
  const auto index = std::ranges::find_if(entries, [](const auto& entry) {
    return entry.first.ends_with("/data.pkl") && entry.first.find('/') == entry.first.rfind('/');
  });
  if (index == entries.end())
    fail("expected a checkpoint from torch.save, found a zip archive without data.pkl");
  const std::string folder(index->first.substr(0, index->first.find('/') + 1));
  if (const auto order = entries.find(folder + "byteorder");
      order != entries.end() && order->second != "little")
    fail("expected little-endian values, found the byte order {}", quote(order->second));

  // A stride of 0 lets a small file describe a tensor of any size.
  int64_t allowance = 2 * std::ssize(archive) + kMiB;
  TensorMap tensors;
  for (const auto& entry : parse_state_dict(index->second)) {
    const PickledTensor& view = entry.second;
    tensors[std::string(entry.first)] = naming(fmt::format("tensor {:?}", entry.first), [&] {
      const auto storage = entries.find(fmt::format("{}data/{}", folder, view.storage));
      if (storage == entries.end()) fail("its storage {:?} is not in the archive", view.storage);
      return tensor_of_view(view, storage->second, owner, allowance);
    });
  }
  return tensors;
}

TensorMap read_pytorch(const Path& file) {
  const auto mapping = map_weights(file);
  return naming(file.string(), [&] { return parse_pytorch(mapping->bytes(), mapping); });
}

}  // namespace temper
