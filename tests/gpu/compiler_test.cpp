#include "backend/gpu/compile/compiler.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

#include "base/error.h"
#include "support/support.h"

namespace temper::gpu {
namespace {

// Does what the source says. Its binaries carry `stamp`, which shows whether one is new or from the cache.
std::string fake_binary(const std::string& source, const std::string& stamp) {
  if (source == "refuse") fail("line 3: no such type");
  if (source.starts_with("alone in ")) {
    const Path folder = source.substr(source.find('/'), source.rfind(' ') - source.find('/'));
    if (!std::filesystem::create_directory(folder / "busy")) fail("another compiler is running");
    usleep(20'000);
    std::filesystem::remove(folder / "busy");
  }
  if (source == "exit") _exit(1);
  if (source == "crash") {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    std::raise(SIGSEGV);
  }
  return stamp + " " + source;
}

class CompileAll : public ::testing::Test {
 protected:
  // For each source, its binary or else its diagnostics.
  std::vector<std::string> compile(const std::vector<std::string>& sources) const {
    std::vector<KernelText> texts(sources.size());
    for (size_t i = 0; i < sources.size(); ++i) texts[i].source = sources[i];
    std::vector<std::string> results;
    for (const Compiled& each : compile_all(compiler, texts))
      results.push_back(each.binary.empty() ? "failed: " + each.diagnostics : each.binary);
    return results;
  }

  std::vector<Path> entries() const {
    return {std::filesystem::directory_iterator(cache.path() / "kernels"), {}};
  }

  TemporaryFolder cache;
  ScopedEnvironment variable{"TEMPER_CACHE", cache.path()};
  std::string stamp = "old";
  Compiler compiler{
      "Fake 1.0", {"-O2"}, [this](const std::string& source) { return fake_binary(source, stamp); }};
};

TEST_F(CompileAll, CompilesOnlyWhatTheCacheLacks) {
  EXPECT_THAT(compile({"a", "b"}), ElementsAre("old a", "old b"));
  stamp = "new";
  EXPECT_THAT(compile({"c", "b", "d", "e", "a"}), ElementsAre("new c", "old b", "new d", "new e", "old a"));
}

TEST_F(CompileAll, AnotherVersionOrOptionCompilesAfresh) {
  compile({"a"});
  stamp = "new";
  compiler.name = "Fake 1.1";
  EXPECT_THAT(compile({"a"}), ElementsAre("new a"));
  stamp = "newer";
  compiler.options = {"-O3"};
  EXPECT_THAT(compile({"a"}), ElementsAre("newer a"));
}

TEST_F(CompileAll, RebuildsADamagedEntry) {
  compile({"a"});
  ASSERT_EQ(entries().size(), 1U);
  const Path entry = entries()[0];
  const std::string whole = read_file(entry, 1000);
  const std::string shortened = whole.substr(0, whole.size() - 1);
  for (const std::string& damaged : {shortened, shortened + "b", whole.substr(0, 5), std::string()}) {
    write_file(entry, damaged);
    stamp = "rebuilt";
    EXPECT_THAT(compile({"a"}), ElementsAre("rebuilt a"));
    stamp = "again";
    EXPECT_THAT(compile({"a"}), ElementsAre("rebuilt a"));
  }
}

TEST_F(CompileAll, AnUnwritableCacheOnlyWarnsOnce) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a new process, which has not warned yet
  const auto compile_without_a_cache = [&] {
    const ScopedEnvironment below_a_file("TEMPER_CACHE", "/dev/null/cache");
    std::filesystem::remove_all(cache.path());
    _exit(compile({"a", "b"}) == std::vector<std::string>{"old a", "old b"} ? 0 : 1);
  };
  EXPECT_EXIT(compile_without_a_cache(), ::testing::ExitedWithCode(0), "^warning: [^\n]*TEMPER_CACHE.\n$");
}

#ifdef __linux__
TEST_F(CompileAll, StartsNoMoreCompilersThanThereAreUsableCores) {
  cpu_set_t before;
  cpu_set_t one{};
  ASSERT_EQ(sched_getaffinity(0, sizeof(before), &before), 0);
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
  const std::string source = "alone in " + cache.path().string();
  EXPECT_THAT(compile({source + " 1", source + " 2", source + " 3"}),
              ::testing::Each(HasSubstr("old alone")));
  sched_setaffinity(0, sizeof(before), &before);
}
#endif

TEST_F(CompileAll, TellsARefusalFromACrashAndCachesNeither) {
  EXPECT_THAT(compile({"refuse", "crash", "a", "exit"}),
              ElementsAre("failed: line 3: no such type", HasSubstr("failed: Fake 1.0 itself crashed (Segm"),
                          "old a", "failed: Fake 1.0 itself crashed (exit status 1)"));
  EXPECT_EQ(entries().size(), 1U);
}

}  // namespace
}  // namespace temper::gpu
