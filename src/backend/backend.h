#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/workspace.h"
#include "ops/ops.h"
#include "ops/tensor.h"
#include "quant/host_tensor.h"

namespace temper {

struct DeviceInfo {
  std::string id;  // as --device takes it: "cpu", "cuda:0"
  std::string name;
  int64_t memory_bytes = 0;
  bool integrated = false;  // a GPU that shares the host's memory
  // A few cores, which pay for every row and gain little from large batches. Its ops need no compiling.
  bool is_cpu = false;
};

// Zeroed, pageable memory. Throws an Error if there is none.
std::shared_ptr<void> allocate_host_memory(int64_t bytes);

// Gives the seconds that some work took, waiting for it if need be.
using Timing = std::function<double()>;

// One device: its memory, and the ops on it. Ops run in the order given, possibly after run() has returned.
// A Backend is used from one thread, and must outlive its tensors.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;
  // One line for bug reports: what the kernels are made for, and by what.
  virtual std::string details() const { return ""; }
  virtual DType activation_type() const = 0;
  // How much more could be allocated now.
  virtual int64_t available_bytes() const = 0;
  // How much of that room is known to be unused. To give the rest, the system may have to swap other programs
  // out.
  virtual int64_t free_bytes() const { return available_bytes(); }
  // The most that has been held at once: our allocations on a GPU, the resident size of the process on the
  // CPU.
  virtual int64_t peak_bytes() const = 0;
  // Returns once every op so far has finished.
  virtual void wait() = 0;

  // Whether load_weight uses a matrix where it lies, which takes none of the device's memory.
  virtual bool maps_weights() const { return false; }
  // Whether products go to a vendor's library. It wants dense weights, and takes Matmul's two products as one
  // where each extra factor continues its main one in memory.
  virtual bool has_matmul_library() const { return false; }
  // Whether attention within segments does, for heads of this size.
  virtual bool has_attention_library(int64_t /*head_size*/) const { return false; }

  // Whether a plan may use ops::Fp8Matmul: the device has FP8 matrix units, or is the reference for those.
  virtual bool has_fp8() const { return true; }

  // The most rows that ops::Project takes. Beyond that, products are no longer bound by reading the weights.
  virtual int64_t max_projected_rows() const { return 8; }

  // A zeroed matrix that lives as long as its views.
  Tensor allocate(DType type, int64_t rows, int64_t cols);
  // A frozen matrix. By default it is converted to the activation type, unless it is quantised; the CPU uses
  // it where it lies.
  virtual Tensor load_weight(const HostTensor& matrix);

  // Fills a frozen matrix as fast as can be, converting it unless it is quantised. Its rows must be all that
  // is of value in their memory: what lies between them is left as it is or zeroed.
  void write_weight(const Tensor& to, const HostTensor& matrix);

  // Like allocate, but in the host's memory: for write, write_weight, read and transfers.
  Tensor allocate_on_host(DType type, int64_t rows, int64_t cols);
  // Whether ops can read such memory where it lies, across the bus, through the view that this gives.
  virtual bool can_read_host() const { return false; }
  virtual Tensor readable_view(const Tensor& on_host) { return on_host; }
  // Copies all the bytes that a view spans, from the host to the device or back, after the ops so far and
  // perhaps beside later ones. Both views must be held and left alone until finish_transfers().
  void start_transfer(const Tensor& from, const Tensor& to);
  // Orders whatever follows after the transfers so far. The host need not wait.
  void finish_transfers();

  virtual bool can_replay() const { return false; }
  // Calls `work`, which may only take scratch and run ops, or launches the graph of an earlier call. Calls
  // with one key must give the same ops on the same memory. Graphs are dropped with the workspace.
  virtual void replay(const std::string& /*key*/, const std::function<void()>& work) { work(); }

  // Copies between a view and a dense host array of `host_type`, converting as quant/dtype.h does.
  // A copy is ordered with the ops, and is done with the host array when it returns. A quantised matrix
  // goes as its bytes.
  void write(const Tensor& to, DType host_type, const void* from);
  void read(const Tensor& from, DType host_type, void* to);
  void write(const Tensor& to, std::span<const float> from);
  void write(const Tensor& to, std::span<const int32_t> from);
  // Fills a matrix with what `make` writes for each row, perhaps on several threads. The columns between its
  // rows must be its own.
  using RowMaker = std::function<void(int64_t row, char* to)>;
  virtual void write_rows(const Tensor& to, const RowMaker& make);
  HostTensor read(const Tensor& from);  // in its own type
  std::vector<float> read_floats(const Tensor& from);

