#include "backend/gpu/module/nccl.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "backend/gpu/module/module_driver.h"
#include "backend/gpu/module/nccl_api.h"

namespace temper::gpu {
namespace {

// A call that takes longer than this is taken to be waiting for another process.
constexpr std::chrono::milliseconds kLongestNcclCall(250);

class Nccl final : public Communicator {
 public:
  Nccl(const SharedLibrary& library, const std::string& name, ModuleDriver& driver)
      : api_{library}, driver_(driver), stream_(driver.api().new_stream()) {
    const int version = StatusCheck{name, api_.error_string}.result_of("give its version", api_.version);
    name_ = fmt::format("{} {}", name, dotted_version(version));
    // Or NCCL would connect, and take memory, at the first sum of each size.
    setenv("NCCL_RUNTIME_CONNECT", "0", 0);
    setenv("NCCL_COMM_BLOCKING", "1", 1);  // a call that has returned has queued its work
  }

  std::string name() const override { return name_; }

  std::string new_id() override {
    nccl::UniqueId id{};
    driver_.api().make_current();
    return note(api_.unique_id(&id), "start") ? std::string(id.bytes, sizeof(id)) : "";
  }

  // Nothing ends ncclCommInitRank if another process has failed in it, so it has a thread that can be left.
  void join(const std::string& id, int rank, int size) override {
    nccl::UniqueId unique{};
    TEMPER_ASSERT(id.size() == sizeof(unique));
    std::memcpy(&unique, id.data(), sizeof(unique));
    std::packaged_task<std::pair<int, Handle>()> task(
        [api = api_, make_current = driver_.api().make_current, unique, rank, size]() mutable {
          std::exchange(make_current, nullptr)();  // a thread that is left must not keep the device open
          void* made = nullptr;
          const int status = api.init_rank(&made, size, unique, rank);
          return std::pair(status, status == nccl::kSuccess ? Handle(made, api.abort) : nullptr);
        });
    auto joined = task.get_future();
    std::thread(std::move(task)).detach();
    while (joined.wait_for(kLongestNcclCall) != std::future_status::ready) {
      if (aborted_) return;
    }
    auto [status, handle] = joined.get();
    note(status, "join the ranks");
    const std::lock_guard lock(state_);
    if (!aborted_) handle_ = std::move(handle);
  }

  bool can_start() const override { return !driver_.is_recording(); }

  void start_sum(const Tensor& vector) override {
    TEMPER_ASSERT(vector.type == DType::kF32 && vector.rows == 1 && can_start());
    driver_.order(driver_.stream(), stream_.get());
    const std::lock_guard in_call(call_);
    void* handle = sound_handle();
    if (handle == nullptr) return;
    char* values = address_of(vector);
    note(api_.all_reduce(values, values, vector.cols, nccl::kFloat32, nccl::kSum, handle, stream_.get()),
         "start a sum");
  }

  void wait() override {
    const ModuleApi& device = driver_.api().current();
    device.check(device.synchronize_stream(stream_.get()), "finish its work");
  }

  std::string problem() override {
    if (void* handle = sound_handle()) {
      int status = nccl::kSuccess;
      if (note(api_.async_error(handle, &status), "give its state")) note(status, "finish a sum");
    }
    const std::lock_guard lock(state_);
    return problem_;
  }

  // The handle is freed between calls if it can be, but only freeing it ends a call that waits.
  void abort() override {
    aborted_ = true;
    const std::unique_lock between_calls(call_, kLongestNcclCall);
    std::unique_lock lock(state_);
    const Handle last = std::move(handle_);
    lock.unlock();
  }

 private:
  // Released by ncclCommAbort, since ncclCommDestroy may wait for the other processes.
  using Handle = std::shared_ptr<void>;

  void* sound_handle() {
    const std::lock_guard lock(state_);
    return problem_.empty() && !aborted_ ? handle_.get() : nullptr;
  }

  // Whether a call has succeeded.
  bool note(int status, std::string_view action) {
    if (status == nccl::kSuccess) return true;
    std::string detail = api_.last_error(nullptr);
    std::ranges::replace(detail, '\n', ' ');
    const std::lock_guard lock(state_);
    if (problem_.empty() && !aborted_) {
      problem_ = fmt::format("{} cannot {}: {}{}{}", name_, action, api_.error_string(status),
                             detail.empty() ? "" : ": ", detail);
    }
    return false;
  }

  nccl::Api api_;
  ModuleDriver& driver_;
  std::string name_;
  std::shared_ptr<void> stream_;  // outlives the handle, since releasing a stream waits for the device
  std::atomic<bool> aborted_ = false;
  std::timed_mutex call_;
  std::mutex state_;  // guards the two below
  Handle handle_;
  std::string problem_;
};

}  // namespace

std::unique_ptr<Communicator> open_nccl(Driver& driver, const NcclCopies& copies,
                                        const std::optional<std::string>& file) {
  try {
    return std::make_unique<Nccl>(open_one_copy(file, copies.files), copies.name,
                                  dynamic_cast<ModuleDriver&>(driver));
  } catch (const Error& error) {
    fail("{} cannot be used ({}): {}", copies.name, error.what(), copies.remedy);
  }
}

}  // namespace temper::gpu
