#pragma once

#include <atomic>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "base/non_copyable.h"

namespace temper {

// Logs the line unless `told` is set, and sets it. For a held line, both happen at its release.
void log_once(std::atomic<bool>& told, std::string_view message, LogLevel level);

// The lines of work that is done out of turn. They are written only if they are released.
class HeldLog {
 public:
  // While a Scope lives, this thread's log_line() and log_once() go to `log`. Null holds nothing.
  class Scope : NonCopyable {
   public:
    explicit Scope(HeldLog* log);
    ~Scope();

   private:
    HeldLog* outer_;
  };

  // Returns false if no log holds this thread's lines. `told` may be null.
  static bool hold(std::string_view message, LogLevel level, std::atomic<bool>* told);
  void release();

 private:
  struct Line {
    std::string message;
    LogLevel level;
    std::atomic<bool>* told;
  };

  std::vector<Line> lines_;
};

}  // namespace temper
