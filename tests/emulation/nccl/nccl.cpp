// Stands in for libnccl.so.2 and librccl.so.1, between local processes that map one file. As over NVLink, a
// rank learns nothing of another's end, and waits until it is aborted itself.
//
// NCCL's even ranks sum as late as their streams allow. All others do so as early, inside ncclAllReduce.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <span>

#include "backend/gpu/module/nccl_api.h"
#include "base/files.h"
#include "emulation/core/library_support.h"

extern "C" int cuStreamSynchronize(void* stream);
extern "C" int hipStreamSynchronize(void* stream);

namespace temper::emulator {
namespace {

using gpu::nccl::UniqueId;

enum NcclResult { kDone = 0, kDeviceError = 1, kSystemError = 2, kInvalidArgument = 4, kRemoteError = 6 };

constexpr int kMostRanks = 8;
constexpr size_t kChunk = 1 << 16;

struct Board {
  std::atomic<int64_t> arrivals;
  size_t counts[kMostRanks];
  float chunks[kMostRanks][kChunk];
};

// $TEMPER_EMULATED_NCCL_FAULT is "join", or "wrong:N", "network:N" or "gpu:N" for this rank's Nth sum.
bool has_fault(const std::string& fault) { return environment("TEMPER_EMULATED_NCCL_FAULT") == fault; }

struct Member {
  std::shared_ptr<Board> board;
  int rank, size;
  int64_t barriers = 0, sums = 0;
  std::shared_ptr<std::atomic<int>> state = std::make_shared<std::atomic<int>>(kDone);
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>();
  std::map<float*, size_t> vectors;

  // False once aborted. A rank whose network has failed never arrives.
  bool barrier() {
    if (*aborted) return false;
    if (*state == kDone) ++board->arrivals;
    for (++barriers; !*aborted && (*state != kDone || board->arrivals < barriers * size);) usleep(100);
    return !*aborted;
  }

  void sum(std::span<float> values, int64_t number) {
    if (has_fault(fmt::format("network:{}", number))) *state = kRemoteError;
    for (size_t first = 0; first < values.size(); first += kChunk) {
      const std::span<float> part = values.subspan(first, std::min(kChunk, values.size() - first));
      board->counts[rank] = values.size();
      std::ranges::copy(part, board->chunks[rank]);
      std::ranges::fill(part, 1e3F);  // what an abort leaves: finite, so that the optimiser would apply it
      if (!barrier()) return;
      std::ranges::fill(part, has_fault(fmt::format("wrong:{}", number)) ? 1 : 0);
      for (int other = 0; other < size; ++other) {
        if (board->counts[other] != values.size()) violation("the ranks' sums differ in length");
        for (size_t i = 0; i < part.size(); ++i) part[i] += board->chunks[other][i];
      }
      if (!barrier()) return;
    }
  }

  // A line for $TEMPER_EMULATED_NCCL_LOG: the sum's length, and how many vectors of earlier sums are all
  // zeros as it starts. The first sum is left out, since its vector does not last.
  void log(std::span<float> values) {
    const auto file = environment("TEMPER_EMULATED_NCCL_LOG");
    if (!file || sums == 1) return;
    const auto zeros = std::ranges::count_if(vectors, [](const auto& each) {
      return std::all_of(each.first, each.first + each.second, [](float value) { return value == 0; });
    });
    vectors[values.data()] = values.size();
    std::ofstream(fmt::format("{}{}", *file, rank), std::ios::app) << values.size() << ' ' << zeros << '\n';
  }
};

Handles<Member> members("NCCL's communicators");

// Where not every rank has joined, the file is still there at the end.
struct BoardFile {
  std::string path;
  ~BoardFile() { unlink(path.c_str()); }
} board_file;

int all_reduce(const std::shared_ptr<Member>& member, std::span<float> values, void* stream) {
  const int64_t number = ++member->sums;
#ifdef EMULATED_RCCL
  if (hipStreamSynchronize(stream) != 0) return kDeviceError;
#else
  if (const bool faults = has_fault(fmt::format("gpu:{}", number)); faults || member->rank % 2 == 0) {
    launch_library_kernel(stream, [=](const DeviceMemory& memory) {
      require(!faults && memory.holds(values.data(), values.size_bytes()), "a sum has left its allocation");
      member->sum(values, number);
    });
    return kDone;
  }
  if (cuStreamSynchronize(stream) != 0) return kDeviceError;
#endif
  member->log(values);
  member->sum(values, number);
  return kDone;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) {
  *version = 22705;
  return kDone;
}

const char* ncclGetErrorString(int result) {
  return result == kRemoteError ? "a network error" : result == kSystemError ? "a system error" : "an error";
}

const char* ncclGetLastError(void* /*handle*/) { return ""; }

int ncclGetUniqueId(UniqueId* id) {
  std::string path = std::filesystem::temp_directory_path() / "temper-nccl-XXXXXX";
  const int file = path.size() < sizeof(id->bytes) ? mkstemp(path.data()) : -1;
  if (file < 0) return kSystemError;
  const bool made = ftruncate(file, sizeof(Board)) == 0;
  close(file);
  board_file.path = path;
  *std::ranges::copy(path, id->bytes).out = '\0';
  return made ? kDone : kSystemError;
}

int ncclCommInitRank(void** handle, int size, UniqueId id, int rank) {
  if (size > kMostRanks || rank < 0 || rank >= size) return kInvalidArgument;
  const int file = has_fault("join") ? -1 : open(id.bytes, O_RDWR);
  if (file < 0) return kSystemError;
  void* memory = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (memory == MAP_FAILED) return kSystemError;
  Member member{
      {static_cast<Board*>(memory), [](Board* board) { munmap(board, sizeof(Board)); }}, rank, size};
  member.barrier();
  unlink(id.bytes);
  members.create(handle, std::move(member));
  return kDone;
}

int ncclCommGetAsyncError(void* handle, int* result) {
  *result = *members.at(handle)->state;
  return kDone;
}

int ncclCommAbort(void* handle) {
  *members.at(handle)->aborted = true;
  members.destroy(handle);
  return kDone;
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int operation, void* handle,
                  void* stream) {
  try {
    require(from == to && type == gpu::nccl::kFloat32 && operation == gpu::nccl::kSum,
            "only sums of f32 in place have a model");
    return all_reduce(members.at(handle), {static_cast<float*>(to), count}, stream);
  } catch (const Error& error) {
    report(error.what());
    return kInvalidArgument;
  }
}

}  // extern "C"

}  // namespace temper::emulator
