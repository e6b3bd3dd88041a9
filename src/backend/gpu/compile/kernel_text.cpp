#include "backend/gpu/compile/kernel_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "base/error.h"

namespace temper::gpu {
namespace {

constexpr std::string_view kFolder = "backend/gpu/kernels/";
// A prelude's own tiles take this file's place.
constexpr std::string_view kPlainTiles = "plain_tiles.h";

// By name, or by path if outside kFolder. Each text starts with a #line directive.
const std::map<std::string_view, std::string_view>& kernel_files() {
  static const std::map<std::string_view, std::string_view> files{
#include "embedded/backend/gpu/kernels.inc"
      {
          "quant/code_books.inc",
#include "embedded/quant/code_books.inc.inc"
      },
  };
  return files;
}

// Does the work of #include, since vendors' compilers are given one text and no files.
struct Expansion {
  std::string_view tiles = kernel_files().at(kPlainTiles);
  std::string text;
  std::set<std::string_view> included;

  void include(std::string_view name) {
    if (!included.insert(name).second) return;
    const std::string_view source = name == kPlainTiles ? tiles : kernel_files().at(name);
    const std::string_view directive = "\n#include \"";
    size_t done = 0;
    for (size_t at = 0; (at = source.find(directive, done)) != source.npos;) {
      text += source.substr(done, at + 1 - done);
      size_t first = at + directive.size();
      if (source.substr(first).starts_with(kFolder)) first += kFolder.size();
      include(source.substr(first, source.find('"', first) - first));
      done = source.find('\n', first);
      const auto next_line = std::count(source.begin(), source.begin() + done, '\n') + 1;
      text += fmt::format("#line {} \"{}{}\"", next_line, kFolder, name);
    }
    text += source.substr(done);
  }
};

// ENTRY knows a kernel's scalars as Params and its group memory as Shared. These are the types that the
// function takes, so that the kernels of one file need not agree on them.
std::string entry_types(const std::string& source, std::string_view function) {
  const std::string start = fmt::format("FUNCTION void {}(Thread t,", function);
  const size_t at = source.find(start);
  TEMPER_ASSERT(at != std::string::npos);
  std::string params, params_name, address_space, shared;
  std::istringstream words(source.substr(at + start.size()));
  std::getline(words >> params >> params_name >> address_space >> std::ws, shared, '&');
  return fmt::format("#define Params {}\n#define Shared {}\n", params, shared);
}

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

bool uses_tiles(const KernelSpec& spec) {
  static const std::set<std::string_view> tiled = [] {
    std::set<std::string_view> names;
    for (const auto& [name, text] : kernel_files()) {
      Expansion expansion;
      expansion.include(name);
      if (expansion.included.contains(kPlainTiles)) names.insert(name);
    }
    return names;
  }();
  return tiled.contains(spec.file);
}

KernelText kernel_text(const KernelSpec& spec, const Chip& chip, const Prelude& prelude) {
  Expansion expansion;
  if (!spec.plain_tiles) expansion.tiles = prelude.tiles;
  std::string& source = expansion.text;
  source = fmt::format("#define WAVE {}\n#define THREADS {}\n", chip.wave, spec.threads);
  for (const Constant& constant : spec.constants)
    source += fmt::format("#define {} {}\n", constant.name, constant.value);
  source += prelude.language;
  expansion.include("common.h");
  expansion.include(spec.file);

  const std::string entry = fmt::format("temper_{}", spec.function);
  source +=
      fmt::format("#line 1 \"entry\"\n{}static_assert(sizeof(Shared) <= {}, \"too much group memory\");\n{}",
                  entry_types(source, spec.function), chip.group_memory, entry_point(spec, entry));
  return {entry, std::move(source), spec.threads, uses_tiles(spec)};
}

std::string describe(const KernelSpec& spec) {
  std::vector<std::string> details{fmt::format("THREADS={}", spec.threads)};
  for (const Constant& constant : spec.constants)
    details.push_back(fmt::format("{}={}", constant.name, constant.value));
  if (spec.plain_tiles) details.emplace_back("plain tiles");
  return fmt::format("{} ({})", spec.function, fmt::join(details, ", "));
}

}  // namespace temper::gpu
