#include <algorithm>
#include <limits>
#include <list>
#include <optional>
#include <utility>

#include "backend/gpu/cuda/cudnn_layout.h"
#include "backend/gpu/cuda/installation.h"
#include "backend/gpu/cuda/libraries.h"
#include "base/error.h"
#include "base/integers.h"
#include "system/parallel_for.h"

namespace temper::gpu::cuda {
namespace cudnn {
namespace {

using Handle = std::shared_ptr<void>;

// Older versions mask differently, or have bugs in the backward pass.
constexpr size_t kOldestVersion = 91002;
// Many short segments mean rows of a few hundred tokens.
constexpr int64_t kManySegments = 32;
constexpr int64_t kShortSegment = 1024;
// Below this, our kernels on warpgroups are the faster on an H100.
constexpr int64_t kMediumSegment = 2048;
// From this many tokens on, half the heads fill a GPU.
constexpr int64_t kLongSegment = 8192;
// Threads that build plans. Images of many shapes need a hundred plans or more.
constexpr size_t kBuilders = 8;

const ops::Attention* forward_of(const ops::Op& op) {
  const auto* backward = std::get_if<ops::AttentionBackward>(&op);
  return backward != nullptr ? &backward->forward : std::get_if<ops::Attention>(&op);
}

// Null for the slots that the op has no tensor for.
std::array<const Tensor*, kTokenSlots> tensors_of(const ops::Op& op, bool full) {
  const ops::Attention& forward = *forward_of(op);
  std::array<const Tensor*, kTokenSlots> tensors{&forward.q, &forward.k, &forward.v, &forward.out};
  if (full) tensors[kStatistics] = &forward.log_sum_exp;
  if (const auto* backward = std::get_if<ops::AttentionBackward>(&op)) {
    tensors[kGradOut] = &backward->grad_out;
    tensors[kGradQ] = &backward->grad_q;
    tensors[kGradK] = &backward->grad_k;
    tensors[kGradV] = &backward->grad_v;
  }
  return tensors;
}

// cuDNN locates a gradient's segments by its input's offsets, so the two need one stride. With grouped heads,
// k and v are packed too, since the per-head gradients' stride is a multiple of theirs.
void stage(AttentionShape& shape) {
  const auto restride = [&](Slot slot, int64_t stride) {
    shape.staged[slot] = std::exchange(shape.strides[slot], stride) != stride;
  };
  if (shape.heads != shape.kv_heads) {
    for (const Slot slot : {kK, kV}) restride(slot, shape.kv_heads * shape.head_size);
  }
  restride(kGradQ, shape.strides[kQ]);
  restride(kGradK, shape.strides[kK]);
  restride(kGradV, shape.strides[kV]);
}

AttentionShape shape_of(const ops::Op& op, bool full) {
  const ops::Attention& forward = *forward_of(op);
  AttentionShape shape{
      .backward = std::holds_alternative<ops::AttentionBackward>(op),
      .causal = forward.causal,
      .windowed = forward.window > 0,
      .full = full,
      .segments = forward.segments.cols - 1,
      .longest = full ? forward.q.rows / (forward.segments.cols - 1) : round_up(forward.longest, kBlockRows),
      .heads = forward.heads(),
      .kv_heads = forward.kv_heads(),
      .head_size = forward.head_size};
  shape.strides[kStatistics] = shape.heads;
  const auto tensors = tensors_of(op, full);
  for (int slot = 0; slot < kTokenSlots; ++slot) {
    if (tensors[slot] != nullptr) shape.strides[slot] = tensors[slot]->stride;
  }
  if (shape.backward && !full) stage(shape);
  return shape;
}

// Segments of equal length have faster kernels. An image's tokens are one segment, of one of a few lengths,
// so each length in the dry run gets a plan of its own.
bool is_full(const ops::Op& op) {
  const ops::Attention& forward = *forward_of(op);
  if (!forward.causal && forward.segments.cols == 2 && forward.longest > kShortSegment) return true;
  return forward.longest % kBlockRows == 0 && forward.q.rows == (forward.segments.cols - 1) * forward.longest;
}

ops::AttentionBackward half_of_heads(ops::AttentionBackward op, int half) {
  ops::Attention& forward = op.forward;
  const int64_t heads = forward.heads() / 2;
  forward.log_sum_exp = forward.log_sum_exp.slice_rows(half * heads, heads);
  for (Tensor* tensor :
       {&forward.q, &forward.k, &forward.v, &forward.out, &op.grad_out, &op.grad_q, &op.grad_k, &op.grad_v})
    *tensor = tensor->slice_cols(half * tensor->cols / 2, tensor->cols / 2);
  return op;
}

// The calls that make up `op`, all of one shape. Long segments go half the heads at a time, for a smaller
// workspace.
std::vector<ops::Op> calls_of(const ops::Op& op, bool full) {
  const auto* backward = std::get_if<ops::AttentionBackward>(&op);
  if (backward == nullptr || full || backward->forward.heads() == backward->forward.kv_heads() ||
      backward->forward.longest < kLongSegment || backward->forward.kv_heads() % 2 != 0)
    return {op};
  return {half_of_heads(*backward, 0), half_of_heads(*backward, 1)};
}

// The plans that `op` needs at this token count and any lower one.
std::vector<AttentionShape> shapes_for(const ops::Op& op) {
  std::vector<AttentionShape> shapes{shape_of(calls_of(op, false).front(), false)};
  if (is_full(op)) shapes.push_back(shape_of(op, true));
  return shapes;
}

class Cudnn final : public Library {
 public:
  Cudnn(const SharedLibrary& library, ModuleDriver& driver, size_t version, size_t cuda_version)
      : api_{library},
        driver_(driver),
        version_(version),
        cuda_major_version_(static_cast<int>(cuda_version / 1000)) {}

