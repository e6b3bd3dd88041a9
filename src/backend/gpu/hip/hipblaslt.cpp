#include "backend/gpu/hip/hip.h"
#include "backend/gpu/hip/hipblaslt_api.h"
#include "backend/gpu/module/blaslt.h"
#include "base/error.h"
#include "base/files.h"

namespace temper::gpu::hip {
namespace {

constexpr const char* kHipblasltVariable = "TEMPER_HIPBLASLT";

// Only the runtime's own, since another release's would load a second runtime. pip has it in a package apart.
std::optional<std::string> installed_hipblaslt() {
  const std::string folder = Path(find_installation().runtime.name()).parent_path();
  for (const char* below : {"", "/../../_rocm_sdk_libraries*/lib"}) {
    for (const char* suffix : {".so.[0-9]", ".so"}) {
      const std::vector<std::string> paths = matching_paths(folder + below + "/libhipblaslt" + suffix);
      if (!paths.empty()) return paths.front();
    }
  }
  return std::nullopt;
}

std::shared_ptr<Library> open_hipblaslt(const std::string& file, ModuleDriver& driver) {
  using namespace hipblaslt;
  const blaslt::Api api{open_one_copy(file, {}), "hipblasLt"};
  // A handle takes device memory, and ends the process if there is none. So it is made before any plan.
  const StatusCheck check{"hipBLASLt", [](int) { return "see hipblasStatus_t"; }};
  driver.stream();  // makes the device current
  blaslt::Owned handle(check.result_of("start", api.create), api.destroy);
  driver.wait();  // it clears that memory on the default stream, which ours does not wait for
  int version = 0;
  check(hipblaslt::Api{api.library}.version(handle.get(), &version), "give its version");
  return blaslt::open(
      api,
      {.name = fmt::format("hipBLASLt {}.{}.{}", version / 100'000, version / 100 % 1000, version % 100),
       .status_text = [](int status) { return fmt::format("hipblasStatus_t {}", status); },
       .f32 = kFloat,
       .bf16 = kBfloat16,
       .compute_in_f32 = kComputeInFloat,
       .as_stored = kAsStored,
       .transposed = kTransposed,
       .transpose_a = kTransposeA,
       .transpose_b = kTransposeB,
       .max_workspace = kMaxWorkspace},
      driver, std::move(handle));
}

}  // namespace

Libraries open_libraries(Driver& opened) {
  auto& driver = dynamic_cast<ModuleDriver&>(opened);
  const auto named = environment(kHipblasltVariable);
  if (named == "off" || !driver.chip().matrix_unit) return {};  // AMD builds it for no other chips
  const auto file = named ? named : installed_hipblaslt();
  if (!file) return {};
  return {.contenders = {{.file = *file, .variable = kHipblasltVariable, .open = [file, &driver] {
                            return open_hipblaslt(*file, driver);
                          }}}};
}

}  // namespace temper::gpu::hip
