#include "backend/gpu/kernel_text.h"

#include <fmt/ranges.h>

#include <array>

#include "base/error.h"

namespace temper::gpu {
namespace {

constexpr std::string_view kCommon =
#include "embedded/backend/gpu/kernels/common.h.inc"
// It builds on common.h.
#include "embedded/backend/gpu/kernels/activations.h.inc"
#include "embedded/backend/gpu/kernels/image_params.h.inc"
#include "embedded/backend/gpu/kernels/matrix_params.h.inc"
#include "embedded/backend/gpu/kernels/params.h.inc"
    ;
constexpr std::string_view kPlainTiles =
#include "embedded/backend/gpu/kernels/plain_tiles.h.inc"
    ;
constexpr std::string_view kBlocks =
#include "embedded/backend/gpu/kernels/blocks.h.inc"
    ;
constexpr std::string_view kCodes =
#include "embedded/backend/gpu/kernels/codes.h.inc"
    ;

// In the order of KernelFile. Some share parts.
// NOLINTBEGIN(readability-duplicate-include)
constexpr std::array kFiles{
#include "embedded/backend/gpu/kernels/activate.h.inc"
    ,
#include "embedded/backend/gpu/kernels/adamw.h.inc"
    ,
#include "embedded/backend/gpu/kernels/adjust.h.inc"
    ,
#include "embedded/backend/gpu/kernels/attention_softmax.h.inc"
// The order matters.
#include "embedded/backend/gpu/kernels/attention.h.inc"
#include "embedded/backend/gpu/kernels/attention_backward.h.inc"
    ,
#include "embedded/backend/gpu/kernels/attention_softmax.h.inc"
#include "embedded/backend/gpu/kernels/cached_attention.h.inc"
    ,
#include "embedded/backend/gpu/kernels/cross_entropy.h.inc"
    ,
#include "embedded/backend/gpu/kernels/dequantize.h.inc"
    ,
#include "embedded/backend/gpu/kernels/dropout.h.inc"
    ,
#include "embedded/backend/gpu/kernels/group_norm.h.inc"
    ,
#include "embedded/backend/gpu/kernels/heads.h.inc"
    ,
#include "embedded/backend/gpu/kernels/lora.h.inc"
    ,
#include "embedded/backend/gpu/kernels/matmul.h.inc"
    ,
#include "embedded/backend/gpu/kernels/merge_splits.h.inc"
    ,
#include "embedded/backend/gpu/kernels/modulate.h.inc"
    ,
#include "embedded/backend/gpu/kernels/penalize.h.inc"
    ,
#include "embedded/backend/gpu/kernels/project_task.h.inc"
// The order matters.
#include "embedded/backend/gpu/kernels/project_lanes.h.inc"
// The order matters.
#include "embedded/backend/gpu/kernels/project.h.inc"
    ,
#include "embedded/backend/gpu/kernels/project_task.h.inc"
// The order matters.
#include "embedded/backend/gpu/kernels/project_tiles.h.inc"
// The order matters.
#include "embedded/backend/gpu/kernels/project.h.inc"
    ,
#include "embedded/backend/gpu/kernels/rms_norm.h.inc"
    ,
#include "embedded/backend/gpu/kernels/rope.h.inc"
    ,
#include "embedded/backend/gpu/kernels/rows.h.inc"
    ,
#include "embedded/backend/gpu/kernels/sample.h.inc"
    ,
#include "embedded/backend/gpu/kernels/softmax.h.inc"
    ,
#include "embedded/backend/gpu/kernels/sum.h.inc"
    ,
#include "embedded/backend/gpu/kernels/swiglu.h.inc"
};
// NOLINTEND(readability-duplicate-include)

std::string_view type_in_kernels(DType type) {
  TEMPER_ASSERT(type != DType::kF16);
  if (type == DType::kU8 || is_quantized(type)) return "unsigned char";
  return type == DType::kBF16 ? "bf16" : type == DType::kF32 ? "float" : "int";
}

// The buffers take their types from the host's tensors, so a launcher that disagrees with its kernel does not
// compile. Slot 0 is the scalars'.
std::string entry_point(const KernelSpec& spec, std::string_view entry) {
  std::vector<std::string> buffers;
  std::vector<std::string> arguments;
  for (const BufferType& buffer : spec.buffers) {
    const size_t slot = buffers.size() + 1;
    buffers.push_back(
        fmt::format("BUFFER({}, {}{})", slot, buffer.written ? "" : "const ", type_in_kernels(buffer.type)));
    arguments.push_back(fmt::format("buffer{}", slot));
  }
  return fmt::format("ENTRY({}, {}, ({}), ({}))\n", entry, spec.function, fmt::join(buffers, ", "),
                     fmt::join(arguments, ", "));
}

}  // namespace

bool uses_tiles(KernelFile file) {
  return file == KernelFile::kLora || file == KernelFile::kMatmul || file == KernelFile::kAttention ||
         file == KernelFile::kCachedAttention || file == KernelFile::kProjectOnTiles;
}

KernelText kernel_text(const KernelSpec& spec, const Chip& chip, const Prelude& prelude) {
  KernelText text{fmt::format("temper_{}", spec.function), "", spec.threads};
  std::string& source = text.source;
  source = fmt::format("#define WAVE {}\n#define THREADS {}\n", chip.wave, spec.threads);
  for (const Constant& constant : spec.constants)
    source += fmt::format("#define {} {}\n", constant.name, constant.value);
  source += prelude.language;
  source += kCommon;
  if (uses_tiles(spec.file)) {
    source += spec.plain_tiles ? kPlainTiles : prelude.tiles;
    source += kBlocks;
  }
  if (spec.file == KernelFile::kDequantize || spec.file == KernelFile::kMatmul ||
      spec.file == KernelFile::kProject || spec.file == KernelFile::kProjectOnTiles)
    source += kCodes;
  source += kFiles.at(static_cast<size_t>(spec.file));
  source +=
      fmt::format("#line 1 \"entry\"\nstatic_assert(sizeof(Shared) <= {}, \"too much group memory\");\n",
                  chip.group_memory);
  source += entry_point(spec, text.entry);
  return text;
}

std::string describe(const KernelSpec& spec) {
  std::vector<std::string> details{fmt::format("THREADS={}", spec.threads)};
  for (const Constant& constant : spec.constants)
    details.push_back(fmt::format("{}={}", constant.name, constant.value));
  if (spec.plain_tiles) details.emplace_back("plain tiles");
  return fmt::format("{} ({})", spec.function, fmt::join(details, ", "));
}

}  // namespace temper::gpu