  std::string name() const override { return "cuDNN " + dotted_version(version_); }
  bool takes(const ops::Op& op) const override { return suits_cudnn(op, driver_.chip()); }

  int64_t workspace_bytes(const ops::Op& op) const override {
    int64_t bytes = 0;
    for (const AttentionShape& shape : shapes_for(op))
      bytes = std::max(bytes, Workspace(shape, forward_of(op)->q.rows).end);
    return bytes;
  }

  void dry_run(const ops::Op& op) override {
    for (const AttentionShape& shape : shapes_for(op)) {
      if (find(shape) == nullptr) entries_.push_back({shape, ops::name_of(op)});
    }
  }

  std::vector<Failure> prepare() override {
    std::vector<Entry*> due;
    for (Entry& entry : entries_) {
      if (!entry.plan && entry.problem.empty()) due.push_back(&entry);
    }
    if (due.empty()) return {};
    try {
      start();
      // A new kind of plan compiles in about a second. Threads are safe, since no kernel compiler forks now.
      const auto workers = static_cast<int64_t>(std::min(due.size(), kBuilders));
      parallel_for(workers, workers, [&](int64_t worker) {
        for (size_t i = worker; i < due.size(); i += kBuilders) build(*due[i], handles_[worker]);
      });
    } catch (const Error& error) {
      for (Entry* entry : due) entry->problem = error.what();
    }
    std::vector<Failure> failures;
    for (const Entry* entry : due) {
      if (!entry->plan) failures.push_back({entry->op, entry->problem});
    }
    return failures;
  }

  void run(const ops::Op& op, BufferView workspace) override {
    const bool full = is_full(op) && find(shape_of(op, true)) != nullptr;
    for (const ops::Op& call : calls_of(op, full)) run(call, shape_of(call, full), workspace);
  }

 private:
  struct Entry {
    AttentionShape shape;
    std::string_view op;
    Handle handle;  // that built the plan
    std::optional<Plan> plan;
    std::string problem;
  };

  void run(const ops::Op& op, const AttentionShape& shape, BufferView workspace) const {
    const ops::Attention& forward = *forward_of(op);
    const Entry* entry = find(shape);
    TEMPER_ASSERT(entry != nullptr);
    if (!entry->plan) throw Error(entry->problem);

    const Workspace layout(shape, forward.q.rows);
    const auto tensors = tensors_of(op, shape.full);
    std::array<const void*, kSlots> addresses{};
    for (int slot = 0; slot < kSlots; ++slot) {
      const bool in_place = slot < kTokenSlots && tensors[slot] != nullptr && !shape.staged[slot];
      addresses[slot] = in_place ? address_of(*tensors[slot]) : address_of(workspace) + layout.of_slot[slot];
    }
    const auto copy_of = [&](Slot slot) {
      Tensor copy = *tensors[slot];
      copy.buffer = {std::shared_ptr<void>(), workspace.buffer};
      copy.offset = workspace.offset + layout.of_slot[slot];
      copy.stride = shape.strides[slot];
      return copy;
    };
    const float one = 1;
    const float masked = -std::numeric_limits<float>::infinity();
    addresses[kScale] = &forward.scale;
    addresses[kOne] = &one;
    addresses[kBeyondSegment] = addresses[kInFuture] = addresses[kBeforeWindow] = &masked;
    const auto window = static_cast<float>(forward.window);
    addresses[kWindow] = &window;

    if (!shape.full) kernels_->translate(forward, shape, workspace, shape.backward ? forward.q.rows : 0);
    for (const Slot slot : {kK, kV}) {
      if (shape.staged[slot]) kernels_->copy(*tensors[slot], copy_of(slot));
    }
    check(api_, api_.set_stream(entry->handle.get(), driver_.stream()), "use our stream");
    entry->plan->run(entry->handle.get(), addresses, address_of(workspace) + layout.of_plan);
    for (const Slot slot : {kGradQ, kGradK, kGradV}) {
      if (shape.staged[slot]) kernels_->copy(copy_of(slot), *tensors[slot]);
    }
    if (!shape.full && !shape.backward) kernels_->translate(forward, shape, workspace, forward.q.rows);
  }

