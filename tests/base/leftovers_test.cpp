#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>

#include "base/mapping_guard.h"
#include "base/temporaries.h"
#include "support/support.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

// As a killed maker leaves it.
Path abandoned(const Temporary& temporary) {
  close(temporary.descriptor);
  return temporary.path;
}

TEST(Temporaries, TheNextWriterRemovesOnlyThoseOfDeadWriters) {
  const TemporaryFolder folder;
  const Path& in = folder.path();
  abandoned(make_temporary_file(in / "old.png"));
  const Path dead_folder = abandoned(make_temporary_folder(in / ".staged"));
  std::ofstream(dead_folder / "weights") << "half";
  const Temporary live_file = make_temporary_file(in / "busy.png");
  const Temporary live_folder = make_temporary_folder(in / ".staged");
  const Path ours_elsewhere = in / "a.7-0.temper-elsewh.tmp", long_ago = in / "b.7-0.temper-elsewh.tmp";
  std::vector<Path> staying{in / "report.2024-12.tmp", in / "notes.tmp", ours_elsewhere};
  for (const Path& path : staying) std::ofstream(path) << "mine";
  std::ofstream(long_ago) << "half";
  fs::last_write_time(long_ago, fs::last_write_time(long_ago) - std::chrono::hours(25));

  write_file(in / "new.png", "whole");
  staying.insert(staying.end(), {live_file.path, live_folder.path, in / "new.png"});
  EXPECT_THAT(entries_of(in), ::testing::UnorderedElementsAreArray(staying));

  // A writer of many files lists their folder once.
  abandoned(live_file);
  abandoned(live_folder);
  write_file(in / "new.png", "again");
  EXPECT_EQ(entries_of(in).size(), staying.size());
}

TEST(MappedFiles, OneThatIsCutShortEndsTheProcessWithItsName) {
  const TemporaryFolder folder;
  const Path path = folder.write("model.gguf", std::string(1 << 17, 'x'));
  const MappedFile mapped(path);
  const auto read_the_end = [&] {
    fs::resize_file(path, 10);
    return static_cast<const volatile char&>(mapped.bytes().back());
  };
  EXPECT_EXIT(read_the_end(), ::testing::ExitedWithCode(1), "error: .*model.gguf: the file was overwritten");
}

TEST(MappedFiles, AnOverwriteIsToldFromATouchAndARename) {
  const TemporaryFolder folder;
  OverwriteWatch watch;
  const auto watched = [&](const char* name) {
    const auto mapped = std::make_shared<MappedFile>(folder.write(name, "first"));
    watch.add(mapped->bytes().data() + 1, mapped);
    return mapped;
  };
  const auto touch = [&](const char* name) {
    fs::last_write_time(folder.path() / name,
                        fs::last_write_time(folder.path() / name) + std::chrono::hours(1));
  };
  const auto touched = watched("touched"), renamed = watched("renamed"), removed = watched("removed");
  auto overwritten = watched("overwritten");
  touch("touched");
  write_file(folder.path() / "renamed", "other");
  touch("renamed");
  fs::remove(folder.path() / "removed");
  EXPECT_NO_THROW(watch.check());

  std::ofstream(folder.path() / "overwritten") << "other";
  touch("overwritten");
  EXPECT_THAT(error_of([&] { watch.check(); }), HasSubstr("overwritten: the file was overwritten"));
  overwritten.reset();
  EXPECT_NO_THROW(watch.check());
}

}  // namespace
}  // namespace temper
