#pragma once

#include <string>

#include "ops/tensor.h"

namespace temper {

// Sums over the GPUs of several processes, by a vendor's library. It must not outlive its backend.
//
// The library's failures are not thrown: problem() gives the first, and later calls do nothing. A call that
// waits for the other processes may never return, so another thread must stand by to abort() it.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual std::string name() const = 0;  // with its version: "NCCL 2.27.5"

  // One process makes the id, which is empty after a failure, and all join with it. That takes all of the
  // device's memory that the sums will need.
  virtual std::string new_id() = 0;
  virtual void join(const std::string& id, int rank, int size) = 0;

  // False while the backend records a graph.
  virtual bool can_start() const = 0;
  // Sums an f32 vector in place, after the ops so far and beside later ones, which must leave it alone until
  // wait(). Every process starts the same sums in the same order, and gets the same bits.
  virtual void start_sum(const Tensor& vector) = 0;
  virtual void wait() = 0;

  // These two may be called from the other thread.
  virtual std::string problem() = 0;  // empty if there is none
  // Ends all waits for good. Vectors that were being summed are left with any values.
  virtual void abort() = 0;
};

}  // namespace temper
