#include "web/process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): macOS declares it nowhere

namespace temper::web {
namespace {

constexpr int64_t kMaxLineBytes = 32 * kMiB;
constexpr size_t kKeptLogBytes = 64 * kKiB;
constexpr std::string_view kKeyVariable = "TEMPER_API_KEY=";

struct Pipe {
  Descriptor from, to;
};

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) throw std::system_error(errno, std::generic_category(), "cannot make a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// At the end, it closes the pipe.
void read_more(Descriptor& pipe, std::string& text) {
  std::array<char, 16384> bytes{};
  const ssize_t count = read(pipe.get(), bytes.data(), bytes.size());
  if (count > 0) text.append(bytes.data(), count);
  if (count == 0 || (count < 0 && errno != EINTR)) pipe = Descriptor();
}

// It is left for waitpid(). `si_pid` is 0 if it is still running.
siginfo_t end_of(pid_t pid, int options) {
  siginfo_t info{};
  while (waitid(P_PID, pid, &info, WEXITED | WNOWAIT | options) != 0 && errno == EINTR) {
  }
  return info;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

pid_t spawn(const Command& command, int input, int output, int errors) {
  if (!command.folder.empty()) make_folders(command.folder);
  std::vector<std::string> arguments = command.arguments, variables;
  arguments.insert(arguments.begin(), command.program.string());
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with(kKeyVariable)) variables.emplace_back(*variable);
  }
  if (!command.api_key.empty()) variables.push_back(std::string(kKeyVariable) + command.api_key);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const auto& [ours, its] : {std::pair{input, 0}, {output, 1}, {errors, 2}}) {
    if (ours < 0) {
      posix_spawn_file_actions_addopen(&actions, its, "/dev/null", O_RDWR, 0);
    } else {
      posix_spawn_file_actions_adddup2(&actions, ours, its);
    }
  }
  if (!command.folder.empty()) posix_spawn_file_actions_addchdir_np(&actions, command.folder.c_str());
  // A run that kept our sockets would keep the port from the next server.
  short flags = POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF;
#ifdef __APPLE__
  flags |= POSIX_SPAWN_CLOEXEC_DEFAULT;
#else
  posix_spawn_file_actions_addclosefrom_np(&actions, 3);
#endif
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, flags);
  sigset_t stopping;
  sigemptyset(&stopping);
  sigaddset(&stopping, SIGTERM);
  posix_spawnattr_setsigdefault(&attributes, &stopping);

  pid_t pid = 0;
  const int error = posix_spawn(&pid, command.program.c_str(), &actions, &attributes,
                                pointers_to(arguments).data(), pointers_to(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("{}: cannot start: {}", command.program.string(), std::strerror(error));
  return pid;
}

Child::Child(const Command& command) {
  Pipe input = make_pipe(), output = make_pipe(), errors = make_pipe();
  pid_ = spawn(command, input.from.get(), output.to.get(), errors.to.get());
  input_ = std::move(input.to);
  output_ = std::move(output.from);
  errors_ = std::move(errors.from);
}

Child::~Child() {
  kill();
  waitpid(pid_, nullptr, 0);
}

bool Child::read_line(std::string& line, const Patience& patience) {
  size_t searched = 0;
  for (;;) {
    const size_t end = unread_.find('\n', searched);
    searched = end == std::string::npos ? unread_.size() : end;
    if (static_cast<int64_t>(searched) > kMaxLineBytes)
      fail("a line of the result is longer than {}", format_bytes(kMaxLineBytes));
    // What it logged before the line is read before the line is returned.
    std::array<pollfd, 2> pipes{
        {{errors_.get(), POLLIN, 0}, {end == std::string::npos ? output_.get() : -1, POLLIN, 0}}};
    if (end == std::string::npos && output_.get() < 0 && errors_.get() < 0) return false;
    if (poll(pipes.data(), pipes.size(), end == std::string::npos ? 100 : 0) <= 0 &&
        end != std::string::npos) {
      line = unread_.substr(0, end);
      unread_.erase(0, end + 1);
      return true;
    }
    if (pipes[0].revents != 0) read_more(errors_, log_);
    if (pipes[1].revents != 0) read_more(output_, unread_);
    if (log_.size() > kKeptLogBytes) log_.erase(0, log_.size() - kKeptLogBytes);
    patience();
  }
}

void Child::check_status() const {
  const siginfo_t info = end_of(pid_, 0);
  if (info.si_code == CLD_EXITED && info.si_status == 0) return;
  if (const std::string message = error_in(log_); !message.empty()) throw Error(message);
  fail("the command ended with {} {}", info.si_code == CLD_EXITED ? "status" : "signal", info.si_status);
}

void Child::kill() const {
  ::kill(pid_, SIGKILL);
  end_of(pid_, 0);
}

bool Child::has_ended() const { return end_of(pid_, WNOHANG).si_pid != 0; }

std::string error_in(std::string_view log) {
  constexpr std::string_view kStart = "\nerror: ";
  const std::string text = "\n" + std::string(log);
  const size_t at = text.rfind(kStart);
  if (at == std::string::npos) return "";
  std::string message = text.substr(at + kStart.size());
  message = message.substr(0, message.find("\nRun with --help"));
  return message.substr(0, message.find_last_not_of('\n') + 1);
}

}  // namespace temper::web
