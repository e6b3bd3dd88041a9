#pragma once

#include <optional>
#include <span>
#include <vector>

#include "text/jinja/value.h"

namespace temper::jinja {

// One render that stands for those of many prefixes of an input list.
//
// The list is open: until the template looks at more than its first n items, every prefix of n or more
// would have run in just the same way. So before each pass of the loop over it, the evaluator forks: it
// cuts the list after the next item, runs the template to its end, and takes back what that changed.
struct PrefixRun {
  struct Fork {
    size_t shared;  // bytes of the main run's output
    Str rest;
  };
  // Thrown once no more can be shared: the template looks at the list as a whole, or its loop has ended.
  struct Finished {};

  std::span<const size_t> lengths;              // ascending
  std::vector<std::optional<Fork>> forks = {};  // for the first lengths; empty where none could be made
  size_t items_seen = 0;                        // the main run holds for prefixes of at least this length
  std::optional<size_t> cut = {};               // the list's length, during a fork

  // The run has relied on there being `count` items in `open`.
  void see(const List& open, size_t count) {
    if (!cut) items_seen = std::max(items_seen, open.skipped() + count);
  }

  // The items of `open` that this run has.
  List items_of(const List& open) const { return open.closed(cut ? *cut - open.skipped() : open.size()); }

  // For a use that may depend on all of the list.
  List close(const List& open) const {
    if (!cut) throw Finished();
    return items_of(open);
  }
};

}  // namespace temper::jinja
