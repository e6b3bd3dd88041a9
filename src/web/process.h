#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log_entry.h"
#include "base/non_copyable.h"

// Other `temper` commands, as processes. No shell is involved.
namespace temper::web {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  ~Descriptor();
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  int get() const { return number_; }

 private:
  int number_;
};

struct Command {
  Path program;
  Path folder;  // to run in, which is made if need be; empty for ours
  std::vector<std::string> arguments;
  std::string api_key;  // the child's TEMPER_API_KEY, which is never ours
};

// Starts a child that logs in JSON, in a session of its own, so that no signal to our terminal reaches it.
// It inherits only these three descriptors; -1 stands for /dev/null. The caller must reap it.
pid_t spawn(const Command& command, int input, int output, int errors);

// Called ten times a second during a wait, and throws to give up.
using CancelCheck = std::function<void()>;

// A child whose output we read, and which is killed with this object. Its input stays open until then.
class Child : NonCopyable {
 public:
  explicit Child(const Command& command);
  ~Child();

  // The next JSON object on the child's standard output, other than its error. Nothing at the end.
  std::optional<Json> read_message(const CancelCheck& cancel_check);
  // The end of the child's standard error, as far as read_message() has seen it.
  std::vector<LogEntry> log() const;
  // Throws the child's own Error, with its code, unless it has succeeded. Only after the end of the output.
  void check_status() const;

  // kill() and has_ended() are safe from any thread. After kill(), the child's memory is free.
  void kill() const;
  bool has_ended() const;

 private:
  bool read_line(std::string& line, const CancelCheck& cancel_check);

  Descriptor input_, output_, errors_;
  pid_t pid_ = 0;  // reaped only by the destructor, so it is never another process's
  std::string unread_, log_;
  std::optional<Error> error_;
};

std::vector<LogEntry> parse_log(std::string_view lines);
Json to_json(const std::vector<LogEntry>& log);

}  // namespace temper::web
