#include "backend/devices/library_contest.h"

#include <algorithm>
#include <limits>

#include "backend/devices/library_gpu.h"
#include "backend/devices/self_check.h"
#include "backend/gpu/compile/kernel_cache.h"
#include "backend/profile.h"
#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/version.h"

namespace temper {
namespace {

// A library costs a workspace and decoded weights, so a tie goes to the portable kernels.
constexpr double kLeastLibraryGain = 1.05;
constexpr int kContestRounds = 2;
constexpr double kContestRoundSeconds = 0.05;

// A layer's output and its input's gradient, at a width that fills the GPU. Counts of tokens are seldom
// round.
std::vector<ops::Op> large_products(Backend& backend, const gpu::Chip& chip) {
  const int64_t width = std::min<int64_t>(round_up(int64_t{128} * chip.compute_units, 256), 4096);
  const int64_t tokens = width - 3;
  const Tensor weight = random_square(backend, width);
  const Tensor out = backend.allocate(backend.activation_type(), tokens, width);
  std::vector<ops::Op> products;
  for (const ops::Layout layout : {ops::Layout::kNT, ops::Layout::kNN})
    products.emplace_back(
        ops::Matmul{.layout = layout, .a = weight.slice_rows(0, tokens), .b = weight, .out = out});
  return products;
}

// Stands for both sides of the contest, without loading the library.
std::string key_of_contest(const std::shared_ptr<gpu::Gpu>& device, const std::string& file, bool named) {
  gpu::GpuBackend portable(device, {});
  std::string texts;
  portable.count_only([&] {
    for (const ops::Op& op : large_products(portable, device->chip)) {
      for (const gpu::KernelSpec& kernel : portable.kernels_of(op, /*tuned=*/false))
        texts += device->text_of(kernel).source;
    }
  });
  std::error_code ignored;  // a missing file is reported when it is opened
  const auto changed = static_cast<int64_t>(fs::last_write_time(file, ignored).time_since_epoch().count());
  const std::string library = fmt::format("{} {} {} {}", file, fs::file_size(file, ignored), changed, named);
  return gpu::cache_key({library, portable.info().name, portable.details(), version(), texts}) + ".contest";
}

// The two take turns, since a chip's clock rises under load, and each keeps its best time.
bool wins(const std::shared_ptr<gpu::Gpu>& device, const std::shared_ptr<gpu::Library>& library) {
  gpu::GpuBackend portable(device, {});
  LibraryGpu vendors(device, {}, {{library}});
  const std::vector<ops::Op> products = large_products(portable, device->chip);
  // Gradients and logits are f32, for which a library may have no kernel on this chip.
  const Tensor& x = std::get<ops::Matmul>(products.front()).a;
  const Tensor gradient = portable.allocate(DType::kF32, 16, x.cols);
  time_ops(vendors,
           {ops::Matmul{.layout = ops::Layout::kTN, .a = x.slice_cols(0, 16), .b = x, .out = gradient}}, 0);

  double ours = std::numeric_limits<double>::infinity(), theirs = ours;
  for (int round = 0; round < kContestRounds; ++round) {
    theirs = std::min(theirs, time_ops(vendors, products, kContestRoundSeconds).seconds);
    ours = std::min(ours, time_ops(portable, products, kContestRoundSeconds).seconds);
  }
  const bool faster = theirs * kLeastLibraryGain < ours;
  inform("{} multiplies at {:.2f} times the portable kernels' speed on this GPU, so it is {}",
         library->name(), ours / theirs, faster ? "used" : "not used");
  return faster;
}

}  // namespace

std::shared_ptr<gpu::Library> open_if_faster(const std::shared_ptr<gpu::Gpu>& device,
                                             const gpu::Contender& contender) {
  const bool named = environment(contender.variable).has_value();
  const auto complain = [&](const Error& error) {
    warn(
        "{} cannot be used ({}), so matrix products run on the portable kernels; {} names another copy, "
        "or is off",
        contender.file, error.what(), contender.variable);
  };
  std::shared_ptr<gpu::Library> library;
  const auto contest = [&]() -> Verdict {
    try {
      library = contender.open();
      return wins(device, library) ? Verdict{} : Verdict{"slower"};
    } catch (const Error& error) {
      complain(error);
      // A copy that nobody asked for, and that lacks this chip, is complained of only once.
      return {error.what(), !named && error.code() != ErrorCode::kOutOfMemory};
    }
  };
  const bool wanted = environment("TEMPER_TUNE") == "0"
                          ? named
                          : !remembered_fault(key_of_contest(device, contender.file, named), contest);
  device->peak_bytes = device->held_bytes;  // the contest is no part of a run's peak
  if (!wanted) return nullptr;
  try {
    return library ? library : contender.open();
  } catch (const Error& error) {
    complain(error);
    return nullptr;
  }
}

}  // namespace temper
