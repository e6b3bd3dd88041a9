#pragma once

namespace temper {

// How the processes of one job reach each other. The MPI plug-in implements it, so nothing here throws: each
// call gives null, or what went wrong.
class Transport {
 public:
  struct Place {
    int rank = 0;
    int size = 1;
    int machine = 0;         // the lowest rank on this machine
    bool any_thread = true;  // may make the calls, one at a time
  };
  using Problem = const char*;

  virtual ~Transport() = default;

  virtual Problem join(Place& place) = 0;
  virtual Problem leave() = 0;

  // Every rank starts the same exchange, one at a time, and polls until it has finished.
  virtual Problem start_gather(const void* own, void* all, int bytes_each) = 0;
  virtual Problem start_broadcast(void* data, int bytes, int root) = 0;
  virtual Problem start_sum(const float* own, float* sums, int count) = 0;  // the same bits on every rank
  virtual Problem poll(bool& finished) = 0;
};

}  // namespace temper

// What the plug-in exports. The number changes whenever Transport does.
extern "C" temper::Transport* temper_new_transport_2();
