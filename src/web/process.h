#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/files.h"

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

// In a session of its own, so that no signal to our terminal reaches it. It has only these three of our
// descriptors; -1 stands for /dev/null. The caller must reap it.
pid_t spawn(const Command& command, int input, int output, int errors);

// Is called ten times a second during a wait, and throws to give up.
using Patience = std::function<void()>;

// A child whose output we read, and which is killed with this object. Its input stays open until then.
class Child {
 public:
  explicit Child(const Command& command);
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  // Without its line break. False at the end of the output.
  bool read_line(std::string& line, const Patience& patience);
  // The end of what it has written to standard error, as far as read_line() has seen it.
  const std::string& log() const { return log_; }
  // Throws the child's own Error, unless it has succeeded. Only after the end of the output.
  void check_status() const;

  // These two are safe from any thread. After kill(), the child's memory is free.
  void kill() const;
  bool has_ended() const;

 private:
  Descriptor input_, output_, errors_;
  pid_t pid_ = 0;  // reaped only by the destructor, so it is never another process's
  std::string unread_, log_;
};

// What follows "error: " on the last line of `log` that has it, and the lines after that. Empty if none does.
std::string error_in(std::string_view log);

}  // namespace temper::web
