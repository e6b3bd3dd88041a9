// MTLCompileOptions, MTLLibrary and MTLFunction, over the host's clang.

#include <regex>

#include "backend/gpu/compile/kernel_cache.h"
#include "base/error.h"
#include "emulation/metal/objects.h"

namespace temper::emulator::objc {
namespace {

struct Options : ShaderOptions {
  Options* init() { return this; }
  void set_language_version(UInteger version) { language_version = version; }
  void set_fast_math(bool on) { fast_math = fast_functions = on; }

  void set_math_mode(UInteger mode) {
    require(macos_version() >= 15, "[MTLCompileOptions setMathMode:]: unrecognized selector");
    fast_math = mode != 0;
  }

  void set_math_functions(UInteger functions) {
    require(macos_version() >= 15,
            "[MTLCompileOptions setMathFloatingPointFunctions:]: unrecognized selector");
    fast_functions = functions != 1;
  }
};

struct Library : Object {
  Function* new_function(String* name) {
    if (name->text != program->signature.entry.name) return nullptr;
    auto* function = new Function;
    function->program = program;
    return function;
  }

  std::shared_ptr<Program> program;
};

// C++ for a text with one ENTRY: attributes become what prefix.h describes, and the kernel's threadgroup
// variable becomes the group's memory. Line numbers stay.
std::string rewrite(std::string source) {
  std::smatch entry;
  if (!std::regex_search(source, entry, std::regex(R"(\nENTRY\((\w+),)"))) fail("the text has no ENTRY");
  source += fmt::format(
      "\nextern \"C\" const auto metal_signature = ::temper::emulator::MetalKernel<decltype({0}), &{0}>::"
      "describe(\"{0}\", kMaxThreads, sizeof(Shared));\n",
      entry.str(1));
  for (const auto& [pattern, replacement] : {
           std::pair{R"(\[\[max_total_threads_per_threadgroup\((\w+)\)\]\] kernel)",
                     "enum { kMaxThreads = $1 };"},
           {R"(\[\[buffer\((\w+)\)\]\])", ", ::temper::emulator::buffer<$1>"},
           {R"(\[\[(\w+_in_\w+)\]\])", ", ::temper::emulator::$1"},
           {R"(threadgroup Shared (\w+);)",
            "Shared& $1 = *reinterpret_cast<Shared*>(::temper::emulator::position().group_memory);"},
       }) {
    source = std::regex_replace(source, std::regex(pattern), replacement);
  }
  return source;
}

// Metal has a disk cache of its own. This one lies in the emulator's $TEMPER_CACHE.
std::string compile_or_recall(const std::string& source, bool simdgroup_matrices, bool tensors) {
  const std::string flag =
      simdgroup_matrices ? "-DEMULATED_SIMDGROUP_MATRICES" : "-UEMULATED_SIMDGROUP_MATRICES";
  const std::string of_tensors = tensors ? "-DEMULATED_TENSORS" : "-UEMULATED_TENSORS";
  const std::string key = gpu::cache_key({"emulated Metal", flag, of_tensors, source});
  if (auto image = gpu::read_cached(key)) return *image;
  std::string image = compile(rewrite(source), {.prefix = "emulation/metal/prefix.h",
                                                .flags = {flag, of_tensors, "-isystem", METAL_INCLUDE},
                                                .libraries = {SIMDGROUP_LIBRARY}});
  gpu::write_cached(key, image);
  return image;
}

[[maybe_unused]] const bool kDefinesLibraries =
    define({"MTLCompileOptions",
            typeid(Options),
            {{"init", &Options::init},
             {"setLanguageVersion:", &Options::set_language_version},
             {"setFastMathEnabled:", &Options::set_fast_math},
             {"setMathMode:", &Options::set_math_mode},
             {"setMathFloatingPointFunctions:", &Options::set_math_functions}},
            {{"alloc", +[] { return new Options; }}}}) &&
    define({"MTLLibrary", typeid(Library), {{"newFunctionWithName:", &Library::new_function}}}) &&
    define({"MTLFunction", typeid(Function)});

}  // namespace

Program::Program(const std::string& image)
    : module(image.data()),
      signature(*reinterpret_cast<const Signature*>(module.variable("metal_signature").data())) {}

Object* new_library(const String& source, const ShaderOptions& options, bool simdgroup_matrices,
                    NSError** error) {
  constexpr UInteger kCompileFailure = 3;
  const bool is_version_4 = options.language_version == 4 << 16;
  require(options.language_version == (3 << 16) + 1 || (is_version_4 && macos_version() >= 26),
          "only version 3.1 of the shading language has a model, and 4.0 from macOS 26 on");
  require(!options.fast_math && !options.fast_functions, "fast math is left on, and it has no model");
  try {
    const auto refused = environment("TEMPER_EMULATED_REFUSED_TENSORS");
    if (is_version_4 && refused && source.text.find(*refused) != std::string::npos)
      fail("static_assert failed in MetalPerformancePrimitives");
    auto program = std::make_shared<Program>(
        compile_or_recall(source.text, simdgroup_matrices, is_version_4 && is_macos_from(26, 2)));
    auto* library = new Library;
    library->program = std::move(program);
    *error = autoreleased(new NSError(4, "compilation succeeded with warnings"));  // as Metal may
    return library;
  } catch (const Error& refusal) {
    *error = autoreleased(new NSError(kCompileFailure, refusal.what()));
    return nullptr;
  }
}

}  // namespace temper::emulator::objc