  const Entry* find(const AttentionShape& shape) const {
    const auto found = std::ranges::find(entries_, shape, &Entry::shape);
    return found == entries_.end() ? nullptr : &*found;
  }

  void start() {
    if (kernels_) return;
    load_nvrtc();
    load_beside(api_.library.name(), "libcudnn_engines_*.so.9");
    load_beside(api_.library.name(), "libcudnn_heuristic.so.9");
    kernels_.emplace(driver_);
  }

  // cuDNN compiles with the NVRTC of its own version of CUDA, which it opens by bare name.
  void load_nvrtc() const {
    for (const std::string& name : installed_copies(fmt::format("libnvrtc.so.{}", cuda_major_version_))) {
      if (SharedLibrary::open(name)) return load_beside(name, "libnvrtc-builtins.so.*");
    }
    fail("it needs NVRTC {}: run `{}`", cuda_major_version_,
         pip_command("nvidia-cuda-nvrtc", cuda_major_version_));
  }

  void build(Entry& entry, Handle& handle) const {
    try {
      driver_.stream();  // makes the context current
      if (!handle) {
        void* made = nullptr;
        check(api_, api_.create(&made), "start");
        handle = Handle(made, api_.destroy);
      }
      entry.handle = handle;
      entry.plan = attention_graph(api_, entry.shape).plan(handle.get(), plan_bytes(entry.shape));
    } catch (const Error& error) {
      entry.problem = error.what();
    }
  }

  Api api_;
  ModuleDriver& driver_;
  size_t version_;
  int cuda_major_version_;
  std::optional<LayoutKernels> kernels_;
  std::array<Handle, kBuilders> handles_;  // threads cannot share a handle
  std::list<Entry> entries_;
};

}  // namespace
}  // namespace cudnn

bool suits_cudnn(const ops::Op& op, const Chip& chip) {
  const ops::Attention* forward = cudnn::forward_of(op);
  if (forward == nullptr || !forward->segments || forward->head_size % 16 != 0 ||
      forward->head_size > (chip.target == "sm_90" ? 256 : 128))
    return false;
  if (forward->soft_cap > 0) return false;  // our cuDNN graphs have no cap
  // In heads of over 128, cuDNN 9.14 gets the queries' gradient wrong where segments differ in length.
  if (forward->head_size > 128 && std::holds_alternative<ops::AttentionBackward>(op)) return false;
  // On short rows the portable kernels are faster, but for the forward pass of large heads.
  const bool short_rows =
      forward->segments.cols > cudnn::kManySegments && forward->longest <= cudnn::kShortSegment;
  const bool on_warpgroups = chip.warpgroups && (forward->head_size == 64 || forward->head_size == 128) &&
                             forward->causal && forward->longest < cudnn::kMediumSegment &&
                             forward->kv_heads() >= 4;
  return !(short_rows || on_warpgroups) ||
         (std::holds_alternative<ops::Attention>(op) && forward->head_size > 64);
}

std::shared_ptr<Library> open_cudnn(const SharedLibrary& library, ModuleDriver& driver,
                                    int driver_major_version) {
  load_beside(library.name(), "libcudnn_graph.so.9");
  size_t (*version)() = library["cudnnGetVersion"];
  size_t (*cuda_version)() = library["cudnnGetCudartVersion"];
  const std::string path = library.path_of("cudnnGetVersion");
  if (version() < cudnn::kOldestVersion)
    fail("{} is version {}, older than {}", path, dotted_version(version()),
         dotted_version(cudnn::kOldestVersion));
  if (std::cmp_greater(cuda_version() / 1000, driver_major_version))
    fail("{} is for CUDA {}, but the driver has {}", path, cuda_version() / 1000, driver_major_version);
  return std::make_shared<cudnn::Cudnn>(library, driver, version(), cuda_version());
}

}  // namespace temper::gpu::cuda
