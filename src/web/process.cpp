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

#include "base/error_json.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/strings.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): macOS declares it nowhere

namespace temper::web {
namespace {

constexpr int64_t kMaxLineBytes = 32 * kMiB;
constexpr size_t kKeptLogBytes = 64 * kKiB;
constexpr const char* kKeyVariable = "TEMPER_API_KEY";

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

// Closes the pipe at its end.
void read_more(Descriptor& pipe, std::string& text) {
  std::array<char, 16384> bytes{};
  const ssize_t count = read(pipe.get(), bytes.data(), bytes.size());
  if (count > 0) text.append(bytes.data(), count);
  if (count == 0 || (count < 0 && errno != EINTR)) pipe = Descriptor();
}

// How a child has ended, without reaping it. `si_pid` is 0 if it is still running.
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
    const std::string_view name = split(*variable, '=').front();
    if (name != kKeyVariable && name != kLogFormatVariable) variables.emplace_back(*variable);
  }
  variables.push_back(fmt::format("{}=json", kLogFormatVariable));
  if (!command.api_key.empty()) variables.push_back(fmt::format("{}={}", kKeyVariable, command.api_key));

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
  if (error != 0) fail("{}: cannot start: {}", command.program, std::strerror(error));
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

bool Child::read_line(std::string& line, const CancelCheck& cancel_check) {
  size_t searched = 0;
  for (;;) {
    const size_t end = unread_.find('\n', searched);
    searched = end == std::string::npos ? unread_.size() : end;
    if (static_cast<int64_t>(searched) > kMaxLineBytes)
      fail("a line of the result is longer than {}", format_bytes(kMaxLineBytes));
    // Standard error is drained first, so that log() has all that the child logged before this line.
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
    if (log_.size() > kKeptLogBytes) log_.erase(0, log_.rfind('\n', log_.size() - kKeptLogBytes) + 1);
    cancel_check();
  }
}

std::optional<Json> Child::read_message(const CancelCheck& cancel_check) {
  for (std::string line; read_line(line, cancel_check);) {
    if (!line.starts_with('{')) continue;  // a GPU's driver may print too
    Json message = parse_json(line, "the command's output");
    const std::optional<Error> error = error_in(message);
    if (!error) return message;
    error_ = error;
  }
  return std::nullopt;
}

std::vector<LogEntry> Child::log() const { return parse_log(log_); }

void Child::check_status() const {
  const siginfo_t info = end_of(pid_, 0);
  if (info.si_code == CLD_EXITED && info.si_status == 0) return;
  if (error_) throw Error(*error_);
  fail("the command ended with {} {}", info.si_code == CLD_EXITED ? "status" : "signal", info.si_status);
}

void Child::kill() const {
  ::kill(pid_, SIGKILL);
  end_of(pid_, 0);
}

bool Child::has_ended() const { return end_of(pid_, WNOHANG).si_pid != 0; }

std::vector<LogEntry> parse_log(std::string_view lines) {
  std::vector<LogEntry> log;
  for (const std::string_view line : split(lines, '\n')) {
    if (!line.empty()) log.push_back(LogEntry::parse(line));
  }
  return log;
}

Json to_json(const std::vector<LogEntry>& log) {
  Json entries = Json::array();
  for (const LogEntry& entry : log) entries.push_back(entry.json());
  return entries;
}

}  // namespace temper::web