  void run(const ops::Op& op);

  // Calls `work` and times its ops, on the device's own clock where it has one.
  virtual Timing time(const std::function<void()>& work);
  // While there is an observer, nothing is replayed, and each op that runs goes to it with the call that runs
  // it.
  using Observer = std::function<void(const ops::Op& op, const std::function<void()>& run)>;
  void observe(Observer observer) { observer_ = std::move(observer); }
  // Counts copies from the host. No op writes key ranges, so a host copy of them holds until this changes.
  int64_t write_count() const { return write_count_; }

  // An uninitialised matrix in the workspace, whose place is reused once its last view is gone.
  Tensor scratch(DType type, int64_t rows, int64_t cols);
  // Calls `work` with run(), write() and read() doing nothing, and returns the bytes of workspace that it
  // needs. The kernels that it would launch are noted, for reserve() to compile.
  int64_t dry_run(const std::function<void()>& work);
  // A dry run for sizing a plan: it notes no kernels, and allocate() only counts bytes.
  int64_t count_only(const std::function<void()>& work);
  bool in_dry_run() const { return in_dry_run_; }  // true within count_only() too
  bool counting_only() const { return counting_only_; }
  // The bytes asked of allocate() and allocate_on_host() so far, with those released or only counted.
  int64_t requested_bytes() const { return requested_bytes_; }
  int64_t requested_host_bytes() const { return requested_host_bytes_; }
  // Makes the workspace at least this large, and compiles whatever the dry runs have asked for.
  // No scratch tensor may be alive.
  void reserve(int64_t workspace_bytes);
  // A dry run of `work`, and then reserve(). Within count_only() it only calls `work`.
  void prepare(const std::function<void()>& work) { counting_only_ ? work() : reserve(dry_run(work)); }
  // Gives the workspace back, when prepared work is done for good. No scratch tensor may be alive.
  void release_workspace();

  // Buffers allocated so far. Prepared work allocates none.
  int64_t allocation_count() const { return allocation_count_; }

 protected:
  // Zeroed, and aligned to 64 bytes at least.
  virtual std::shared_ptr<void> allocate_buffer(int64_t bytes) = 0;
  virtual int64_t max_buffer_bytes() const { return INT64_MAX; }
  virtual void write_bytes(void* buffer, int64_t offset, const void* from, int64_t bytes) = 0;
  virtual void read_bytes(void* buffer, int64_t offset, void* to, int64_t bytes) = 0;
  // Runs an op that has passed ops::check. In a dry run it only notes what it will need: tensors then have
  // shapes and offsets, but may have no memory.
  virtual void execute(const ops::Op& op) = 0;
  virtual void finish_preparing() {}  // in reserve(), before the workspace is allocated
  virtual void finish_reserving() {}  // in reserve(), after that
  virtual void forget_replays() {}

  // What write_weight, allocate_on_host and transfers come to outside a dry run. By default they are plain
  // copies, finished when they return.
  virtual void store_weight(const Tensor& to, const HostTensor& matrix);
  // Turns a copy of a quantised matrix's memory into the bytes that store_weight was given.
  virtual void restore_weight(const Tensor& /*from*/, void* /*bytes*/) {}
  virtual std::shared_ptr<void> allocate_host_buffer(int64_t bytes) { return allocate_host_memory(bytes); }
  virtual void transfer(const Tensor& from, const Tensor& to);
  virtual void join_transfers() {}
  // Returns once the host may touch what was transferred.
  virtual void wait_for_transfers() {}

  bool observed() const { return observer_ != nullptr; }
  // The address of a tensor that is on the host.
  static char* host_address(const Tensor& tensor) {
    return static_cast<char*>(tensor.buffer.get()) + tensor.offset;
  }

 private:
  std::shared_ptr<void> counted_buffer(int64_t bytes);
  void put(const Tensor& to, const void* from);
  void get(const Tensor& from, void* to);

  Workspace workspace_;
  Observer observer_;
  bool in_dry_run_ = false;
  bool counting_only_ = false;
  int64_t requested_bytes_ = 0;
  int64_t requested_host_bytes_ = 0;
  int64_t allocation_count_ = 0;
  int64_t write_count_ = 0;
};

}  // namespace temper
