#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "base/files.h"

namespace temper::gpu {

// Chips that want the same block shapes.
enum class Family { kNvidia, kApple, kCdna, kRdna };

// What kernels need to know about a GPU.
struct Chip {
  std::string target;  // as the vendor's compiler names it: "sm_90", "gfx942", "apple"
  Family family = Family::kNvidia;
  int wave = 32;
  int64_t group_memory = 0;  // the most that one group may use, in bytes
  int compute_units = 1;
  bool matrix_unit = false;   // whether the prelude's own tiles work here
  bool warpgroups = false;    // whether they have HAS_WARPGROUPS
  bool fp8_tiles = false;     // whether they have multiply_add_fp8
  bool tensor_tiles = false;  // whether Apple's are on neural accelerators, as from the M5 on
};

// A vendor's side of the kernel language (docs/kernels.md).
struct Prelude {
  std::string_view language;
  std::string_view tiles;  // used only where Chip::matrix_unit is set
};

// One specialised kernel, complete and ready for the vendor's compiler.
struct KernelText {
  std::string entry;  // the entry point's name
  std::string source;
  int threads = 0;  // in each group
  bool uses_tiles = false;
};

struct BuiltKernel {
  std::shared_ptr<void> handle;  // null if it could not be built
  std::string diagnostics;       // the compiler's log, on failure
};

struct Grid {
  int64_t x = 1, y = 1, z = 1;  // groups
};

struct BufferView {
  void* buffer;
  int64_t offset;  // bytes
};

inline BufferView view_of(const Tensor& tensor) { return {tensor.buffer.get(), tensor.offset}; }

struct Launch {
  Grid grid;
  int threads;
  std::span<const std::byte> params;    // the entry point's first argument
  std::span<const BufferView> buffers;  // its other arguments
  int64_t operations;                   // roughly how many multiply-adds or bytes it goes through
};

// Makes the part of some data that starts at byte `first`, a multiple of 16.
using Fill = std::function<void(int64_t first, std::span<char> part)>;

enum class Direction { kToDevice, kToHost };

// All that a vendor adds to the GPU backend. Work runs in the order given. Buffers and kernels may be
// released while work that uses them is under way, but not after the driver. Failures are Errors.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual const Chip& chip() const = 0;
  virtual Prelude prelude() const = 0;
  // Names the compiler and its version.
  virtual std::string compiler() const = 0;

  // As in Backend.
  virtual int64_t available_bytes() const = 0;
  virtual int64_t free_bytes() const { return available_bytes(); }
  virtual int64_t max_buffer_bytes() const { return INT64_MAX; }
  virtual std::shared_ptr<void> allocate(int64_t bytes) = 0;  // zeroed
  // write() and read() are done with the host's memory when they return.
  virtual void write(BufferView to, const void* from, int64_t bytes) = 0;
  virtual void read(BufferView from, void* to, int64_t bytes) = 0;

  // Compiles in parallel, and gives a result for each text.
  virtual std::vector<BuiltKernel> build(std::span<const KernelText> texts) = 0;
  virtual void launch(void* kernel, const Launch& launch) = 0;
  virtual void wait() = 0;

  // The calls below are for speed. By default they are made of those above.

  // A large write, whose parts are made while earlier ones are on their way. It may keep memory for the next
  // until finish_loading().
  virtual void load(BufferView to, int64_t bytes, const Fill& fill);
  virtual void finish_loading() {}
  // The buffers that exist now are going to be used again and again.
  virtual void keep_resident() {}

  // As in Backend, with `host` in memory from allocate_on_host.
  virtual std::shared_ptr<void> allocate_on_host(int64_t bytes) { return allocate_host_memory(bytes); }
  // The buffer by which kernels read memory from allocate_on_host.
  virtual bool can_map_host() const { return false; }
  virtual void* map_host(void* /*host*/) { return nullptr; }
  virtual void start_transfer(Direction direction, BufferView device, void* host, int64_t bytes);
  virtual void finish_transfers() {}
  virtual void wait_for_transfers() {}
  virtual Timing time(const std::function<void()>& work);

  // Gives a call that launches what `work` would have, with the same arguments. Nothing runs meanwhile, and
  // anything but a launch is an Error. The call must not outlive the driver.
  virtual bool can_record() const { return false; }
  virtual std::function<void()> record(const std::function<void()>& work);
};

// What a vendor's folder tells device selection. Looking never throws.
struct Survey {
  std::vector<DeviceInfo> devices;  // usable ones, with ids such as "cuda:0"
  std::string problem;              // one line on why there are none or some are missing, with the remedy
  bool hardware_seen = false;       // the problem concerns a GPU that is there
};

// Whether this is Linux within Windows, where every vendor's GPU is reached through one device.
inline bool is_wsl() { return path_exists("/dev/dxg"); }

}  // namespace temper::gpu
