#include "backend/gpu/hip/hip.h"
#include "backend/gpu/module/rtc.h"

namespace temper::gpu::hip {
namespace {

// The chips whose instructions prelude/tiles.h has. Later ones need not keep them: gfx1250 does not.
bool has_tiles(std::string_view target, int wave) {
  if (wave == 64)
    return target == "gfx908" || target == "gfx90a" || target.starts_with("gfx94") || target == "gfx950";
  return target.starts_with("gfx110") || target.starts_with("gfx115") || target.starts_with("gfx120");
}

}  // namespace

Chip chip_of(std::string_view target_id, int wave) {
  // Code compiled without naming xnack or sramecc runs with either setting of each.
  const std::string_view target = target_id.substr(0, target_id.find(':'));
  return {.target = std::string(target),
          .family = wave == 64 ? Family::kCdna : Family::kRdna,
          .wave = wave,
          .matrix_unit = has_tiles(target, wave),
          .fp8_tiles = has_tiles(target, wave) && (target == "gfx942" || target.starts_with("gfx120"))};
}

std::vector<std::string> compiler_options(const Chip& chip) {
  // Kernels read bf16 in pairs and chunks, and reuse group memory under other types.
  std::vector<std::string> options{"--offload-arch=" + chip.target, "-std=c++14", "-O3",
                                   "-fno-strict-aliasing"};
  // RDNA can run both widths, and is compiled for 32 lanes unless told.
  if (chip.wave == 64) options.emplace_back("-mwavefrontsize64");
  return options;
}

Compiler open_compiler(const Chip& chip) {
  const Installation rocm = find_installation();
  const Rtc hiprtc{rocm.compiler, "hiprtc", "Code"};
  const std::string name = "hipRTC " + rocm.version;
  const std::vector<std::string> options = compiler_options(chip);
  return {name, options, [=](const std::string& source) { return hiprtc.compile(name, options, source); },
          fmt::format("it may be too old to know {}, so install a newer ROCm", chip.target)};
}

Prelude prelude() {
  return {
#include "embedded/backend/gpu/hip/prelude/language.h.inc"
      ,
#include "embedded/backend/gpu/hip/prelude/tiles.h.inc"
  };
}

}  // namespace temper::gpu::hip
