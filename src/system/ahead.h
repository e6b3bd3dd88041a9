#pragma once

#include <exception>
#include <optional>

#include "base/held_log.h"

namespace temper {

// A result that another thread may work out before its turn. What that work logs or throws shows in get(), so
// a result that is never asked for leaves no trace.
template <class T>
class Ahead {
 public:
  // Throws what `work` throws, and get() throws it again.
  template <class Work>
  const T& prepare(const Work& work) {
    const HeldLog::Scope scope(&log_);
    try {
      return value_.emplace(work());
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

  // Calls `work` if nothing was prepared.
  template <class Work>
  T& get(const Work& work) {
    log_.release();
    if (failure_) std::rethrow_exception(failure_);
    return value_ ? *value_ : value_.emplace(work());
  }

 private:
  std::optional<T> value_;
  std::exception_ptr failure_;
  HeldLog log_;
};

}  // namespace temper
