#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <future>
#include <vector>

#include "system/cores.h"

// The parallel loop for long jobs outside ops, such as loading and compiling. Each call starts its own
// threads.
namespace temper {

// How many threads to start for `values` numbers: `wanted`, or one for each core if that is 0, but none that
// would have too little to do.
inline int64_t threads_for(int64_t values, int wanted = 0) {
  static const int cores = usable_cores();  // cached, as it reads a file for each core
  const int64_t most = wanted > 0 ? wanted : cores;
  return std::max<int64_t>(1, std::min(most, values >> 18));
}

// Calls work(i) for every i below `count`, in one contiguous range for each thread; the caller's is the
// first. Of several exceptions, that of the lowest i is rethrown.
inline void parallel_for(int64_t count, int64_t threads, const std::function<void(int64_t)>& work) {
  const auto run = [&](int64_t thread) {
    for (int64_t i = count * thread / threads; i < count * (thread + 1) / threads; ++i) work(i);
  };
  std::vector<std::future<void>> others;
  for (int64_t thread = 1; thread < threads; ++thread)
    others.push_back(std::async(std::launch::async, run, thread));
  if (count > 0) run(0);
  for (std::future<void>& other : others) other.get();
}

}  // namespace temper
