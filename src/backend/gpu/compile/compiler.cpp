#include "backend/gpu/compile/compiler.h"

#include <fmt/ranges.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <deque>

#include "backend/gpu/compile/kernel_cache.h"
#include "base/error.h"
#include "base/files.h"
#include "system/cores.h"

namespace temper::gpu {
namespace {

// Far beyond any real compilation, so that a compiler that hangs is reported too.
constexpr unsigned kTimeLimitSeconds = 600;
constexpr int kRefusedStatus = 3;
constexpr int kMostAtOnce = 32;

Compiled breakdown(const Compiler& compiler, std::string_view what, std::string_view how) {
  const std::string& advice = compiler.advice_on_crash;
  return {"",
          fmt::format("{} itself {} ({}){}{}", compiler.name, what, how, advice.empty() ? "" : "; ", advice)};
}

// One compilation in a forked child, which leaves the binary or the log in an unnamed file.
class Child {
 public:
  Child(const Compiler& compiler, const std::string& source) : result_(std::tmpfile(), std::fclose) {
    if (result_) pid_ = fork();
    if (pid_ < 0) fail("cannot start {}: {}", compiler.name, std::strerror(errno));
    if (pid_ == 0) _exit(compile(compiler, source));
  }

  Compiled finish(const Compiler& compiler) {
    int status = 0;
    while (waitpid(pid_, &status, 0) < 0) {
      if (errno != EINTR) fail("cannot wait for {}: {}", compiler.name, std::strerror(errno));
    }
    if (WIFSIGNALED(status)) {
      const int signal = WTERMSIG(status);
      return breakdown(compiler, signal == SIGALRM ? "hung" : "crashed", strsignal(signal));
    }
    std::fseek(result_.get(), 0, SEEK_SET);
    const std::string bytes = read_stream(result_.get(), compiler.name, INT64_MAX);
    if (WEXITSTATUS(status) == 0 && !bytes.empty()) return {bytes, ""};
    if (WEXITSTATUS(status) == kRefusedStatus) return {"", bytes};
    return breakdown(compiler, "crashed", fmt::format("exit status {}", WEXITSTATUS(status)));
  }

 private:
  int compile(const Compiler& compiler, const std::string& source) noexcept {
    alarm(kTimeLimitSeconds);
    std::string bytes;
    int status = 0;
    try {
      bytes = compiler.compile(source);
    } catch (const std::exception& error) {
      bytes = error.what();
      status = kRefusedStatus;
    }
    const bool written = std::fwrite(bytes.data(), 1, bytes.size(), result_.get()) == bytes.size();
    return written && std::fflush(result_.get()) == 0 ? status : 1;
  }

  File result_;
  pid_t pid_ = -1;
};

}  // namespace

std::vector<Compiled> compile_all(const Compiler& compiler, std::span<const KernelText> texts) {
  const std::string settings = fmt::format("{} {}", compiler.name, fmt::join(compiler.options, " "));
  const auto key_of = [&](size_t i) { return cache_key({settings, texts[i].source}); };

  std::vector<Compiled> results(texts.size());
  std::deque<std::pair<size_t, Child>> running;
  const auto finish_oldest = [&] {
    auto& [i, child] = running.front();
    results[i] = child.finish(compiler);
    if (!results[i].binary.empty()) write_cached(key_of(i), results[i].binary);
    running.pop_front();
  };

  const size_t at_once = std::min(usable_cores(), kMostAtOnce);
  for (size_t i = 0; i < texts.size(); ++i) {
    if (auto binary = read_cached(key_of(i))) {
      results[i].binary = std::move(*binary);
      continue;
    }
    if (running.size() == at_once) finish_oldest();
    running.emplace_back(i, Child(compiler, texts[i].source));
  }
  while (!running.empty()) finish_oldest();
  return results;
}

}  // namespace temper::gpu
