#include "backend/devices/kernel_files.h"

#include <map>
#include <set>

#include "backend/devices/devices.h"
#include "backend/devices/kernel_list.h"
#include "backend/gpu/metal/metal.h"
#include "base/error.h"

namespace temper {
namespace {

struct KernelSet {
  std::string folder;
  gpu::Chip chip;
  gpu::Prelude prelude;
  std::string_view standard;            // as the compiler's -std takes it; empty where it never varies
  std::vector<gpu::KernelText> probes;  // which the driver runs, beside the table's
};

gpu::Chip with_plain_tiles(gpu::Chip chip) {
  chip.matrix_unit = false;
  return chip;
}

// A virtual Mac has no matrix unit, but its compiler takes the texts for one.
std::vector<KernelSet> apple_sets() {
  const gpu::Chip m1 = gpu::metal::typical_chip();
  return {
      {"apple", m1, gpu::metal::prelude(), "metal3.1", {gpu::metal::probe_text()}},
      {"apple-m5",
       gpu::metal::typical_chip(true),
       gpu::metal::prelude(true),
       "metal4.0",
       {gpu::metal::probe_text(true)}},
      {"apple-plain", with_plain_tiles(m1), gpu::metal::prelude(), "metal3.1"},
  };
}

std::vector<KernelSet> sets_of(const gpu::Driver& driver) {
  const gpu::Chip& chip = driver.chip();
  std::vector<KernelSet> sets{{chip.target, chip, driver.prelude()}};
  if (chip.matrix_unit) sets.push_back({chip.target + "-plain", with_plain_tiles(chip), driver.prelude()});
  return sets;
}

std::string_view extension_for(gpu::Family family) {
  if (family == gpu::Family::kApple) return "metal";
  return family == gpu::Family::kNvidia ? "cu" : "hip";
}

KernelFolder write_set(const KernelSet& set, const Path& to, std::set<std::string>& written) {
  KernelFolder folder{to / set.folder};
  make_folders(folder.path);
  const std::string heading = set.standard.empty() ? "" : fmt::format("// -std={}\n", set.standard);
  std::map<std::string, int> variants;
  std::vector<gpu::KernelText> texts = kernels_of_table(set.chip, set.prelude);
  texts.insert(texts.end(), set.probes.begin(), set.probes.end());
  for (const gpu::KernelText& text : texts) {
    if (!written.insert(text.source).second) continue;
    const int number = ++variants[text.entry];
    write_file(folder.path / fmt::format("{}-{}.{}", text.entry, number, extension_for(set.chip.family)),
               heading + text.source);
    ++folder.kernels;
  }
  return folder;
}

}  // namespace

std::vector<KernelFolder> write_kernels(const std::string& device, const Path& to) {
  const std::string id =
      device == "metal" ? device : choose_device(survey_backends(device), device).device.id;
  if (id == "cpu") {
    fail("the CPU has no kernels to write: choose a GPU with --device, or metal, which works on any machine");
  }
  std::vector<KernelFolder> folders;
  std::set<std::string> written;
  for (const KernelSet& set : id == "metal" ? apple_sets() : sets_of(*open_driver(id)))
    folders.push_back(write_set(set, to, written));
  return folders;
}

}  // namespace temper
