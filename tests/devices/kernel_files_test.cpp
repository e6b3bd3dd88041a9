#include "backend/devices/kernel_files.h"

#include <set>

#include "backend/devices/devices.h"
#include "backend/devices/kernel_list.h"
#include "backend/gpu/metal/metal.h"
#include "base/integers.h"
#include "support/support.h"

namespace temper {
namespace {

std::set<std::string> texts_in(const KernelFolder& folder, std::string_view extension) {
  std::set<std::string> texts;
  for (const Path& file : entries_of(folder.path)) {
    EXPECT_EQ(file.extension(), extension);
    texts.insert(read_file(file, kMiB));
  }
  EXPECT_EQ(std::ssize(texts), folder.kernels);
  return texts;
}

TEST(KernelFiles, ApplesNeedNoMacAndHaveEveryKindOfTile) {
  const TemporaryFolder to;
  const std::vector<KernelFolder> folders = write_kernels("metal", to.path());
  ASSERT_EQ(folders.size(), 3);
  std::vector<int64_t> with_matrix_tiles;
  for (const char* name : {"apple", "apple-plain"}) {
    const auto folder = std::ranges::find(folders, to.path() / name, &KernelFolder::path);
    ASSERT_NE(folder, folders.end()) << name;
    const std::set<std::string> texts = texts_in(*folder, ".metal");
    EXPECT_GT(texts.size(), 20) << name;
    EXPECT_THAT(texts, ::testing::Each(::testing::StartsWith("// -std=metal3.1\n")));
    with_matrix_tiles.push_back(std::ranges::count_if(texts, [](const std::string& text) {
      return text.find(gpu::metal::prelude().tiles) != std::string::npos;
    }));
  }
  EXPECT_THAT(with_matrix_tiles, ElementsAre(::testing::Gt(20), 0));
  const std::set<std::string> of_m5 = texts_in(folders[1], ".metal");
  EXPECT_GT(of_m5.size(), 20);
  EXPECT_THAT(of_m5,
              ::testing::Each(AllOf(::testing::StartsWith("// -std=metal4.0\n"), HasSubstr("matmul2d"))));
}

TEST(KernelFiles, AreThoseOfTheChosenGpu) {
  const std::string device = environment("TEMPER_DEVICE").value_or("cpu");
  if (device == "cpu" || device == "metal") GTEST_SKIP() << "set TEMPER_DEVICE to cuda or rocm";
  const auto driver = open_driver(device);
  std::set<std::string> wanted;
  for (const gpu::KernelText& text : kernels_of_table(driver->chip(), driver->prelude()))
    wanted.insert(text.source);
  const TemporaryFolder to;
  const KernelFolder first = write_kernels(device, to.path()).at(0);
  EXPECT_EQ(first.path, to.path() / driver->chip().target);
  EXPECT_TRUE(texts_in(first, device.starts_with("cuda") ? ".cu" : ".hip") == wanted);
}

TEST(KernelFiles, RefusesTheCpuAndAFolderThatIsAFile) {
  const TemporaryFolder to;
  EXPECT_THAT(error_of([&] { write_kernels("cpu", to.path()); }), HasSubstr("the CPU has no kernels"));
  EXPECT_THAT(error_of([&] { write_kernels("metal", to.write("taken", "")); }), HasSubstr("taken"));
}

}  // namespace
}  // namespace temper
