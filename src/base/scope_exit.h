#pragma once

#include <utility>

#include "base/non_copyable.h"

namespace temper {

// Calls `action` when the scope ends, by an exception too. `action` must not throw.
template <class Action>
class ScopeExit : NonCopyable {
 public:
  explicit ScopeExit(Action action) : action_(std::move(action)) {}
  ~ScopeExit() { action_(); }

 private:
  Action action_;
};

}  // namespace temper
