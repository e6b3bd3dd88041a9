#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backend/gpu/driver.h"
#include "ops/ops.h"

namespace temper::gpu {

// A vendor's library that runs some ops in place of the portable kernels, in order with its driver's work.
// It must not outlive that driver.
class Library {
 public:
  struct Failure {
    std::string_view op;  // as ops::name_of gives it
    std::string reason;
  };

  virtual ~Library() = default;

  virtual std::string name() const = 0;  // with its version: "cuBLASLt 13.1.0"
  // Never depends on the token count, nor on whether the tensors have memory.
  virtual bool takes(const ops::Op& op) const = 0;
  // Known without a plan. It never grows as the token count falls.
  virtual int64_t workspace_bytes(const ops::Op& op) const = 0;

  // Whether run() may throw an Error, with nothing done, at a token count that no dry run has had.
  virtual bool may_refuse() const { return false; }

  // Notes what `op` will need, at this token count and any lower one.
  virtual void dry_run(const ops::Op& op) = 0;
  // Builds what has been noted since the last call, and says what it could not.
  virtual std::vector<Failure> prepare() = 0;
  // Neither waits nor allocates, so that it can be recorded. Throws an Error if the op is among the failures.
  virtual void run(const ops::Op& op, BufferView workspace) = 0;
};

struct MissingLibrary {
  std::function<bool(const ops::Op&)> would_take;
  std::string message;  // one line: why, what is slower, and the remedy
};

// A library of matrix products that may or may not beat the portable kernels.
struct Contender {
  std::string file;
  const char* variable;                            // by which the user may have named that file
  std::function<std::shared_ptr<Library>()> open;  // an unusable library is an Error that says why
};

struct Libraries {
  std::vector<std::shared_ptr<Library>> found;
  std::vector<MissingLibrary> missing;
  std::vector<Contender> contenders;  // not yet opened
};

}  // namespace temper::gpu
